// The library's one team of threads, which runs a model's launches one after the other.
//
// A launch's steps are dealt out in equal runs, so that a thread tends to meet the data that it wrote
// before. A thread that has finished its own run takes steps from the far end of the others'. A launch
// ends when its steps are done, not when all threads have arrived, so a thread that the system has set
// aside holds nobody up unless it is inside a step. Whoever ends a launch starts the next.
#pragma once

#include <pthread.h>
#include <signal.h>

#include "doccc/cpu/job.h"
#include "doccc/cpu/system.h"

namespace doccc {

class Team {
 public:
  static constexpr int kMostThreads = 256;

  // Calls take turns. The caller works too, as thread 0. False means that a thread could not be started.
  bool run(Job& job, int threads, char* scratch, size_t scratch_bytes) {
    job.run_alone(threads == 1 ? INT64_MAX : 1, scratch);
    if (!job.launch) return true;
    if (is_own_turn()) {  // a signal's handler is calling, from within this thread's unfinished call
      job.run_alone(INT64_MAX, scratch);
      return true;
    }
    job.is_cancelled = !take_turn(*job.interruption);
    if (job.is_cancelled) return true;
    const bool is_ready = hire(threads, scratch_bytes);
    if (is_ready) {
      job_ = &job;
      __atomic_store_n(&is_running_, true, __ATOMIC_RELAXED);
      seat(threads);
      set_width(threads);
      deal();
      for (int seen; seen = news(), __atomic_load_n(&is_running_, __ATOMIC_ACQUIRE);) {
        seat(threads);
        work(0, scratch);
        await_news(seen, job.interruption);
      }
    }
    end_turn();
    return is_ready;
  }

  // This lock guards which threads exist. A call holds it only while it starts threads, so that a fork, a new
  // context and the end of one never wait for a call.
  void lock() { pthread_mutex_lock(&threads_mutex_); }
  void unlock() { pthread_mutex_unlock(&threads_mutex_); }

  // The next two need the lock.

  // No call may be under way.
  void dismiss() {
    set_width(kDismissed);
    announce();
    for (int i = 1; i <= hired_; ++i) pthread_join(members_[i].thread, nullptr);
    forget_threads();
  }

  // In the child of a fork the threads do not exist, and the call that was under way will never end.
  void reset_after_fork() {
    for (int i = 0; i <= hired_; ++i) members_[i].run = {};
    forget_threads();
    turn_ = PTHREAD_MUTEX_INITIALIZER;
    caller_ = {};
    is_running_ = false;
  }

 private:
  static constexpr timespec kPollInterval = {0, Interruption::kPollNanoseconds};
  static constexpr int kDismissed = -1;
  static constexpr double kSpinSeconds = 300e-6;  // before a thread with a core of its own gives it up
  static constexpr double kYieldSeconds = 5e-3;   // before it sleeps, if the job is still running

  // The steps from `next` up to `end` are still to be taken. Both change in one atomic operation.
  struct alignas(8) Run {
    uint32_t next, end;
  };

  struct alignas(128) Member {
    Run run;
    Team* team;
    pthread_t thread;
    Pages scratch;
  };

  void forget_threads() {
    for (int i = 1; i <= hired_; ++i) members_[i].scratch.release();
    hired_ = seated_ = sleepers_ = 0;
  }

  // False means that the call was interrupted while it waited for another.
  bool take_turn(Interruption& interruption) {
    for (bool has_turn = pthread_mutex_trylock(&turn_) == 0; !has_turn; has_turn = try_turn_for_a_while()) {
      if (interruption.is_requested()) return false;
    }
    __atomic_store_n(&caller_, pthread_self(), __ATOMIC_RELAXED);
    return true;
  }

  bool try_turn_for_a_while() {
    constexpr long kSecond = 1'000'000'000;
    timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    const long nanoseconds = now.tv_nsec + kPollInterval.tv_nsec;
    const timespec deadline = {now.tv_sec + nanoseconds / kSecond, nanoseconds % kSecond};
    return pthread_mutex_timedlock(&turn_, &deadline) == 0;
  }

  void end_turn() {
    __atomic_store_n(&caller_, pthread_t{}, __ATOMIC_RELAXED);
    pthread_mutex_unlock(&turn_);
  }

  bool is_own_turn() { return pthread_equal(__atomic_load_n(&caller_, __ATOMIC_RELAXED), pthread_self()); }

  bool hire(int threads, size_t scratch_bytes) {
    if (hired_ + 1 >= threads) return true;
    lock();
    set_width(0);
    sigset_t all, before;  // signals are for the application's own threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; hired_ + 1 < threads; ++hired_) {
      Member& member = members_[hired_ + 1];
      member.team = this;
      if (!member.scratch.allocate(scratch_bytes) ||
          pthread_create(&member.thread, nullptr, serve, &member)) {
        member.scratch.release();
        break;
      }
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    unlock();
    return hired_ + 1 >= threads;
  }

