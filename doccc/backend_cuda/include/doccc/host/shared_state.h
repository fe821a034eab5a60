// The part of a context that the caller's graphs use too, and that lives on for as long as any of them does.
#pragma once

#include "doccc/host/gpu.h"

namespace doccc {

struct SharedState {
  Gpu* gpu;
  int* fault;  // host memory that a kernel can write, so that reading it needs no copy
  int* fault_on_device;
  int holders;
};

inline int open(SharedState& shared, int ordinal) {
  DOCCC_TRY(acquire_gpu(ordinal, shared.gpu));
  ContextScope scope(shared.gpu->context);
  DOCCC_TRY(scope.status);
  RelaxedCapture relaxed;
  void* fault;
  DOCCC_TRY(check(driver.allocate_host(&fault, sizeof(int), CU_MEMHOSTALLOC_DEVICEMAP), "pin host memory"));
  shared.fault = static_cast<int*>(fault);
  *shared.fault = 0;
  CUdeviceptr mapped;
  DOCCC_TRY(check(driver.map_host(&mapped, fault, 0), "map host memory"));
  shared.fault_on_device = reinterpret_cast<int*>(mapped);
  return DOCCC_OK;
}

inline void retain(SharedState* shared) { __atomic_add_fetch(&shared->holders, 1, __ATOMIC_RELAXED); }

// The last holder undoes as much as `open` did.
inline void release(SharedState* shared) {
  if (__atomic_sub_fetch(&shared->holders, 1, __ATOMIC_ACQ_REL) > 0) return;
  if (shared->fault) {
    ContextScope scope(shared->gpu->context);
    RelaxedCapture relaxed;
    driver.free_host(shared->fault);
  }
  if (shared->gpu) release_gpu(shared->gpu);
  free(shared);
}

// Reports the fault that the host has been told of, once. `when` starts the message.
inline int take_fault(const SharedState& shared, const char* when) {
  if (__atomic_load_n(shared.fault, __ATOMIC_ACQUIRE) == 0) return DOCCC_OK;
  return report_fault(__atomic_exchange_n(shared.fault, 0, __ATOMIC_ACQ_REL), when);
}

}  // namespace doccc
