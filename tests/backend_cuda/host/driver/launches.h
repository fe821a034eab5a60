// What the stand-in checks and counts of a kernel's launch.
#pragma once

#include "api.h"

namespace emulator {

inline CUresult read_attributes(const CUlaunchConfig& config, int& cluster) {
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    const CUlaunchAttribute& attribute = config.attrs[i];
    REQUIRE(settings.capability >= 90);
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      REQUIRE(attribute.value.clusterDim.y == 1 && attribute.value.clusterDim.z == 1);
      cluster = attribute.value.clusterDim.x;
    } else if (attribute.id == CU_LAUNCH_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) {
      const unsigned carveout = attribute.value.sharedMemCarveout;
      REQUIRE(carveout <= CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
      const bool is_largest = carveout == CU_SHAREDMEM_CARVEOUT_MAX_SHARED;
      ++calls[is_largest ? "launches that leave room" : "launches that keep some L1"];
    } else {
      REQUIRE(attribute.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
      calls["early starts"] += attribute.value.programmaticStreamSerializationAllowed;
    }
  }
  return CUDA_SUCCESS;
}

template <class Config>
CUresult describe_grid(Grid& grid, CUfunction function, const Config& config, int cluster, void** arguments) {
  const Kernel& kernel = *function->kernel;
  REQUIRE(config.gridDimY == 1 && config.gridDimZ == 1 && config.blockDimY == 1 && config.blockDimZ == 1);
  const int blocks = config.gridDimX, threads = config.blockDimX, shared_bytes = config.sharedMemBytes;
  REQUIRE(blocks > 0 && threads > 0 && threads <= kernel.most_threads && threads <= kMostThreads);
  REQUIRE(shared_bytes <= function->most_shared_bytes);
  REQUIRE(cluster >= 1 && cluster <= kLargestCluster && blocks % cluster == 0);
  REQUIRE(kernel.argument_bytes <= 4096);
  calls["shared bytes"] += shared_bytes;
  const char* bytes = static_cast<const char*>(arguments[0]);
  grid = {&kernel,
          function->name,
          blocks,
          threads,
          shared_bytes,
          cluster,
          {bytes, bytes + kernel.argument_bytes}};
  return CUDA_SUCCESS;
}

}  // namespace emulator
