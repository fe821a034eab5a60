// The device memory that one call at a time may use: the arena, and copies of buffers that kernels cannot
// use where they lie.
#pragma once

#include <algorithm>

#include "doccc/host/driver.h"
#include "doccc/host/plan.h"
#include "doccc/host/side_streams.h"

namespace doccc {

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
  const Plan* plan;  // the one that it serves
  ArenaLayout layout;
  int64_t moves;  // how often the arena or its slots have moved
  Room arena;
  char* faults;      // an int for each of the library's checks, which is zero between runs
  Room* staging;     // for each buffer; allocated on first need
  char** addresses;  // where kernels find each buffer during this call
  char* lengths;     // the frame's
  int* known_lengths;  // what the last call left there, plus one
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

inline int grow_arena(Workspace& workspace) {
  if (workspace.arena.holds(workspace.layout.bytes)) return DOCCC_OK;
  ++workspace.moves;
  return workspace.arena.grow(workspace.layout.bytes, workspace.plan->arena.most_bytes, "the workspace");
}

inline int allocate_lengths(Workspace& workspace) {
  const Counts& counts = workspace.plan->counts;
  if (std::find(counts.is_length, counts.is_length + counts.dims, true) == counts.is_length + counts.dims) {
    return DOCCC_OK;
  }
  DOCCC_TRY(allocate_zeros(workspace.known_lengths, counts.dims));
  return allocate_on_device(workspace.lengths, counts.dims * sizeof(int), "the workspace");
}

inline int open(Workspace& workspace, const Plan& plan) {
  workspace.plan = &plan;
  DOCCC_TRY(allocate_zeros(workspace.staging, plan.counts.buffers()));
  DOCCC_TRY(allocate_zeros(workspace.addresses, plan.counts.buffers()));
  DOCCC_TRY(open(workspace.side, plan));
  DOCCC_TRY(allocate_lengths(workspace));
  if (plan.fault_kernel != kNoKernel) DOCCC_TRY(allocate_fault_words(workspace));
  if (!workspace.layout.open(plan.arena)) return fail(DOCCC_OUT_OF_MEMORY, "no memory is left for a context");
  return plan.arena.is_fixed ? grow_arena(workspace) : DOCCC_OK;
}

inline void close(Workspace& workspace) {
  for (int i = 0; workspace.staging && i < workspace.plan->counts.buffers(); ++i) {
    free_on_device(workspace.staging[i].start);
  }
  free_on_device(workspace.arena.start);
  workspace.layout.close();
  free_on_device(workspace.faults);
  free_on_device(workspace.lengths);
  free(workspace.known_lengths);
  close(workspace.side);
  free(workspace.staging);
  free(workspace.addresses);
}

// An input or an output, as the caller gave it.
struct CallerBuffer {
  char* start;
  size_t bytes;
  InputRole role;  // an output is `written`
  bool is_staged;  // kernels use a copy of it
};

inline CallerBuffer buffer_of(const Plan& plan, const Call& call, int position) {
  const int output = position - plan.counts.inputs;
  const void* start = output < 0 ? call.inputs[position] : call.outputs[output];
  const size_t bytes = output < 0 ? call.input_bytes[position] : call.output_bytes[output];
  const InputRole role = output < 0 ? role_of(call, position) : InputRole::written;
  const bool is_on_host = role == InputRole::seed || (call.host_memory && role != InputRole::state);
  const bool is_staged = bytes > 0 && (is_on_host || device_address(start) % kBufferAlignment != 0);
  return {static_cast<char*>(const_cast<void*>(start)), bytes, role, is_staged};
}

// Every kernel's arguments change when slots move. So they stay while they can, and where caches grow, a slot
// gets room for many calls at once.
inline void lay_out(Workspace& workspace, const Call& call) {
  constexpr size_t kLeastBytesAhead = 1 << 20;
  const auto ahead = [&](size_t needed) {
    return call.has_caches ? std::max(2 * needed, kLeastBytesAhead) : needed;
  };
  workspace.moves += workspace.layout.cover(workspace.plan->arena, call.dims, ahead);
}

// Lays the arena out for this call, and says whether that and the call's copies fit.
inline bool has_room(Workspace& workspace, const Call& call) {
  const Plan& plan = *workspace.plan;
  lay_out(workspace, call);
  for (int i = 0; i < plan.counts.buffers(); ++i) {
    const CallerBuffer buffer = buffer_of(plan, call, i);
    if (buffer.is_staged && !workspace.staging[i].holds(buffer.bytes)) return false;
  }
  return workspace.arena.holds(workspace.layout.bytes);
}

// It may move the workspace, so no work that uses it may be under way.
inline int make_room(Workspace& workspace, const Call& call) {
  const Plan& plan = *workspace.plan;
  lay_out(workspace, call);
  if (grow_arena(workspace) != DOCCC_OK) {  // then with no room for other calls than this one
    workspace.layout.follow(plan.arena, call.dims);
    DOCCC_TRY(grow_arena(workspace));
  }
  for (int i = 0; i < plan.counts.buffers(); ++i) {
    const CallerBuffer buffer = buffer_of(plan, call, i);
    if (!buffer.is_staged) continue;
    DOCCC_TRY(workspace.staging[i].grow(buffer.bytes, plan.counts.most_bytes[i], "an input or output"));
  }
  return DOCCC_OK;
}

inline void place_buffers(Workspace& workspace, const Call& call) {
  for (int i = 0; i < workspace.plan->counts.buffers(); ++i) {
    const CallerBuffer buffer = buffer_of(*workspace.plan, call, i);
    // An empty buffer may have any address, but a frame's are all valid and aligned.
    char* const unstaged = buffer.bytes > 0 ? buffer.start : workspace.arena.start;
    workspace.addresses[i] = buffer.is_staged ? workspace.staging[i].start : unstaged;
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

// Kernels read a cache's length from memory, so that their arguments stay the same as it grows.
inline int stage_lengths(const Workspace& workspace, const Call& call) {
  const Counts& counts = workspace.plan->counts;
  for (int i = 0; workspace.lengths && i < counts.dims; ++i) {
    if (!counts.is_length[i] || workspace.known_lengths[i] == call.dims[i] + 1) continue;
    const CUdeviceptr to = device_address(workspace.lengths + i * sizeof(int));
    DOCCC_TRY(check(driver.set_words(to, call.dims[i], 1, stream_of(call)), "set a cache's length"));
    workspace.known_lengths[i] = call.dims[i] + 1;
  }
  return DOCCC_OK;
}

inline int stage_input(CUdeviceptr to, const CallerBuffer& input, const Call& call) {
  const CUstream stream = stream_of(call);
  if (input.role == InputRole::seed) return stage_seed(to, *reinterpret_cast<uint64_t*>(input.start), stream);
  return check(call.host_memory ? driver.upload(to, input.start, input.bytes, stream)
                                : driver.copy(to, device_address(input.start), input.bytes, stream),
               "copy an input");
}

// With `in_parts`, it leaves out the inputs that `upload_parts` will copy.
inline int stage_inputs(const Workspace& workspace, const Call& call, bool in_parts) {
  const Plan& plan = *workspace.plan;
  for (int i = 0; i < plan.counts.inputs; ++i) {
    const CallerBuffer input = buffer_of(plan, call, i);
    if (!input.is_staged || (in_parts && comes_in_parts(plan, i))) continue;
    DOCCC_TRY(stage_input(device_address(workspace.staging[i].start), input, call));
  }
  return stage_lengths(workspace, call);
}

// Also the inputs that were written.
// A run that a fault has ended may not have found the outputs' sizes, so it delivers all their room.
inline int deliver_outputs(const Workspace& workspace, const Call& call, bool has_faulted) {
  const Plan& plan = *workspace.plan;
  for (int i = 0; i < plan.counts.buffers(); ++i) {
    const CallerBuffer buffer = buffer_of(plan, call, i);
    if (!buffer.is_staged || buffer.role != InputRole::written) continue;
    const int output = i - plan.counts.inputs;
    const size_t bytes = output < 0 || has_faulted ? buffer.bytes : filled_bytes(call, output);
    if (bytes == 0) continue;
    const CUdeviceptr from = device_address(workspace.staging[i].start);
    DOCCC_TRY(check(call.host_memory ? driver.download(buffer.start, from, bytes, stream_of(call))
                                     : driver.copy(device_address(buffer.start), from, bytes, stream_of(call)),
                    "copy an output"));
  }
  return DOCCC_OK;
}

}  // namespace doccc
