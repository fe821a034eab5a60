// Launches a plan's steps on a stream. Graphs are captured from this same code.
#pragma once

#include "doccc/host/arguments.h"
#include "doccc/host/gpu.h"

namespace doccc {

// One run of the plan, with every address known.
struct Run {
  const Gpu& gpu;
  bool overlap;  // whether steps that may start early do
  Frame frame;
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

inline int launch_kernel(const Gpu& gpu, Launch& launch, bool early, CUstream stream) {
  const Kernel& kernel = gpu.plan->kernels[launch.kernel];
  CUlaunchAttribute attributes[2] = {};
  CUlaunchConfig config = {};
  config.gridDimX = unsigned(launch.blocks);
  config.blockDimX = kernel.threads;
  config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = kernel.shared_bytes;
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
  void* parameters[] = {launch.arguments};
  return check(driver.launch_kernel(&config, gpu.functions[launch.kernel], parameters, nullptr),
               "launch a kernel");
}

// Launches the first `count` steps, and calls `launched(step, launch)` after each that has any blocks.
template <class Observer>
int launch_steps(const Run& run, int count, CUstream stream, Observer launched) {
  Launch launch;
  bool follows_step = false;  // whatever comes before the first step is the caller's, and may be no kernel
  for (int step = 0; step < count; ++step) {
    DOCCC_TRY(describe(run, step, launch));
    if (launch.blocks <= 0) continue;
    const bool early = follows_step && run.overlap && run.gpu.plan->steps[step].starts_early;
    DOCCC_TRY(launch_kernel(run.gpu, launch, early, stream));
    DOCCC_TRY(launched(step, launch));
    follows_step = true;
  }
  return DOCCC_OK;
}

}  // namespace doccc
