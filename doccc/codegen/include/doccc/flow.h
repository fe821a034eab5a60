// The order in which a plan's launches run. Both engines follow it with a cursor.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace doccc {

// A step is a launch, by its position, or the reading of a scalar: those are numbered after the launches.
struct Flow {
  static constexpr int kStart = -1, kEnd = -2;

  // The step after `done`; `scalar` is what that read. Loops keep all their state in the inner dimensions.
  int (*after)(int done, int64_t scalar, int64_t* dims);
  int launch_count;
  const int* scalars;  // the arena's slot for each int64_t
  int scalar_count;
  bool is_straight;  // launches run in order, and none runs twice
};

// The step to take next. Its number and `dims` are all that is needed to resume a run.
struct Cursor {
  const Flow* flow;
  int64_t* dims;
  int step;

  static Cursor at_start(const Flow& flow, int64_t* dims) {
    return {&flow, dims, flow.after(Flow::kStart, 0, dims)};
  }

  bool has_ended() const { return step == Flow::kEnd; }
  bool is_at_launch() const { return step >= 0 && step < flow->launch_count; }
  bool is_at_scalar() const { return step >= flow->launch_count; }
  int scalar_slot() const { return flow->scalars[step - flow->launch_count]; }

  void advance(int64_t scalar = 0) { step = flow->after(step, scalar, dims); }
};

}  // namespace doccc
