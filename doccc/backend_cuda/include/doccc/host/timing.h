// Times each region in place, as the time that its steps add to a graph of all the steps before them.
// A kernel timed alone would find its weights in the cache, and would overlap with no neighbour.
// The two graphs take turns, because a GPU's clock at its power limit swings by more than a region takes.
//
// Under control flow no such graphs exist, so each launch is timed alone and a region's are added up.
#pragma once

#include <algorithm>

#include "doccc/host/graph.h"

namespace doccc {

class RegionTimer {
 public:
  RegionTimer(const Run& run, CUstream stream, CUstream private_stream)
      : run_(run), plan_(run.plan), stream_(stream), private_stream_(private_stream) {}
  RegionTimer(const RegionTimer&) = delete;
  ~RegionTimer() {
    close(shorter_);
    close(longer_);
    free(regions_);
    for (CUevent event : {start_, end_}) {
      if (event) driver.destroy_event(event);
    }
  }

  // The last graph to run is the whole plan, so the outputs are those of an ordinary call.
  int measure(int repeats, double* seconds) {
    DOCCC_TRY(check(driver.create_event(&start_, CU_EVENT_DEFAULT), "create an event"));
    DOCCC_TRY(check(driver.create_event(&end_, CU_EVENT_DEFAULT), "create an event"));
    for (int region = 0; region < plan_.counts.regions; ++region) seconds[region] = 0;
    if (!plan_.flow.is_straight) return time_each_launch(seconds);

    // The sizes decide which of a region's variants runs.
    DOCCC_TRY(allocate_zeros(regions_, plan_.step_count));
    int count = 0;
    for (Cursor at = run_.start(); at.is_at_launch(); at.advance()) {
      regions_[count++] = plan_.steps[at.step].region;
    }
    double whole = 0;
    DOCCC_TRY(capture_steps(longer_, run_, count, private_stream_));
    DOCCC_TRY(time_replays(longer_, 1, whole));
    close(longer_);
    const int replays = affordable_replays(whole, repeats);

    double excess = 0;  // A region that seems to save time shows as 0, and the next has that much less.
    for (int step = 0; step < count; ++step) {
      if (step + 1 < count && regions_[step + 1] == regions_[step]) continue;
      double added = 0;
      DOCCC_TRY(extend_to(step + 1));
      DOCCC_TRY(time_difference(replays, added));
      seconds[regions_[step]] += std::max(added - excess, 0.0);
      excess = std::max(excess - added, 0.0);
    }
    return DOCCC_OK;
  }

 private:
  static constexpr int kTurns = 3;
  static constexpr double kBudgetSeconds = 1;

  int time_each_launch(double* seconds) {
    DOCCC_TRY(launch_rest(run_, run_.start(), stream_));  // warms up
    for (Cursor cursor = run_.start(); !cursor.has_ended();) {
      if (cursor.is_at_scalar()) {
        DOCCC_TRY(follow_scalar(run_, cursor, stream_));
        continue;
      }
      const int region = plan_.steps[cursor.step].region;
      double launch = 0;
      DOCCC_TRY(check(driver.record_event(start_, stream_), "record an event"));
      DOCCC_TRY(launch_steps(run_, cursor, 1, stream_));
      DOCCC_TRY(time_since_start(launch));
      seconds[region] += launch;
    }
    return DOCCC_OK;
  }

  // One count serves every graph, so that what each turn costs besides cancels in the differences.
  int affordable_replays(double whole, int repeats) const {
    const double seconds_per_replay = kTurns * plan_.counts.regions * whole;
    if (seconds_per_replay * repeats <= kBudgetSeconds) return repeats;
    return 1 + int(kBudgetSeconds / seconds_per_replay);
  }

  int extend_to(int count) {
    close(shorter_);
    std::swap(shorter_, longer_);
    return capture_steps(longer_, run_, count, private_stream_);
  }

  int time_difference(int replays, double& median) {
    double differences[kTurns];
    for (double& difference : differences) {
      double shorter = 0, longer = 0;
      if (shorter_.instance) DOCCC_TRY(time_replays(shorter_, replays, shorter));
      DOCCC_TRY(time_replays(longer_, replays, longer));
      difference = longer - shorter;
    }
    std::sort(differences, differences + kTurns);
    median = differences[kTurns / 2];
    return DOCCC_OK;
  }

  int time_replays(const Graph& graph, int replays, double& each) {
    DOCCC_TRY(replay(graph, stream_));  // warms up, and keeps the GPU busy while the next are queued
    DOCCC_TRY(check(driver.record_event(start_, stream_), "record an event"));
    for (int i = 0; i < replays; ++i) DOCCC_TRY(replay(graph, stream_));
    DOCCC_TRY(time_since_start(each));
    each /= replays;
    return DOCCC_OK;
  }

  int time_since_start(double& seconds) {
    float milliseconds = 0;
    DOCCC_TRY(check(driver.record_event(end_, stream_), "record an event"));
    DOCCC_TRY(check(driver.synchronize_event(end_), "run the model"));
    DOCCC_TRY(check(driver.get_elapsed_time(&milliseconds, start_, end_), "read the GPU's clock"));
    seconds = milliseconds / 1e3;
    return DOCCC_OK;
  }

  RelaxedCapture relaxed_;
  const Run& run_;
  const Plan& plan_;
  CUstream stream_;
  CUstream private_stream_;
  int* regions_ = nullptr;  // of the steps that run
  Graph shorter_ = {}, longer_ = {};
  CUevent start_ = nullptr;
  CUevent end_ = nullptr;
};

}  // namespace doccc
