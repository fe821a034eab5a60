// Runs a grid one cluster at a time, with a fiber for each thread, and turns every fault into a message.
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>

#include <algorithm>

#include "machine.h"

namespace emulator {

const Place* here;

namespace {

constexpr size_t kStackBytes = 128 << 10, kSharedRoom = 256 << 10;

std::vector<Thread> threads;
std::deque<Thread*> ready;  // the last runs next, so that one warp gets as far ahead as it can
Fiber launcher;
pthread_t launching_thread;
std::string error;
Meeting whole_cluster;
int live_threads;
bool yields;

// While the previous kernel counts as running, its memory is out of reach and those who wait for it sleep.
const std::vector<Span>* locked;
std::vector<Thread*> waiting_for_previous;

// A kernel that lets the next one start only after its own wait vouches for all those before it. So the next
// may run ahead of its wait, and if it does, then so may the one after.
bool may_run_ahead, ran_ahead, released_before_wait, released_after_wait;

uint32_t random_below(uint32_t limit) {
  random_state = random_state * 6364136223846793005u + 1442695040888963407u;
  return (random_state >> 32) * limit >> 32;
}

char* reserve(size_t bytes, int protection) {
  return static_cast<char*>(
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

void protect(const std::vector<Span>& spans, int protection) {
  for (const Span& span : spans) mprotect(span.start, span.bytes, protection);
}

void end_previous_kernel() {
  if (locked) protect(*locked, PROT_READ | PROT_WRITE);
  locked = nullptr;
  wake(waiting_for_previous);
}

// Passes control to the next ready thread, or to the launcher if there is none.
void switch_away() {
  Fiber& from = self ? self->fiber : launcher;
  if (ready.empty()) end_previous_kernel();
  if (ready.empty()) return from.switch_to(launcher);
  self = ready.back();
  ready.pop_back();
  here = &self->place;
  if (&from != &self->fiber) from.switch_to(self->fiber);
}

// Shared memory starts on a multiple of 1024, so up to 1023 bytes lie between its end and the guard.
size_t shared_extent() { return (grid->shared_bytes + 1023) / 1024 * 1024; }

char* shared_end(int rank) {
  static char* const rooms = [] {
    char* start = reserve(2 * kSharedRoom * kLargestCluster, PROT_NONE);
    for (int i = 0; i < kLargestCluster; ++i)
      mprotect(start + 2 * i * kSharedRoom, kSharedRoom, PROT_READ | PROT_WRITE);
    return start;
  }();
  return rooms + (2 * rank + 1) * kSharedRoom;
}

void check_ended(const Block& block) {
  // A kernel ends with its last block, so a wait there keeps it from ending before the previous one.
  const bool is_last = here->block >= grid->blocks - grid->cluster;
  if (is_last && !block.has_waited) fault("its block ended without waiting for the previous kernel");
  for (const Barrier& barrier : block.barriers) {
    if (!barrier.transfers.empty()) fault("its block ended while a copy to its shared memory was under way");
  }
  const auto written = [](char byte) { return byte != char(kPoison); };
  if (std::any_of(block.shared + grid->shared_bytes, block.shared + shared_extent(), written)) {
    fault("its block wrote past its %d bytes of shared memory", grid->shared_bytes);
  }
}

void run_thread() {
  grid->kernel->entry(grid_arguments);
  Block& block = *self->block;
  if (!self->products.operations.empty()) fault("it ended without waiting for its products");
  if (--block.live_threads == 0) check_ended(block);
  // Barriers do not wait for threads that have ended.
  if (int(block.all.waiting.size()) == block.live_threads) wake(block.all.waiting);
  if (int(whole_cluster.waiting.size()) == --live_threads) wake(whole_cluster.waiting);
  switch_away();
}

void reset(Block& block, int rank) {
  block.shared = shared_end(rank) - shared_extent();
  memset(block.shared, kPoison, shared_extent());
  block.live_threads = grid->threads;
  block.has_waited = false;
  block.all.waiting.clear();
  for (Meeting& meeting : block.warps) meeting.waiting.clear();
  for (Meeting& meeting : block.warpgroups) meeting.waiting.clear();
  block.barriers.clear();
}

void reset(Thread& thread, int position, int first_block) {
  static char* const stacks = reserve(kStackBytes * kMostThreads * kLargestCluster, PROT_READ | PROT_WRITE);
  const int rank = position / grid->threads;
  thread.block = &blocks[rank];
  thread.place = {position % grid->threads, first_block + rank, grid->blocks, thread.block->shared};
  thread.waits_in = nullptr;
  thread.has_waited = thread.has_begun_products = false;
  thread.cluster_syncs = 0;
  thread.copies.clear();
  thread.products.clear();
  const size_t stagger = position % 61 * 192;  // keeps the stacks' tops out of each other's cache sets
  thread.fiber.prepare(stacks + position * kStackBytes, kStackBytes - stagger, run_thread);
}

// Warps start in any order, and each from either end.
void make_ready(int count) {
  static std::vector<int> starts;
  starts.clear();
  for (int start = 0; start < count; start += kWarp) {
    starts.push_back(start);
    std::swap(starts.back(), starts[random_below(starts.size())]);
  }
  ready.clear();
  for (const int start : starts) {
    const int end = std::min(start + kWarp, count);
    const bool backwards = random_below(2);
    for (int i = start; i < end; ++i) ready.push_back(&threads[backwards ? start + end - 1 - i : i]);
  }
}

std::string describe_deadlock(int count) {
  std::string text = "deadlock:";
  for (int first = 0, last = 0; first < count; first = ++last) {
    const Thread& thread = threads[first];
    const auto alike = [&](const Thread& t) {
      return t.block == thread.block && t.waits_in == thread.waits_in;
    };
    while (last + 1 < count && alike(threads[last + 1])) ++last;
    char line[160];
    snprintf(line, sizeof line, " block %d threads %d-%d %s;", thread.place.block, thread.place.thread,
             threads[last].place.thread, thread.waits_in ? thread.waits_in : "ended");
    text += line;
  }
  return text;
}

void run_cluster(int first_block) {
  const int count = live_threads = grid->cluster * grid->threads;
  if (int(threads.size()) < count) threads.resize(count);
  for (int rank = 0; rank < grid->cluster; ++rank) reset(blocks[rank], rank);
  for (int i = 0; i < count; ++i) reset(threads[i], i, first_block);
  whole_cluster.waiting.clear();
  make_ready(count);
  yields = random_below(2);
  self = nullptr;
  switch_away();
  self = nullptr;
  end_previous_kernel();
  if (error.empty() && live_threads > 0) error = describe_deadlock(count);
}

constexpr int kSignals[] = {SIGSEGV, SIGBUS, SIGFPE};
struct sigaction earlier_actions[std::size(kSignals)];

void restore_signals() {
  for (size_t i = 0; i < std::size(kSignals); ++i) sigaction(kSignals[i], &earlier_actions[i], nullptr);
}

void on_signal(int number, siginfo_t* information, void*) {
  // The instruction runs again after this returns, and so reaches the handler whose business it is.
  if (!self || !pthread_equal(pthread_self(), launching_thread)) return restore_signals();
  if (number == SIGFPE) fault("it divided an integer by zero");
  const char* address = static_cast<char*>(information->si_addr);
  for (size_t i = 0; locked && i < locked->size(); ++i) {
    if (size_t(address - (*locked)[i].start) >= (*locked)[i].bytes) continue;
    if (!may_run_ahead)
      fault("it touched global memory that is no constant before waiting for the previous kernel");
    ran_ahead = true;
    return protect(*locked, PROT_READ | PROT_WRITE);
  }
  if (const size_t offset = address - self->block->shared; offset < kSharedRoom) {
    fault("it touched byte %zu of its %d bytes of shared memory", offset, grid->shared_bytes);
  }
  fault("it touched %p, which is outside every allocation", address);
}

void catch_signals() {
  struct sigaction action = {};
  action.sa_sigaction = on_signal;
  action.sa_flags =
      SA_SIGINFO | SA_NODEFER;  // after a fault, the handler never returns to unblock its signal
  launching_thread = pthread_self();
  for (size_t i = 0; i < std::size(kSignals); ++i) sigaction(kSignals[i], &action, &earlier_actions[i]);
}

}  // namespace

std::string run(const Grid& launched, const std::vector<Span>& unready) {
  alignas(128) static char arguments[4096];
  std::copy(launched.arguments.begin(), launched.arguments.end(), arguments);
  grid = &launched;
  grid_arguments = arguments;
  error.clear();
  ran_ahead = released_before_wait = released_after_wait = false;
  catch_signals();
  // Changing protections is slow, so only the cluster that runs first meets a running predecessor.
  protect(*(locked = &unready), PROT_NONE);
  const int clusters = grid->blocks / grid->cluster, first = random_below(clusters);
  const int64_t stride = random_below(2) ? 1 : clusters - 1;
  for (int i = 0; i < clusters && error.empty(); ++i)
    run_cluster((first + i * stride) % clusters * grid->cluster);
  restore_signals();
  may_run_ahead = ran_ahead || (released_after_wait && !released_before_wait);
  return error.empty() ? error : grid->name + ": " + error;
}

void fault(const char* format, ...) {
  char message[512];
  const int used = snprintf(message, sizeof message, "block %d thread %d: ", here->block, here->thread);
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message + used, sizeof message - used, format, arguments);
  va_end(arguments);
  error = message;
  self->fiber.switch_to(launcher);
  __builtin_unreachable();
}

void sleep_in(std::vector<Thread*>& waiting, const char* instruction) {
  self->waits_in = instruction;
  waiting.push_back(self);
  switch_away();
  self->waits_in = nullptr;
}

void wake(std::vector<Thread*>& waiting) {
  if (waiting.empty()) return;
  std::rotate(waiting.begin(), waiting.begin() + random_below(waiting.size()), waiting.end());
  for (Thread* thread : waiting) ready.push_back(thread);
  waiting.clear();
}

void sometimes_yield() {
  if (!yields || random_below(2)) return;
  ready.push_front(self);
  switch_away();
}

uint32_t shared_address(const void* pointer) {
  const size_t offset = static_cast<const char*>(pointer) - self->block->shared;
  if (offset > size_t(grid->shared_bytes)) {
    fault("offset %td is outside its %d bytes of shared memory", ptrdiff_t(offset), grid->shared_bytes);
  }
  return kFirstSharedAddress + offset;
}

void sync_block() {
  meet(self->block->all, self->block->live_threads, "sync_block", 0, [] {});
}

void sync_cluster() {
  meet(whole_cluster, live_threads, "sync_cluster", 0, [] {});
  ++self->cluster_syncs;
}

// Every block that started before this one has ended, so what is missing could come only from a later one.
void await_other_blocks() { fault("it waits for a block that has not started, and may never"); }

void launch_next_kernel() { (self->has_waited ? released_after_wait : released_before_wait) = true; }

void wait_for_previous_kernel() {
  self->has_waited = self->block->has_waited = true;
  if (locked) sleep_in(waiting_for_previous, "wait_for_previous_kernel");
}

}  // namespace emulator

// Modules are built with g++'s checks of alignment and array bounds, which call these.
struct SourceLine {
  const char* file;
  uint32_t line;
};

extern "C" __attribute__((visibility("default"))) void __ubsan_handle_type_mismatch_v1_abort(void* data,
                                                                                             void* at) {
  const auto* source = static_cast<const SourceLine*>(data);
  emulator::fault("its access to %p is misaligned, at %s:%u", at, source->file, source->line);
}

extern "C" __attribute__((visibility("default"))) void __ubsan_handle_out_of_bounds_abort(void* data, void*) {
  const auto* source = static_cast<const SourceLine*>(data);
  emulator::fault("an array's index is out of bounds, at %s:%u", source->file, source->line);
}
