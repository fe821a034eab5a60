// The streams that a stream loop's chunks take in turn. They fork from the caller's stream and join it again.
#pragma once

#include "doccc/host/driver.h"
#include "doccc/host/plan.h"

namespace doccc {

// A stream that joins a capture stays in it until that ends, so each workspace has streams of its own.
struct SideStreams {
  CUstream streams[kSideStreamCount];
  CUevent event;  // one is enough: a wait is for the record before it, whatever is recorded later
};

inline int open(SideStreams& side, const Plan& plan) {
  bool is_needed = false;
  for (int step = 0; step < plan.step_count; ++step) is_needed |= plan.steps[step].counter != kNoCounter;
  if (!is_needed) return DOCCC_OK;
  RelaxedCapture relaxed;
  for (CUstream& stream : side.streams) {
    DOCCC_TRY(check(driver.create_stream(&stream, CU_STREAM_NON_BLOCKING), "create a stream"));
  }
  return check(driver.create_event(&side.event, CU_EVENT_DISABLE_TIMING), "create an event");
}

inline void close(SideStreams& side) {
  for (CUstream stream : side.streams) {
    if (stream) driver.destroy_stream(stream);
  }
  if (side.event) driver.destroy_event(side.event);
}

// Follows a cursor, and keeps `stream` the one that its step belongs on. It must end with `join`.
class Route {
 public:
  Route(const SideStreams& side, CUstream origin) : stream(origin), side_(side), origin_(origin) {}

  // `turns` tells whether the step starts a chunk, or is the first after a loop.
  int follow(const Cursor& cursor, int counter, bool& turns) {
    const bool repeats = counter != kNoCounter && cursor.step <= last_step_;
    const int64_t chunk = counter == kNoCounter ? 0 : cursor.dims[counter];
    last_step_ = cursor.step;
    turns = counter != counter_ || repeats;
    if (!turns) return DOCCC_OK;
    // A loop around the stream loop may start it again straight away.
    if (counter != counter_ || chunk == 0) {
      DOCCC_TRY(join());
      if (counter != kNoCounter) DOCCC_TRY(fork(counter));
    }
    if (counter != kNoCounter) stream = side_.streams[chunk % kSideStreamCount];
    return DOCCC_OK;
  }

  bool has_forked() const { return counter_ != kNoCounter; }

  int join() {
    if (!has_forked()) return DOCCC_OK;
    counter_ = kNoCounter;
    stream = origin_;
    for (CUstream each : side_.streams) DOCCC_TRY(order(each, origin_));
    return DOCCC_OK;
  }

  CUstream stream;

 private:
  int fork(int counter) {
    counter_ = counter;
    for (CUstream each : side_.streams) DOCCC_TRY(order(origin_, each));
    return DOCCC_OK;
  }

  int order(CUstream earlier, CUstream later) const {
    DOCCC_TRY(check(driver.record_event(side_.event, earlier), "order a stream loop's streams"));
    return check(driver.wait_for_event(later, side_.event, 0), "order a stream loop's streams");
  }

  const SideStreams& side_;
  CUstream origin_;
  int counter_ = kNoCounter;  // of the loop that has forked
  int last_step_ = -1;
};

}  // namespace doccc
