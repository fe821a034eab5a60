// Launches a plan's steps on a stream. Graphs are captured from this same code.
#pragma once

#include "doccc/host/arguments.h"
#include "doccc/host/gpu.h"
#include "doccc/host/workspace.h"

namespace doccc {

// One run of the plan, with every address known.
struct Run {
  const Gpu& gpu;
  bool overlap;  // whether steps that may start early do
  Frame frame;
  int64_t* dims;  // the frame's, for a cursor to change
  int* fault;     // the frame's, as the host sees it
  const SideStreams& side;
  const Call* uploading;  // the call whose inputs are copied chunk by chunk, if there is one

  Cursor start() const { return Cursor::at_start(gpu.plan->flow, dims); }
};

inline int describe(const Run& run, int step, Launch& launch) {
  launch.size = 0;
  launch.status = CUDA_SUCCESS;
  run.gpu.plan->describe(step, run.frame, launch);
  if (launch.blocks <= 0) return DOCCC_OK;  // its tensors may be empty, which no map can describe
  if (launch.blocks > INT32_MAX) {
    return fail(DOCCC_INVALID_ARGUMENT,
                "region %d needs %lld blocks at these sizes, more than a GPU can launch",
                run.gpu.plan->steps[step].region, (long long)launch.blocks);
  }
  return check(CUresult(launch.status), "describe a kernel's arguments");
}

inline Placement placement_of(const Gpu& gpu, const Launch& launch) {
  const Kernel& kernel = gpu.plan->kernels[launch.kernel];
  if (!places_blocks(*gpu.plan, gpu.capability)) return {kernel.shared_bytes, false};
  return placement_of(kernel, launch.blocks, gpu.multiprocessors);
}

inline int launch_kernel(const Gpu& gpu, Launch& launch, bool early, CUstream stream) {
  const Kernel& kernel = gpu.plan->kernels[launch.kernel];
  const Placement placement = placement_of(gpu, launch);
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
  if (placement.leaves_room && driver.version >= 12050) {
    CUlaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
    attribute.value.sharedMemCarveout = CU_SHAREDMEM_CARVEOUT_MAX_SHARED;
  }
#endif
  void* parameters[] = {launch.arguments};
  return check(driver.launch_kernel(&config, gpu.functions[launch.kernel], parameters, nullptr),
               "launch a kernel");
}

template <class Observer>
int launch_along(Route& route, const Run& run, Cursor& cursor, int64_t count, Observer launched) {
  const Plan& plan = *run.gpu.plan;
  Launch launch;
  bool follows_step = false;  // whatever comes before a stream's first step may be no kernel
  for (; count > 0 && cursor.is_at_launch(); --count, cursor.advance()) {
    const Step& step = plan.steps[cursor.step];
    bool turns;
    DOCCC_TRY(route.follow(cursor, step.counter, turns));
    if (turns) follows_step = false;
    if (turns && run.uploading) {
      DOCCC_TRY(upload_parts(plan, run.frame, *run.uploading, step.counter, route.stream));
    }
    DOCCC_TRY(describe(run, cursor.step, launch));
    if (launch.blocks <= 0) continue;
    DOCCC_TRY(launch_kernel(run.gpu, launch, follows_step && run.overlap && step.starts_early, route.stream));
    DOCCC_TRY(launched(cursor.step, launch, route.stream));
    follows_step = true;
  }
  return DOCCC_OK;
}

// Takes up to `count` steps, as far as the end or the next scalar, and calls `launched(step, launch, on)`
// after each that has any blocks. Even if it fails, the rest of `stream` follows all that it launched.
template <class Observer>
int launch_steps(const Run& run, Cursor& cursor, int64_t count, CUstream stream, Observer launched) {
  Route route(run.side, stream);
  const int status = launch_along(route, run, cursor, count, launched);
  const int joined = route.join();
  return status ? status : joined;
}

inline int launch_steps(const Run& run, Cursor& cursor, int64_t count, CUstream stream) {
  return launch_steps(run, cursor, count, stream, [](int, const Launch&, CUstream) { return DOCCC_OK; });
}

inline int take_fault(int* fault) {
  if (__atomic_load_n(fault, __ATOMIC_ACQUIRE) == 0) return DOCCC_OK;
  return report_fault(__atomic_exchange_n(fault, 0, __ATOMIC_ACQ_REL));
}

// Waits for the scalar at the cursor, and goes on as it says. After a fault it would mean nothing.
inline int follow_scalar(const Run& run, Cursor& cursor, CUstream stream) {
  RelaxedCapture relaxed;
  int64_t scalar;
  const CUdeviceptr address = device_address(run.frame.arena + cursor.scalar_offset());
  DOCCC_TRY(check(driver.download(&scalar, address, sizeof scalar, stream), "read a condition or a size"));
  DOCCC_TRY(check(driver.synchronize_stream(stream), "run the model"));
  DOCCC_TRY(take_fault(run.fault));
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
