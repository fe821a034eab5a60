// What a launch asks of a multiprocessor's shared memory, so that blocks that start early are well placed.
// Such blocks go wherever there is room, and stay there once the kernel before has ended.
#pragma once

#include <algorithm>

#include "doccc/constants.h"
#include "doccc/host/plan.h"

namespace doccc {

constexpr int kBlocksOfAShortKernel = 4;  // for each multiprocessor
constexpr int kBlocksOfALongGemv = 32;    // the same
constexpr int kMostResidentBlocks = 8;    // of a GEMV, whose registers limit them

// Carve-outs: the percentage of a multiprocessor's memory that a launch wants as shared memory, and not as L1.
constexpr int kDriversCarveout = -1;
constexpr int kLargestCarveout = 100;
constexpr int kStreamingCarveout = 57;

struct Placement {
  int shared_bytes;  // of each block
  int carveout;
};

// Code for an earlier chip never starts early, and no later chip has been measured.
inline bool places_blocks(const Plan& plan, int capability) {
  return plan.lowest_capability == kHopper && capability == kHopper;
}

inline int most_claimed_bytes(const Kernel& kernel) {
  return std::max(kernel.shared_bytes, kernel.has_matrix_tiles ? kHopperSharedBytes / 2 : 0);
}

// Blocks that start early could pile up on a few multiprocessors and share their tensor cores. So a block
// claims enough shared memory that no multiprocessor can take more than its fair share, `each`. A small block
// that is alone does not claim the half that this would take, since the next kernel would then find no room.
inline int spreading_bytes(const Kernel& kernel, int64_t each) {
  const bool is_large = kernel.shared_bytes + kReservedSharedBytes > kHopperSharedBytes / 3;
  const bool spreads = kernel.has_matrix_tiles && (each == 2 || (each == 1 && is_large));
  return spreads ? int(kHopperSharedBytes / (each + 1)) : 0;
}

// A multiprocessor can divide its memory anew between L1 and shared memory only while it is idle, so a kernel
// that keeps a large L1 stops the next one from starting early. Short kernels therefore give up their L1.
// In a call that `streams_weights`, a GEMV's loads in flight need L1. So every kernel that fits takes one
// carve-out in between, which has room for attention. A long GEMV gains more from all of L1 than it loses by
// the change.
inline Placement placement_of(const Kernel& kernel, int64_t blocks, int multiprocessors,
                              bool streams_weights) {
  const int64_t each = (blocks + multiprocessors - 1) / multiprocessors;
  const int64_t resident = std::min<int64_t>(each, kMostResidentBlocks);
  const int64_t needed = resident * (kernel.shared_bytes + kReservedSharedBytes);
  if (streams_weights && each <= kBlocksOfALongGemv &&
      needed <= kHopperSharedBytes * kStreamingCarveout / 100) {
    return {kernel.shared_bytes, kStreamingCarveout};
  }
  const bool leaves_room = each <= kBlocksOfAShortKernel && !streams_weights;
  const int claimed = std::max(kernel.shared_bytes, spreading_bytes(kernel, each));
  return {claimed, leaves_room ? kLargestCarveout : kDriversCarveout};
}

}  // namespace doccc