  // Linux likes to wake a thread on the core of its waker, and may leave both there. So the caller's other
  // cores are divided among the members. The caller itself is never tied down.
  void seat(int threads) {
    const int core = sched_getcpu();
    if (core == callers_core_ && threads == seated_) return;
    callers_core_ = core, seated_ = threads;
    const Cores allowed = Cores::allowed();
    const bool is_crowded = allowed.count() < threads;
    __atomic_store_n(&is_crowded_, is_crowded, __ATOMIC_RELAXED);
    for (int i = 1; i < threads; ++i) {
      (is_crowded ? allowed : allowed.share(i - 1, threads - 1, core)).confine(members_[i].thread);
    }
  }

  static void* serve(void* argument) {
    Member& member = *static_cast<Member*>(argument);
    Team& team = *member.team;
    const int me = &member - team.members_;
    set_float_mode(kStandardFloatMode);
    for (int seen, width; seen = team.news(), (width = team.width()) != kDismissed;) {
      if (me < width) {
        team.work(me, member.scratch.start);
        team.await_news(seen);
      } else {
        sleep_on(&team.width_, width);
      }
    }
    return nullptr;
  }

  // A thread looks at the job only while it holds a step that it has not reported: until then, the
  // launch cannot end.
  void work(int me, char* scratch) {
    const int threads = width();
    int64_t done = 0, previous = -1;
    for (int i = 0; i < threads; ++i) {
      Run& run = members_[(me + i) % threads].run;
      for (int64_t step; (step = take(run, i == 0)) >= 0; ++done) {
        for (int64_t s = step * batch_; s < (step + 1) * batch_ && s < steps_; ++s) {
          job_->run_step(s, previous, scratch);
          previous = s;
        }
      }
    }
    if (done == 0 || __atomic_sub_fetch(&unreported_, done, __ATOMIC_ACQ_REL) != 0) return;
    job_->finish_launch();
    job_->run_alone(1, scratch);
    if (job_->launch) return deal();
    __atomic_store_n(&is_running_, false, __ATOMIC_RELEASE);
    announce();
  }

  static int64_t take(Run& run, bool is_own) {
    Run seen, rest;
    __atomic_load(&run, &seen, __ATOMIC_RELAXED);
    do {
      if (seen.next == seen.end) return -1;
      rest = is_own ? Run{seen.next + 1, seen.end} : Run{seen.next, seen.end - 1};
    } while (!__atomic_compare_exchange(&run, &seen, &rest, true, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED));
    return is_own ? seen.next : rest.end;
  }

  // Starts the job's current launch. Steps go in batches where there are very many.
  void deal() {
    const int threads = width();
    steps_ = job_->steps();
    batch_ = steps_ / (256 * threads) + 1;
    const int64_t count = (steps_ + batch_ - 1) / batch_;
    __atomic_store_n(&unreported_, count, __ATOMIC_RELAXED);
    for (int i = 0; i < threads; ++i) {
      Run run{uint32_t((count * i + threads - 1) / threads),
              uint32_t((count * (i + 1) + threads - 1) / threads)};
      __atomic_store(&members_[i].run, &run, __ATOMIC_RELEASE);
    }
    announce();
  }

  int width() { return __atomic_load_n(&width_, __ATOMIC_ACQUIRE); }

  void set_width(int threads) {
    if (__atomic_exchange_n(&width_, threads, __ATOMIC_ACQ_REL) != threads) wake_all(&width_);
  }

  int news() { return __atomic_load_n(&news_, __ATOMIC_SEQ_CST); }

  void announce() {
    __atomic_add_fetch(&news_, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&sleepers_, __ATOMIC_SEQ_CST)) wake_all(&news_);
  }

  // Waking a sleeper takes about as long as a small launch, so within a job a thread only offers its core.
  // The caller passes its interruption and keeps polling it, since another thread may be running a long loop.
  void await_news(int seen, Interruption* interruption = nullptr) {
    const bool has_core = !__atomic_load_n(&is_crowded_, __ATOMIC_RELAXED);
    for (const double start = now(); news() == seen;) {
      const double waited = now() - start;
      if (has_core && waited < kSpinSeconds) {
        for (int i = 0; i < 8 && news() == seen; ++i) relax();
      } else if (has_core && waited < kYieldSeconds && __atomic_load_n(&is_running_, __ATOMIC_RELAXED)) {
        sched_yield();
      } else {
        __atomic_add_fetch(&sleepers_, 1, __ATOMIC_SEQ_CST);
        sleep_on(&news_, seen, interruption ? &kPollInterval : nullptr);
        __atomic_sub_fetch(&sleepers_, 1, __ATOMIC_SEQ_CST);
        if (interruption) interruption->is_requested();
      }
    }
  }

  pthread_mutex_t threads_mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_t turn_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_t caller_ = {};  // whose turn it is
  int hired_ = 0;
  int seated_ = 0, callers_core_ = -1;
  alignas(128) int64_t unreported_ = 0;
  alignas(128) int news_ = 0;  // changes when a launch starts, and when the job ends
  int sleepers_ = 0;
  int width_ = 0;  // how many threads the job uses
  bool is_running_ = false;
  bool is_crowded_ = false;  // there are more threads than cores
  Job* job_ = nullptr;
  int64_t steps_ = 0, batch_ = 0;
  Member members_[kMostThreads] = {};
};

}  // namespace doccc
