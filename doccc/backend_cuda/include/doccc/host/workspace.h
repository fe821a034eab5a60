// The device memory that one call at a time may use: the arena, and copies of buffers that kernels cannot
// use where they lie.
#pragma once

#include "doccc/host/driver.h"
#include "doccc/host/plan.h"
#include "doccc/host/side_streams.h"

namespace doccc {

// The caller's buffers are numbered with the inputs first.
inline int buffer_count() { return kLibrary.input_count + kLibrary.output_count; }

struct Workspace {
  char* arena;
  char* faults;      // an int for each of the library's checks, which is zero between runs
  char** staging;    // for each buffer; allocated on first need, at its largest size
  char** addresses;  // where kernels find each buffer during this call
  SideStreams side;
};

inline int allocate_fault_words(Workspace& workspace) {
  const size_t bytes = kLibrary.check_count * sizeof(int);
  DOCCC_TRY(allocate_on_device(workspace.faults, bytes, "the workspace"));
  int* zeros;
  DOCCC_TRY(allocate_zeros(zeros, kLibrary.check_count));
  const int status = upload_and_wait(workspace.faults, zeros, bytes, "prepare the workspace");
  free(zeros);
  return status;
}

inline int open(Workspace& workspace, const Plan& plan) {
  DOCCC_TRY(allocate_zeros(workspace.staging, buffer_count()));
  DOCCC_TRY(allocate_zeros(workspace.addresses, buffer_count()));
  DOCCC_TRY(open(workspace.side, plan));
  if (plan.fault_kernel != kNoKernel) DOCCC_TRY(allocate_fault_words(workspace));
  return allocate_on_device(workspace.arena, plan.arena_bytes + kSlackBytes, "the workspace");
}

inline void close(Workspace& workspace) {
  for (int i = 0; workspace.staging && i < buffer_count(); ++i) free_on_device(workspace.staging[i]);
  free_on_device(workspace.arena);
  free_on_device(workspace.faults);
  close(workspace.side);
  free(workspace.staging);
  free(workspace.addresses);
}

inline bool needs_staging(const Call& call, const void* buffer, size_t bytes) {
  return bytes > 0 && (call.host_memory || device_address(buffer) % kBufferAlignment != 0);
}

inline int place(Workspace& workspace, const Call& call, int position, const void* buffer, size_t bytes) {
  char*& address = workspace.addresses[position];
  if (needs_staging(call, buffer, bytes)) {
    char*& staging = workspace.staging[position];
    if (!staging) DOCCC_TRY(allocate_on_device(staging, kLibrary.most_bytes[position], "an input or output"));
    address = staging;
  } else {
    // An empty buffer may have any address, but a frame's are all valid and aligned.
    address = bytes > 0 ? static_cast<char*>(const_cast<void*>(buffer)) : workspace.arena;
  }
  return DOCCC_OK;
}

inline int place_buffers(Workspace& workspace, const Call& call) {
  for (int i = 0; i < kLibrary.input_count; ++i) {
    DOCCC_TRY(place(workspace, call, i, call.inputs[i], call.input_bytes[i]));
  }
  for (int i = 0; i < kLibrary.output_count; ++i) {
    DOCCC_TRY(place(workspace, call, kLibrary.input_count + i, call.outputs[i], call.output_bytes[i]));
  }
  return DOCCC_OK;
}

inline CUstream stream_of(const Call& call) { return static_cast<CUstream>(call.stream); }

inline bool comes_in_parts(const Plan& plan, int input) {
  for (int i = 0; i < plan.part_count; ++i) {
    if (plan.parts[i].input == input) return true;
  }
  return false;
}

// Uploads what the current chunk of one stream loop reads.
inline int upload_parts(const Plan& plan, const Frame& frame, const Call& call, int counter,
                        CUstream stream) {
  for (const Part* part = plan.parts; part < plan.parts + plan.part_count; ++part) {
    if (part->counter != counter) continue;
    const size_t length = part->bytes(frame), start = frame.dims[counter] * length;
    const size_t left = call.input_bytes[part->input] - start, bytes = left < length ? left : length;
    if (bytes == 0) continue;
    const char* from = static_cast<const char*>(call.inputs[part->input]) + start;
    const CUdeviceptr to = device_address(frame.inputs[part->input] + start);
    DOCCC_TRY(check(driver.upload(to, from, bytes, stream), "copy an input"));
  }
  return DOCCC_OK;
}

// With `in_parts`, it leaves out the inputs that `upload_parts` will copy.
inline int stage_inputs(const Workspace& workspace, const Call& call, const Plan& plan, bool in_parts) {
  for (int i = 0; i < kLibrary.input_count; ++i) {
    const void* from = call.inputs[i];
    const size_t bytes = call.input_bytes[i];
    if (!needs_staging(call, from, bytes) || (in_parts && comes_in_parts(plan, i))) continue;
    const CUdeviceptr to = device_address(workspace.staging[i]);
    DOCCC_TRY(check(call.host_memory ? driver.upload(to, from, bytes, stream_of(call))
                                     : driver.copy(to, device_address(from), bytes, stream_of(call)),
                    "copy an input"));
  }
  return DOCCC_OK;
}

// A run that a fault has ended may not have found the outputs' sizes, so it delivers all their room.
inline int deliver_outputs(const Workspace& workspace, const Call& call, bool has_faulted) {
  for (int i = 0; i < kLibrary.output_count; ++i) {
    void* to = call.outputs[i];
    const size_t bytes = has_faulted ? call.output_bytes[i] : filled_bytes(call.dims, i);
    if (!needs_staging(call, to, bytes)) continue;
    const CUdeviceptr from = device_address(workspace.staging[kLibrary.input_count + i]);
    DOCCC_TRY(check(call.host_memory ? driver.download(to, from, bytes, stream_of(call))
                                     : driver.copy(device_address(to), from, bytes, stream_of(call)),
                    "copy an output"));
  }
  return DOCCC_OK;
}

}  // namespace doccc
