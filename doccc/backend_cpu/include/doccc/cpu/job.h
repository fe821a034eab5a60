// One call of the model: where it has got to, and how it goes on. One thread at a time moves it along.
#pragma once

#include "doccc/cpu/model.h"
#include "doccc/cpu/system.h"
#include "doccc/engine.h"

namespace doccc {

struct Job {
  const Launch* launches;
  Cursor cursor;
  void* const* places;  // of every launch's arguments
  void** arguments;     // the same, but for windows that have moved
  const char* arena;
  const size_t* slot_starts;
  double* seconds;  // null, or what each region has taken so far
  int last_region;  // the job ends before any later one
  int* fault_words;
  Interruption* interruption;

  const Launch* launch = nullptr;  // the one under way; null at the end
  double last_finish = 0;
  int fault = 0;  // the first, which ends the job
  bool is_cancelled = false;

  void start() {
    if (seconds) last_finish = now();
    find_launch();
  }

  int64_t steps() const { return launch->steps(cursor.dims); }

  void run_step(int64_t step, int64_t previous, char* scratch) {
    launch->kernel(arguments + launch->first_argument, cursor.dims, step, previous, scratch, fault_words);
  }

  void finish_launch() {
    if (seconds) {
      const double time = now();
      seconds[launch->region] += time - last_finish;
      last_finish = time;
    }
    take_fault();
    cursor.advance();
    find_launch();
  }

  // Runs launches on this thread, up to the first that has more than `limit` steps.
  void run_alone(int64_t limit, char* scratch) {
    for (int64_t count; launch && (count = steps()) <= limit; finish_launch()) {
      for (int64_t step = 0; step < count; ++step) run_step(step, step - 1, scratch);
    }
  }

 private:
  void take_fault() {
    for (int i = 0; i < launch->check_count; ++i) {
      if (fault_words[i] == 0) continue;
      if (!fault) fault = DOCCC_FAULT_AT(fault_words[i], launch->first_check + i);
      fault_words[i] = 0;
    }
  }

  bool goes_on() {
    if (fault || cursor.has_ended()) return false;
    is_cancelled = interruption->is_requested();
    return !is_cancelled;
  }

  void find_launch() {
    launch = nullptr;
    while (!launch && goes_on()) {
      if (cursor.is_at_launch()) {
        launch = launches + cursor.step;
      } else {
        cursor.advance(*reinterpret_cast<const int64_t*>(arena + slot_starts[cursor.scalar_slot()]));
      }
    }
    if (launch && launch->region > last_region) launch = nullptr;
    if (launch && launch->move_windows) {
      launch->move_windows(arguments + launch->first_argument, places + launch->first_argument, cursor.dims);
    }
  }
};

}  // namespace doccc
