// The library's one thread pool, which runs a model's launches one after the other.
//
// A launch's steps are partitioned into equal ranges, one for each thread, so that a thread tends to meet the
// data that it wrote in the launch before. A thread that has finished its own range steals steps from the far
// end of the others'.
//
// A barrier between launches would make every thread wait for one that the system has descheduled. So there
// is none: a launch ends when its steps are done, and the thread that finishes it starts the next. The others
// learn of that from the epoch, a counter that advances when a launch starts and when the job ends.
#pragma once

#include <pthread.h>
#include <signal.h>

#include "doccc/cpu/job.h"
#include "doccc/cpu/system.h"

namespace doccc {

class ThreadPool {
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
    const bool is_ready = spawn(threads, scratch_bytes);
    if (is_ready) {
      job_ = &job;
      __atomic_store_n(&is_running_, true, __ATOMIC_RELAXED);
      pin(threads);
      set_active_threads(threads);
      partition();
      while (true) {
        const int seen = epoch();  // read first, or the job could end unnoticed before the wait
        if (!__atomic_load_n(&is_running_, __ATOMIC_ACQUIRE)) break;
        pin(threads);
        work(0, scratch);
        await_next_epoch(seen, job.interruption);
      }
    }
    end_turn();
    return is_ready;
  }

  // This lock guards which threads exist. A call holds it only while it starts threads, so that a fork, a new
  // context and the end of one never wait for a call.
  void lock() { pthread_mutex_lock(&threads_mutex_); }
  void unlock() { pthread_mutex_unlock(&threads_mutex_); }

  // Ends all the threads. It needs the lock, and no call may be under way.
  void join() {
    set_active_threads(kJoining);
    advance_epoch();
    for (int i = 1; i <= spawned_; ++i) pthread_join(workers_[i].thread, nullptr);
    forget_threads();
  }

  // In the child of a fork the threads do not exist, and the call that was under way will never end.
  // It needs the lock.
  void reset_after_fork() {
    for (int i = 0; i <= spawned_; ++i) workers_[i].range = {};
    forget_threads();
    turn_ = PTHREAD_MUTEX_INITIALIZER;
    caller_ = {};
    is_running_ = false;
  }

 private:
  static constexpr timespec kPollInterval = {0, Interruption::kPollNanoseconds};
  static constexpr int kJoining = -1;  // as the number of active threads, it tells every worker to return
  static constexpr int kMostBatchesPerThread = 256;
  static constexpr double kSpinSeconds = 300e-6;  // before a thread with a core of its own gives it up
  static constexpr double kYieldSeconds = 5e-3;   // before it sleeps, if the job is still running

  // The batches from `next` up to `end` are still to be taken. Both change in one atomic operation.
  struct alignas(8) Range {
    uint32_t next, end;
  };

  struct alignas(128) Worker {
    Range range;
    ThreadPool* pool;
    pthread_t thread;
    Pages scratch;
  };

