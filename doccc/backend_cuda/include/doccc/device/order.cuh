// How a kernel overlaps with those around it, under programmatic dependent launch.
//
// Kernels come in phases whose members do not depend on each other. The first of a phase waits for the phase
// before. If it leads, it lets the next kernel start only after that, so those that follow it need not wait.
// They wait before they end instead, so that the end of a phase's last kernel is the end of them all.
#pragma once

#include "doccc/device/primitives.cuh"

namespace doccc {

struct Order {
  enum Role { kAlone, kLeads, kFollows };
  int role;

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
};

}  // namespace doccc
