// How a call learns that it should stop early. Engines ask between one launch and the next.
#pragma once

#include <pthread.h>
#include <stdint.h>
#include <time.h>

namespace doccc {

// Lets the caller's runtime handle its signals, and returns nonzero to end the call.
using Poll = int();

class Interruption {
 public:
  static constexpr int64_t kPollNanoseconds = 50'000'000;

  // Python handles signals on its main thread alone, so calls on other threads never poll.
  void poll_on(pthread_t thread, Poll* poll) {
    polling_thread_ = thread;
    poll_ = poll;
  }

  // A request that came between two calls must not end the second.
  void start_call() {
    __atomic_store_n(&is_requested_, false, __ATOMIC_RELAXED);
    next_poll_ = 0;
  }

  // Any thread may call the next three.

  void request() { __atomic_store_n(&is_requested_, true, __ATOMIC_RELAXED); }

  bool was_requested() const { return __atomic_load_n(&is_requested_, __ATOMIC_RELAXED); }

  // This also polls, if it is time to.
  bool is_requested() {
    if (was_requested()) return true;
    if (!is_time_to_poll() || poll_() == 0) return false;
    request();
    return true;
  }

 private:
  bool is_time_to_poll() {
    if (!poll_ || !pthread_equal(pthread_self(), polling_thread_)) return false;
    timespec time;
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);  // a precise clock would cost as much as a small launch
    const int64_t now = int64_t(time.tv_sec) * 1'000'000'000 + time.tv_nsec;
    if (now < next_poll_) return false;
    const bool is_first_look = next_poll_ == 0;
    next_poll_ = now + kPollNanoseconds;
    return !is_first_look;
  }

  bool is_requested_;
  Poll* poll_;
  pthread_t polling_thread_;
  int64_t next_poll_;
};

}  // namespace doccc