  void forget_threads() {
    for (int i = 1; i <= spawned_; ++i) workers_[i].scratch.release();
    spawned_ = pinned_ = sleepers_ = 0;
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

  // Starts threads until there are `threads`, counting the caller. False means that one could not start.
  bool spawn(int threads, size_t scratch_bytes) {
    if (spawned_ + 1 >= threads) return true;
    lock();
    set_active_threads(0);
    sigset_t all, before;  // signals are for the application's own threads
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (; spawned_ + 1 < threads; ++spawned_) {
      Worker& worker = workers_[spawned_ + 1];
      worker.pool = this;
      if (!worker.scratch.allocate(scratch_bytes) ||
          pthread_create(&worker.thread, nullptr, serve, &worker)) {
        worker.scratch.release();
        break;
      }
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    unlock();
    return spawned_ + 1 >= threads;
  }

  // Linux often wakes a thread on the core of its waker, and may leave both there. So each worker is pinned
  // to its own share of the cores that the caller may use but is not on. The caller is never pinned.
  void pin(int threads) {
    const int core = sched_getcpu();
    if (core == callers_core_ && threads == pinned_) return;
    callers_core_ = core;
    pinned_ = threads;
    const Cores allowed = Cores::allowed();
    const bool is_oversubscribed = allowed.count() < threads;
    __atomic_store_n(&is_oversubscribed_, is_oversubscribed, __ATOMIC_RELAXED);
    for (int i = 1; i < threads; ++i) {
      const Cores cores = is_oversubscribed ? allowed : allowed.share(i - 1, threads - 1, core);
      cores.confine(workers_[i].thread);
    }
  }

  static void* serve(void* argument) {
    Worker& worker = *static_cast<Worker*>(argument);
    ThreadPool& pool = *worker.pool;
    const int me = &worker - pool.workers_;
    set_float_mode(kStandardFloatMode);
    while (true) {
      const int seen = pool.epoch();
      const int threads = pool.active_threads();
      if (threads == kJoining) return nullptr;
      if (me < threads) {
        pool.work(me, worker.scratch.start);
        pool.await_next_epoch(seen);
      } else {
        sleep_on(&pool.active_threads_, threads);
      }
    }
  }

  // Runs this thread's own batches, and then steals the others'.
  //
  // The job lives on its caller's stack, and may end at any time once all batches are reported. So a thread
  // looks at the job only while it holds a batch that it has not reported, or after reporting the last one.
  void work(int me, char* scratch) {
    const int threads = active_threads();
    int64_t done = 0, previous_step = -1;
    for (int i = 0; i < threads; ++i) {
      Range& range = workers_[(me + i) % threads].range;
      const bool is_own = i == 0;
      for (int64_t batch = take(range, is_own); batch >= 0; batch = take(range, is_own)) {
        const int64_t first = batch * batch_size_;
        for (int64_t step = first; step < first + batch_size_ && step < steps_; ++step) {
          job_->run_step(step, previous_step, scratch);
          previous_step = step;
        }
        ++done;
      }
    }
    if (done == 0) return;
    const bool is_last = __atomic_sub_fetch(&unfinished_batches_, done, __ATOMIC_ACQ_REL) == 0;
    if (!is_last) return;
    job_->finish_launch();
    job_->run_alone(1, scratch);
    if (job_->launch) {
      partition();
    } else {
      __atomic_store_n(&is_running_, false, __ATOMIC_RELEASE);
      advance_epoch();
    }
  }

  // A range's owner takes its first batch, and a thief its last. The result is -1 if the range is empty.
  static int64_t take(Range& range, bool is_own) {
    Range seen, rest;
    __atomic_load(&range, &seen, __ATOMIC_RELAXED);
    do {
      if (seen.next == seen.end) return -1;
      rest = is_own ? Range{seen.next + 1, seen.end} : Range{seen.next, seen.end - 1};
    } while (!__atomic_compare_exchange(&range, &seen, &rest, true, __ATOMIC_ACQUIRE, __ATOMIC_RELAXED));
    return is_own ? seen.next : rest.end;
  }

  // Starts the job's current launch, by giving each thread its range. Taking a step costs an atomic
  // operation, so steps are taken in batches where there are very many.
  void partition() {
    const int threads = active_threads();
    steps_ = job_->steps();
    batch_size_ = steps_ / (kMostBatchesPerThread * threads) + 1;
    const int64_t batches = (steps_ + batch_size_ - 1) / batch_size_;
    __atomic_store_n(&unfinished_batches_, batches, __ATOMIC_RELAXED);
    const auto first_batch_of = [=](int thread) {
      return uint32_t((batches * thread + threads - 1) / threads);
    };
    for (int i = 0; i < threads; ++i) {
      Range range{first_batch_of(i), first_batch_of(i + 1)};
      __atomic_store(&workers_[i].range, &range, __ATOMIC_RELEASE);
    }
    advance_epoch();
  }

  int active_threads() { return __atomic_load_n(&active_threads_, __ATOMIC_ACQUIRE); }

  void set_active_threads(int threads) {
    const int before = __atomic_exchange_n(&active_threads_, threads, __ATOMIC_ACQ_REL);
    if (before != threads) wake_all(&active_threads_);
  }

  int epoch() { return __atomic_load_n(&epoch_, __ATOMIC_SEQ_CST); }

  void advance_epoch() {
    __atomic_add_fetch(&epoch_, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&sleepers_, __ATOMIC_SEQ_CST)) wake_all(&epoch_);
  }

  // Waking a sleeping thread takes about as long as a small launch. So a thread first spins, then yields its
  // core while the job is still running, and only then sleeps. One that shares its core sleeps at once.
  // The caller passes its interruption and keeps polling it, since another thread may be running a long loop.
  void await_next_epoch(int seen, Interruption* interruption = nullptr) {
    const bool has_core = !__atomic_load_n(&is_oversubscribed_, __ATOMIC_RELAXED);
    for (const double start = now(); epoch() == seen;) {
      const double waited = now() - start;
      if (has_core && waited < kSpinSeconds) {
        for (int i = 0; i < 8 && epoch() == seen; ++i) relax();
      } else if (has_core && waited < kYieldSeconds && __atomic_load_n(&is_running_, __ATOMIC_RELAXED)) {
        sched_yield();
      } else {
        __atomic_add_fetch(&sleepers_, 1, __ATOMIC_SEQ_CST);
        sleep_on(&epoch_, seen, interruption ? &kPollInterval : nullptr);
        __atomic_sub_fetch(&sleepers_, 1, __ATOMIC_SEQ_CST);
        if (interruption) interruption->is_requested();
      }
    }
  }

  pthread_mutex_t threads_mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_t turn_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_t caller_ = {};  // whose turn it is
  int spawned_ = 0;
  int pinned_ = 0, callers_core_ = -1;
  alignas(128) int64_t unfinished_batches_ = 0;
  alignas(128) int epoch_ = 0;  // changes when a launch starts, and when the job ends
  int sleepers_ = 0;
  int active_threads_ = 0;  // how many threads the job uses
  bool is_running_ = false;
  bool is_oversubscribed_ = false;  // there are more threads than cores
  Job* job_ = nullptr;
  int64_t steps_ = 0, batch_size_ = 0;
  Worker workers_[kMostThreads] = {};
};

}  // namespace doccc
