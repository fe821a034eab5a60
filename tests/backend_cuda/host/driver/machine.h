// The state of the emulated GPU while it runs one cluster of one kernel.
//
// It takes every liberty that the hardware may. An asynchronous copy spoils its destination at once and lands
// only when it is waited for, fresh memory holds NaNs, and threads run in an order that varies.
#pragma once

#include <cstring>
#include <deque>
#include <string>
#include <vector>

#include "emulator.h"
#include "fiber.h"

namespace emulator {

constexpr int kPoison = 0xFF;  // bytes of this are a NaN in every format
constexpr int kWarp = 32, kWarpgroup = 128, kMostThreads = 1024, kLargestCluster = 8;
constexpr uint32_t kFirstSharedAddress = 1024;  // the system keeps what lies below

// What the stand-in keeps in a CUtensorMap.
struct TensorMap {
  static constexpr uint32_t kBoxes = 0xB0C5B0C5, kWindows = 0x12C012C0;

  const char* data;
  uint64_t reserved;  // holds the bit that the engine clears for small tensors
  uint32_t kind;
  uint8_t rank, element_bytes, swizzle_bytes, rounds_to_tf32;
  uint32_t last[5];  // each size less one
  uint16_t box[5];   // for windows: channels, and then pixels
  uint8_t steps[5];
  int8_t lower[2], upper[2];
  uint64_t stride_bytes[5];
};
static_assert(sizeof(TensorMap) <= 128);

struct Thread;

// Threads that wait for each other.
struct Meeting {
  std::vector<Thread*> waiting;
  uint64_t purpose = 0;
};

// A copy to shared memory whose bytes count towards a barrier.
struct Transfer {
  uint32_t to;
  int bytes;
  TensorMap map;     // of no kind, for plain bytes and for a store from another block
  const void* from;  // of plain bytes
  int coordinates[6];
  float values[4];
};

struct Barrier {
  int arrivals, missing, missing_bytes = 0, phase = 0;
  const Thread* unpublished_by;
  int cluster_syncs_before = 0;  // of its publisher
  std::vector<Transfer> transfers = {};
  std::vector<Thread*> waiting = {};
};

struct Block {
  char* shared;
  int live_threads;
  bool has_waited;
  Meeting all, warps[kMostThreads / kWarp], warpgroups[kMostThreads / kWarpgroup];
  std::deque<Barrier> barriers;  // shared memory holds their positions
};

// Asynchronous operations, committed in groups that complete in order.
template <class Operation>
struct Groups {
  std::vector<Operation> operations;
  std::vector<size_t> ends;

  void commit() { ends.push_back(operations.size()); }

  void clear() {
    operations.clear();
    ends.clear();
  }

  template <class Complete>
  void complete_all_but(size_t pending, Complete complete) {
    if (ends.size() <= pending) return;
    const size_t groups = ends.size() - pending, count = ends[groups - 1];
    for (size_t i = 0; i < count; ++i) complete(operations[i]);
    operations.erase(operations.begin(), operations.begin() + count);
    ends.erase(ends.begin(), ends.begin() + groups);
    for (size_t& end : ends) end -= count;
  }
};

struct Copy {
  void* to;
  const void* from;  // null for zeros
  int bytes;
};

struct Product {
  Factor factor;
  int columns;
  void *top, *bottom;
  uint64_t a, b;
  bool m_major, n_major;
  uint64_t checksum;    // of this thread's share of both tiles, when the product began
  uint32_t left[4][4];  // where `a` is zero: this thread's rows of the four matrices that were in registers
};

struct Thread {
  Place place;
  Block* block;
  Fiber fiber;
  const char* waits_in;  // null unless it is blocked
  void* operands;        // of the warp instruction that it is in
  bool has_waited, has_begun_products;
  int cluster_syncs;
  Groups<Copy> copies;
  Groups<Product> products;
};

struct Span {
  char* start;
  size_t bytes;
};

struct Grid {
  const Kernel* kernel;
  std::string name;
  int blocks, threads, shared_bytes, cluster;
  std::vector<char> arguments;
};

// Runs a kernel to its end, and returns what went wrong, if anything. `unready` is whole pages that the
// kernel before may still be using, until this one has waited for it.
std::string run(const Grid& grid, const std::vector<Span>& unready);

inline const Grid* grid;
inline const char* grid_arguments;
inline Block blocks[kLargestCluster];
inline Thread* self;
inline uint64_t random_state;

// Ends the kernel with this message, which the running thread's name is added to.
[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

void sleep_in(std::vector<Thread*>& waiting, const char* instruction);
void wake(std::vector<Thread*>& waiting);
void sometimes_yield();

// The last of `count` threads to come does `act` for them all. All must come with the same purpose.
template <class Act>
void meet(Meeting& meeting, size_t count, const char* instruction, uint64_t purpose, Act act) {
  if (meeting.waiting.empty()) meeting.purpose = purpose;
  if (meeting.purpose != purpose)
    fault("its %s differs from what the threads beside it are doing", instruction);
  if (meeting.waiting.size() + 1 < count) return sleep_in(meeting.waiting, instruction);
  act();
  wake(meeting.waiting);
  sometimes_yield();
}

inline char* shared_at(const Block& block, uint32_t address, size_t bytes) {
  const uint32_t offset = address - kFirstSharedAddress;
  if (offset + bytes > size_t(grid->shared_bytes)) {
    fault("%zu bytes at %d lie outside its %d bytes of shared memory", bytes, int(offset),
          grid->shared_bytes);
  }
  return block.shared + offset;
}

// The shared address of `bytes` that must be aligned to `alignment`.
inline uint32_t checked_address(const void* pointer, size_t bytes, uint32_t alignment) {
  const uint32_t address = shared_address(pointer);
  shared_at(*self->block, address, bytes);
  if (address % alignment) {
    fault("shared memory at %u is not aligned to %u bytes", address - kFirstSharedAddress, alignment);
  }
  return address;
}

// TMA and wgmma both flip the bits that choose a 16-byte chunk by the bits from 128 up.
inline uint32_t swizzled(uint32_t address, uint32_t width) { return address ^ (address >> 3 & (width - 16)); }

}  // namespace emulator
