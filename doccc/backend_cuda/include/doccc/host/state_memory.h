// The memory of a state on a GPU. Calls on any context and stream may use it, and each follows the last.
#pragma once

#include "doccc/engine.h"
#include "doccc/host/gpu.h"

namespace doccc {

struct StateMemory {
  Gpu* gpu;
  char* start;
  CUstream stream;  // for the host's own copies
  CUevent last_call;
  bool has_run;
  unsigned long long last_stream;  // its id
};

inline int open(StateMemory& memory, size_t bytes) {
  ContextScope scope(memory.gpu->context);
  DOCCC_TRY(scope.status);
  RelaxedCapture relaxed;
  DOCCC_TRY(check(driver.create_stream(&memory.stream, CU_STREAM_NON_BLOCKING), "create a stream"));
  DOCCC_TRY(check(driver.create_event(&memory.last_call, CU_EVENT_DISABLE_TIMING), "create an event"));
  return allocate_on_device(memory.start, bytes + kSlackBytes, "a state");
}

inline int require_same_gpu(const StateMemory& memory, const Gpu* gpu) {
  return memory.gpu == gpu ? DOCCC_OK : fail(DOCCC_INVALID_ARGUMENT, "the state is on another GPU");
}

inline int follow_last_call(const StateMemory& memory, CUstream stream) {
  if (!memory.has_run) return DOCCC_OK;
  return check(driver.wait_for_event(stream, memory.last_call, 0), "wait for the state's last call");
}

inline int follow_last_call(const StateMemory& memory, CUstream stream, unsigned long long id) {
  return id == memory.last_stream ? DOCCC_OK : follow_last_call(memory, stream);
}

inline CUresult record_call(StateMemory& memory, CUstream stream, unsigned long long id) {
  memory.last_stream = id;
  memory.has_run = true;
  return driver.record_event(memory.last_call, stream);
}

// Does `copy(stream)` after the last calls on both states, and waits for it.
template <class Copy>
int copy_and_wait(StateMemory& memory, const StateMemory& other, Copy copy) {
  if (forked) return refuse_after_fork();
  DOCCC_TRY(require_same_gpu(other, memory.gpu));
  ContextScope scope(memory.gpu->context);
  DOCCC_TRY(scope.status);
  RelaxedCapture relaxed;
  DOCCC_TRY(follow_last_call(memory, memory.stream));
  DOCCC_TRY(follow_last_call(other, memory.stream));
  DOCCC_TRY(check(copy(memory.stream), "copy a state"));
  return check(driver.synchronize_stream(memory.stream), "copy a state");
}

void destroy_state_memory(StateMemory* memory) {
  if (!forked) {
    if (ContextScope scope(memory->gpu->context); scope.status == DOCCC_OK) {
      RelaxedCapture relaxed;
      if (memory->has_run) driver.synchronize_event(memory->last_call);
      free_on_device(memory->start);
      if (memory->last_call) driver.destroy_event(memory->last_call);
      if (memory->stream) driver.destroy_stream(memory->stream);
    }
    release_gpu(memory->gpu);
  }
  free(memory);
}

int write_state_memory(StateMemory* memory, size_t offset, const void* from, size_t bytes) {
  char* zeros = nullptr;
  if (!from) DOCCC_TRY(allocate_zeros(zeros, bytes));
  const int status = copy_and_wait(*memory, *memory, [&](CUstream stream) {
    return driver.upload(device_address(memory->start + offset), from ? from : zeros, bytes, stream);
  });
  free(zeros);
  return status;
}

int read_state_memory(StateMemory* memory, size_t offset, void* to, size_t bytes) {
  return copy_and_wait(*memory, *memory, [&](CUstream stream) {
    return driver.download(to, device_address(memory->start + offset), bytes, stream);
  });
}

// The whole block is in the GPU's memory anyway, so it goes in one copy, not in one for each run of each cache.
int copy_state_memory(StateMemory* to, StateMemory* from, const StateContents& contents) {
  const size_t bytes = contents.bytes;
  if (bytes == 0) return DOCCC_OK;
  return copy_and_wait(*to, *from, [&](CUstream stream) {
    return driver.copy(device_address(to->start), device_address(from->start), bytes, stream);
  });
}

}  // namespace doccc
