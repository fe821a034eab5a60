// What a launch asks of a multiprocessor's shared memory, so that blocks that start early are well placed.
// Such blocks go wherever there is room, and stay there once the kernel before has ended.
#pragma once

#include <algorithm>

#include "doccc/host/plan.h"

namespace doccc {

constexpr int kHopper = 90;
constexpr int kHopperSharedBytes = 228 << 10;
constexpr int kReservedSharedBytes = 1 << 10;  // for each block
constexpr int kBlocksOfAShortKernel = 4;       // for each multiprocessor

struct Placement {
  int shared_bytes;  // of each block
  bool leaves_room;  // whether it gives up as much of L1 as it can
};

// Code for an earlier chip never starts early, and no later chip has been measured.
inline bool places_blocks(const Plan& plan, int capability) {
  return plan.lowest_capability == kHopper && capability == kHopper;
}

inline int most_claimed_bytes(const Kernel& kernel) {
  return std::max(kernel.shared_bytes, kernel.has_matrix_tiles ? kHopperSharedBytes / 2 : 0);
}

// Enough that no multiprocessor takes more than `each` blocks, which would share its tensor cores.
// Small blocks do not claim a whole half, since the next kernel would then find no room beside them.
inline int spreading_bytes(const Kernel& kernel, int64_t each) {
  const bool is_large = kernel.shared_bytes + kReservedSharedBytes > kHopperSharedBytes / 3;
  const bool spreads = kernel.has_matrix_tiles && (each == 2 || (each == 1 && is_large));
  return spreads ? int(kHopperSharedBytes / (each + 1)) : 0;
}

// A multiprocessor divides its memory between L1 and shared memory anew only once it is idle. So a kernel
// with a large L1 keeps the next from starting early, and only a long one gains by it.
inline Placement placement_of(const Kernel& kernel, int64_t blocks, int multiprocessors) {
  const int64_t each = (blocks + multiprocessors - 1) / multiprocessors;
  return {std::max(kernel.shared_bytes, spreading_bytes(kernel, each)), each <= kBlocksOfAShortKernel};
}

}  // namespace doccc
