// Launches a plan's steps on a stream. Graphs are captured from this same code.
#pragma once

#include "doccc/fault_kernel.h"
#include "doccc/host/arguments.h"
#include "doccc/host/shared_state.h"
#include "doccc/host/workspace.h"

namespace doccc {

// One run of the plan, with every address known.
struct Run {
  const Gpu& gpu;
  const Plan& plan;
  const CUfunction* kernels;  // the plan's
  bool overlap;  // whether steps that may start early do
  Frame frame;
  int64_t* dims;  // the frame's, for a cursor to change
  const SharedState& shared;
  const SideStreams& side;
  const Call& call;
  bool in_parts;  // whether the inputs of stream loops are copied chunk by chunk

  Cursor start() const { return Cursor::at_start(plan.flow, dims); }
};

// The launches of the fault kernel are numbered as steps after the plan's own.
inline int fault_step_count(const Plan& plan) {
  if (plan.fault_kernel == kNoKernel) return 0;
  return plan.counts.outputs == 0 ? 1 : 1 + (plan.counts.outputs - 1) / FaultArguments::kMostOutputs;
}

inline bool is_fault_step(const Plan& plan, int step) { return step >= plan.step_count; }

inline void describe_fault_step(const Run& run, int step, Launch& launch) {
  const Plan& plan = run.plan;
  const int first = (step - plan.step_count) * FaultArguments::kMostOutputs;
  const int end = std::min(first + FaultArguments::kMostOutputs, plan.counts.outputs);
  FaultArguments arguments = {};
  arguments.words = run.frame.fault;
  arguments.word_count = kLibrary.check_count;
  if (end == plan.counts.outputs) arguments.report = run.shared.fault_on_device;
  for (int output = first; output < end; ++output) {
    if (!holds_floats(run.call, output)) continue;
    arguments.outputs[arguments.output_count++] = {run.frame.outputs[output], run.call.output_bytes[output]};
  }
  launch.kernel = plan.fault_kernel;
  launch.blocks = 1;
  launch.size = sizeof arguments;
  memcpy(launch.arguments, &arguments, sizeof arguments);
}

inline int describe(const Run& run, int step, Launch& launch) {
  if (is_fault_step(run.plan, step)) {
    describe_fault_step(run, step, launch);
    return DOCCC_OK;
  }
  Frame frame = run.frame;
  if (frame.fault) frame.fault += run.plan.steps[step].first_check;
  launch.size = 0;
  launch.status = CUDA_SUCCESS;
  run.plan.describe(step, frame, launch);
  if (launch.blocks <= 0) return DOCCC_OK;  // its tensors may be empty, which no map can describe
  if (launch.blocks > INT32_MAX) {
    return fail(DOCCC_INVALID_ARGUMENT,
                "region %d needs %lld blocks at these sizes, more than a GPU can launch",
                run.plan.steps[step].region, (long long)launch.blocks);
  }
  return check(CUresult(launch.status), "describe a kernel's arguments");
}

inline Placement placement_of(const Run& run, const Launch& launch) {
  const Kernel& kernel = run.plan.kernels[launch.kernel];
  if (!places_blocks(run.plan, run.gpu.capability)) return {kernel.shared_bytes, kDriversCarveout};
  return placement_of(kernel, launch.blocks, run.gpu.multiprocessors, run.plan.streams_weights(run.frame));
}

inline int launch_kernel(const Run& run, Launch& launch, bool early, CUstream stream) {
  const Kernel& kernel = run.plan.kernels[launch.kernel];
  const Placement placement = placement_of(run, launch);
  CUlaunchAttribute attributes[3] = {};
  CUlaunchConfig config = {};
  config.gridDimX = unsigned(launch.blocks);
  config.blockDimX = kernel.threads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = placement.shared_bytes;
  config.hStream = stream;
  config.attrs = attributes;
  if (kernel.cluster > 1) {
    CUlaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attribute.value.clusterDim = {unsigned(kernel.cluster), 1, 1};
  }
  if (early) {
    CUlaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attribute.value.programmaticStreamSerializationAllowed = 1;
  }
#if CUDA_VERSION >= 12050
  if (placement.carveout != kDriversCarveout && driver.version >= 12050) {
    CUlaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
    attribute.value.sharedMemCarveout = placement.carveout;
  }
#endif
  void* parameters[] = {launch.arguments};
  return check(driver.launch_kernel(&config, run.kernels[launch.kernel], parameters, nullptr),
               "launch a kernel");
}

inline int ignore_launch(int, const Launch&, CUstream) { return DOCCC_OK; }

// `follows_step` tells whether the last work on `stream` is a kernel of this run.
template <class Observer>
int launch_fault_steps(const Run& run, CUstream stream, bool follows_step, Observer launched) {
  const Plan& plan = run.plan;
  Launch launch;
  for (int step = plan.step_count; step < plan.step_count + fault_step_count(plan); ++step) {
    describe_fault_step(run, step, launch);
    const bool early = follows_step && run.overlap && plan.steps[0].starts_early;
    DOCCC_TRY(launch_kernel(run, launch, early, stream));
    DOCCC_TRY(launched(step, launch, stream));
  }
  return DOCCC_OK;
}

template <class Observer>
int launch_along(Route& route, const Run& run, Cursor& cursor, int64_t count, Observer launched) {
  const Plan& plan = run.plan;
  Launch launch;
  bool follows_step = false;  // whatever comes before a stream's first step may be no kernel
  for (; count > 0 && cursor.is_at_launch(); --count, cursor.advance()) {
    if (!plan.flow.is_straight && run.call.interruption->is_requested()) return report_cancelled();
    const Step& step = plan.steps[cursor.step];
    bool turns;
    DOCCC_TRY(route.follow(cursor, step.counter, turns));
    if (turns) follows_step = false;
    if (turns && run.in_parts) {
      DOCCC_TRY(upload_parts(plan, run.frame, run.call, step.counter, route.stream));
    }
    DOCCC_TRY(describe(run, cursor.step, launch));
    if (launch.blocks > 0) {
      DOCCC_TRY(launch_kernel(run, launch, follows_step && run.overlap && step.starts_early, route.stream));
      follows_step = true;
    }
    DOCCC_TRY(launched(cursor.step, launch, route.stream));
  }
  if (cursor.is_at_launch()) return DOCCC_OK;
  if (route.has_forked()) follows_step = false;
  DOCCC_TRY(route.join());
  return launch_fault_steps(run, route.stream, follows_step, launched);
}

// Takes up to `count` steps, and the fault steps too if it comes to the end or to a scalar. It calls
// `launched(step, launch, on)` after each, even one with no blocks. Even if it fails, the rest of `stream`
// follows all that it launched.
template <class Observer>
int launch_steps(const Run& run, Cursor& cursor, int64_t count, CUstream stream, Observer launched) {
  Route route(run.side, stream);
  const int status = launch_along(route, run, cursor, count, launched);
  const int joined = route.join();
  return status ? status : joined;
}

inline int launch_steps(const Run& run, Cursor& cursor, int64_t count, CUstream stream) {
  return launch_steps(run, cursor, count, stream, ignore_launch);
}

// Waits for the scalar at the cursor, and goes on as it says. After a fault it would mean nothing.
inline int follow_scalar(const Run& run, Cursor& cursor, CUstream stream) {
  if (run.call.interruption->is_requested()) return report_cancelled();
  RelaxedCapture relaxed;
  int64_t scalar;
  const CUdeviceptr address = device_address(run.frame.arena + run.frame.slot_starts[cursor.scalar_slot()]);
  DOCCC_TRY(check(driver.download(&scalar, address, sizeof scalar, stream), "read a condition or a size"));
  DOCCC_TRY(check(driver.synchronize_stream(stream), "run the model"));
  DOCCC_TRY(take_fault(run.shared, ""));
  cursor.advance(scalar);
  return DOCCC_OK;
}

inline int launch_rest(const Run& run, Cursor cursor, CUstream stream) {
  while (!cursor.has_ended()) {
    DOCCC_TRY(cursor.is_at_scalar() ? follow_scalar(run, cursor, stream)
                                    : launch_steps(run, cursor, INT64_MAX, stream));
  }
  return DOCCC_OK;
}

}  // namespace doccc
