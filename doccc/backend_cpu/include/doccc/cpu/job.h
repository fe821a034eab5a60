// One call of the model: where it has got to, and how it goes on. One thread at a time moves it along.
#pragma once

#include "doccc/cpu/model.h"
#include "doccc/cpu/system.h"

namespace doccc {

struct Job {
  const Launch* launches;
  Cursor cursor;
  void* const* places;  // of every launch's arguments
  void** arguments;     // the same, but for windows that have moved
  const char* arena;
  double* seconds;  // null, or what each region has taken so far
  int last_region;  // the job ends before any later one

  const Launch* launch = nullptr;  // the one under way; null at the end
  double last_finish = 0;
  int fault = 0;

  void start() {
    if (seconds) last_finish = now();
    find_launch();
  }

  int64_t steps() const { return launch->steps(cursor.dims); }

  void run_step(int64_t step, int64_t previous, char* scratch) {
    launch->kernel(arguments + launch->first_argument, cursor.dims, step, previous, scratch, &fault);
  }

  void finish_launch() {
    if (seconds) {
      const double time = now();
      seconds[launch->region] += time - last_finish;
      last_finish = time;
    }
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
  // After a fault a scalar means nothing, and might never end its loop.
  void find_launch() {
    while (cursor.is_at_scalar() && !fault) {
      cursor.advance(*reinterpret_cast<const int64_t*>(arena + cursor.scalar_offset()));
    }
    launch = cursor.is_at_launch() ? launches + cursor.step : nullptr;
    if (launch && launch->region > last_region) launch = nullptr;
    if (launch && launch->move_windows) {
      launch->move_windows(arguments + launch->first_argument, places + launch->first_argument, cursor.dims);
    }
  }
};

}  // namespace doccc
