// Times each region in place, as the time that its steps add to a graph of all the steps before them.
// A kernel timed alone would find its weights in the cache, and would overlap with no neighbour.
//
// Under control flow no such graphs exist, so each launch is timed alone and a region's are added up.
#pragma once

#include "doccc/host/graph.h"

namespace doccc {

class RegionTimer {
 public:
  RegionTimer(const Run& run, CUstream stream, CUstream private_stream)
      : run_(run), plan_(*run.gpu.plan), stream_(stream), private_stream_(private_stream) {}
  RegionTimer(const RegionTimer&) = delete;
  ~RegionTimer() {
    free(regions_);
    for (CUevent event : {start_, end_}) {
      if (event) driver.destroy_event(event);
    }
  }

  // The last graph to run is the whole plan, so the outputs are those of an ordinary call.
  int measure(int repeats, double* seconds) {
    DOCCC_TRY(check(driver.create_event(&start_, CU_EVENT_DEFAULT), "create an event"));
    DOCCC_TRY(check(driver.create_event(&end_, CU_EVENT_DEFAULT), "create an event"));
    for (int region = 0; region < kLibrary.region_count; ++region) seconds[region] = 0;
    if (!plan_.flow.is_straight) return time_each_launch(seconds);

    // The sizes decide which of a region's variants runs.
    DOCCC_TRY(allocate_zeros(regions_, plan_.step_count));
    int count = 0;
    for (Cursor at = run_.start(); at.is_at_launch(); at.advance()) {
      regions_[count++] = plan_.steps[at.step].region;
    }
    double whole = 0;
    DOCCC_TRY(time_steps(count, 1, whole));
    const int replays = affordable_replays(whole, repeats);

    // From the end, since a disturbance only ever adds time: no graph can take longer than a longer one.
    double later = 0;
    int later_region = -1;
    for (int step = count - 1; step >= 0; --step) {
      if (regions_[step] == later_region) continue;
      double so_far = 0;
      DOCCC_TRY(time_steps(step + 1, replays, so_far));
      if (later_region >= 0) {
        if (so_far > later) so_far = later;
        seconds[later_region] += later - so_far;
      }
      later = so_far;
      later_region = regions_[step];
    }
    if (later_region >= 0) seconds[later_region] += later;
    return time_steps(count, 1, whole);
  }

 private:
  static constexpr int kTrials = 3;
  static constexpr double kBudgetSeconds = 1;

  int time_each_launch(double* seconds) {
    DOCCC_TRY(launch_rest(run_, run_.start(), stream_));  // warms up
    for (Cursor cursor = run_.start(); !cursor.has_ended();) {
      if (cursor.is_at_scalar()) {
        DOCCC_TRY(follow_scalar(run_, cursor, stream_));
        continue;
      }
      const int region = plan_.steps[cursor.step].region;
      float milliseconds = 0;
      DOCCC_TRY(check(driver.record_event(start_, stream_), "record an event"));
      DOCCC_TRY(launch_steps(run_, cursor, 1, stream_));
      DOCCC_TRY(time_since_start(milliseconds));
      seconds[region] += milliseconds / 1e3;
    }
    return DOCCC_OK;
  }

  // One count serves every graph, so that what each trial costs besides cancels in the differences.
  int affordable_replays(double whole, int repeats) const {
    const double seconds_per_replay = kTrials * kLibrary.region_count * whole / 2;
    if (seconds_per_replay * repeats <= kBudgetSeconds) return repeats;
    return 1 + int(kBudgetSeconds / seconds_per_replay);
  }

  int time_steps(int count, int replays, double& seconds) {
    Graph graph = {};
    int status = capture_steps(graph, run_, count, private_stream_);
    for (int trial = 0; trial < kTrials && status == DOCCC_OK; ++trial) {
      float milliseconds = 0;
      status = time_replays(graph, replays, milliseconds);
      const double each = milliseconds / 1e3 / replays;
      if (trial == 0 || each < seconds) seconds = each;
    }
    close(graph);
    return status;
  }

  int time_replays(const Graph& graph, int replays, float& milliseconds) {
    DOCCC_TRY(replay(graph, stream_));  // warms up, and keeps the GPU busy while the next are queued
    DOCCC_TRY(check(driver.record_event(start_, stream_), "record an event"));
    for (int i = 0; i < replays; ++i) DOCCC_TRY(replay(graph, stream_));
    return time_since_start(milliseconds);
  }

  int time_since_start(float& milliseconds) {
    DOCCC_TRY(check(driver.record_event(end_, stream_), "record an event"));
    DOCCC_TRY(check(driver.synchronize_event(end_), "run the model"));
    return check(driver.get_elapsed_time(&milliseconds, start_, end_), "read the GPU's clock");
  }

  RelaxedCapture relaxed_;
  const Run& run_;
  const Plan& plan_;
  CUstream stream_;
  CUstream private_stream_;
  int* regions_ = nullptr;  // of the steps that run
  CUevent start_ = nullptr;
  CUevent end_ = nullptr;
};

}  // namespace doccc
