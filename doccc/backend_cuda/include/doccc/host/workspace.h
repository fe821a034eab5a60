// The device memory that one call at a time may use: the arena, and copies of buffers that kernels cannot
// use where they lie.
#pragma once

#include "doccc/host/driver.h"
#include "doccc/host/plan.h"
#include "doccc/host/side_streams.h"

namespace doccc {

// The caller's buffers are numbered with the inputs first.
inline int buffer_count() { return kLibrary.input_count + kLibrary.output_count; }

// Device memory that grows with the calls, and never shrinks.
struct Room {
  char* start;
  size_t bytes;

  bool holds(size_t needed) const { return start && needed <= bytes; }

  // No work that uses it may be under way.
  int grow(size_t needed, size_t most, const char* purpose) {
    if (holds(needed)) return DOCCC_OK;
    const size_t wanted = grown_bytes(bytes, needed, most);
    RelaxedCapture relaxed;
    free_on_device(start);
    *this = {};
    DOCCC_TRY(allocate_on_device(start, wanted + kSlackBytes, purpose));
    bytes = wanted;
    return DOCCC_OK;
  }
};

struct Workspace {
  ArenaLayout layout;
  Room arena;
  char* faults;      // an int for each of the library's checks, which is zero between runs
  Room* staging;     // for each buffer; allocated on first need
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

inline int grow_arena(Workspace& workspace, const Plan& plan) {
  return workspace.arena.grow(workspace.layout.bytes, plan.arena.most_bytes, "the workspace");
}

inline int open(Workspace& workspace, const Plan& plan) {
  DOCCC_TRY(allocate_zeros(workspace.staging, buffer_count()));
  DOCCC_TRY(allocate_zeros(workspace.addresses, buffer_count()));
  DOCCC_TRY(open(workspace.side, plan));
  if (plan.fault_kernel != kNoKernel) DOCCC_TRY(allocate_fault_words(workspace));
  if (!workspace.layout.open(plan.arena)) return fail(DOCCC_OUT_OF_MEMORY, "no memory is left for a context");
  return plan.arena.is_fixed ? grow_arena(workspace, plan) : DOCCC_OK;
}

inline void close(Workspace& workspace) {
  for (int i = 0; workspace.staging && i < buffer_count(); ++i) free_on_device(workspace.staging[i].start);
  free_on_device(workspace.arena.start);
  workspace.layout.close();
  free_on_device(workspace.faults);
  close(workspace.side);
  free(workspace.staging);
  free(workspace.addresses);
}

inline bool needs_staging(const Call& call, const void* buffer, size_t bytes) {
  return bytes > 0 && (call.host_memory || device_address(buffer) % kBufferAlignment != 0);
}

inline const void* buffer_of(const Call& call, int position) {
  return position < kLibrary.input_count ? call.inputs[position] : call.outputs[position - kLibrary.input_count];
}

inline size_t bytes_of(const Call& call, int position) {
  const int output = position - kLibrary.input_count;
  return output < 0 ? call.input_bytes[position] : call.output_bytes[output];
}

inline bool needs_staging(const Call& call, int position) {
  const InputRole role = position < kLibrary.input_count ? role_of(position) : InputRole::written;
  if (role == InputRole::state || role == InputRole::seed) return role == InputRole::seed;
  return needs_staging(call, buffer_of(call, position), bytes_of(call, position));
}

// Lays the arena out for this call, and says whether that and the call's copies fit.
inline bool has_room(Workspace& workspace, const Plan& plan, const Call& call) {
  workspace.layout.follow(plan.arena, call.dims);
  for (int i = 0; i < buffer_count(); ++i) {
    if (needs_staging(call, i) && !workspace.staging[i].holds(bytes_of(call, i))) return false;
  }
  return workspace.arena.holds(workspace.layout.bytes);
}

// It may move the workspace, so no work and no graph that uses it may be left.
inline int make_room(Workspace& workspace, const Plan& plan, const Call& call) {
  workspace.layout.follow(plan.arena, call.dims);
  for (int i = 0; i < buffer_count(); ++i) {
    if (!needs_staging(call, i)) continue;
    DOCCC_TRY(workspace.staging[i].grow(bytes_of(call, i), kLibrary.most_bytes[i], "an input or output"));
  }
  return grow_arena(workspace, plan);
}

inline void place_buffers(Workspace& workspace, const Call& call) {
  for (int i = 0; i < buffer_count(); ++i) {
    char* const own = static_cast<char*>(const_cast<void*>(buffer_of(call, i)));
    // An empty buffer may have any address, but a frame's are all valid and aligned.
    char* const unstaged = bytes_of(call, i) > 0 ? own : workspace.arena.start;
    workspace.addresses[i] = needs_staging(call, i) ? workspace.staging[i].start : unstaged;
  }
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

// The value travels with the command, so the host's copy may change at once, and a capture keeps it.
inline int stage_seed(CUdeviceptr to, uint64_t seed, CUstream stream) {
  DOCCC_TRY(check(driver.set_words(to, uint32_t(seed), 1, stream), "set the seed"));
  return check(driver.set_words(to + sizeof(uint32_t), uint32_t(seed >> 32), 1, stream), "set the seed");
}

// With `in_parts`, it leaves out the inputs that `upload_parts` will copy.
inline int stage_inputs(const Workspace& workspace, const Call& call, const Plan& plan, bool in_parts) {
  for (int i = 0; i < kLibrary.input_count; ++i) {
    const void* from = call.inputs[i];
    const size_t bytes = call.input_bytes[i];
    if (!needs_staging(call, i) || (in_parts && comes_in_parts(plan, i))) continue;
    const CUdeviceptr to = device_address(workspace.staging[i].start);
    if (role_of(i) == InputRole::seed) return stage_seed(to, *static_cast<const uint64_t*>(from), stream_of(call));
    DOCCC_TRY(check(call.host_memory ? driver.upload(to, from, bytes, stream_of(call))
                                     : driver.copy(to, device_address(from), bytes, stream_of(call)),
                    "copy an input"));
  }
  return DOCCC_OK;
}

// Also the inputs that were written.
// A run that a fault has ended may not have found the outputs' sizes, so it delivers all their room.
inline int deliver_outputs(const Workspace& workspace, const Call& call, bool has_faulted) {
  for (int i = 0; i < buffer_count(); ++i) {
    const int output = i - kLibrary.input_count;
    if (output < 0 && role_of(i) != InputRole::written) continue;
    void* to = const_cast<void*>(buffer_of(call, i));
    const size_t bytes = output < 0 || has_faulted ? bytes_of(call, i) : filled_bytes(call.dims, output);
    if (!needs_staging(call, to, bytes)) continue;
    const CUdeviceptr from = device_address(workspace.staging[i].start);
    DOCCC_TRY(check(call.host_memory ? driver.download(to, from, bytes, stream_of(call))
                                     : driver.copy(device_address(to), from, bytes, stream_of(call)),
                    "copy an output"));
  }
  return DOCCC_OK;
}

}  // namespace doccc
