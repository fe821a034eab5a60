// How a kernel overlaps with those around it, under programmatic dependent launch.
//
// Kernels come in groups whose members do not depend on each other. Only the first of a group waits for the
// group before. If that kernel leads, it lets the next one start only after its own wait, so its followers
// need not wait for their inputs. They wait before they end instead, so that when a group's last kernel has
// ended, all of them have.
#pragma once

#include "doccc/constants.h"
#include "doccc/device/primitives.cuh"

namespace doccc {

struct DependentLaunch {
  int role;  // kAlone, kLeads or kFollows

  DOCCC_INLINE void start() const {
    if (role != kLeads) launch_next_kernel();
  }

  // Comes before the first access to anything but constants.
  DOCCC_INLINE void wait_for_inputs() const {
    if (role != kFollows) wait_for_previous_kernel();
    if (role == kLeads) launch_next_kernel();
  }

  DOCCC_INLINE void finish() const {
    if (role == kFollows) wait_for_previous_kernel();
  }

  // One block is enough to keep a kernel from ending. The others make room for those that have yet to start.
  DOCCC_INLINE void finish_in_last_block() const {
    if (block_index() == block_count() - 1) finish();
  }
};

}  // namespace doccc
