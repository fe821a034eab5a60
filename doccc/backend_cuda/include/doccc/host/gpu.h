// The library's kernels and weights on one GPU, which all of its contexts there share.
#pragma once

#include <stdio.h>
#include <string.h>

#include "doccc/host/driver.h"
#include "doccc/host/placement.h"
#include "doccc/host/plan.h"

namespace doccc {

// One function's plan, with its kernels loaded.
struct Code {
  const Plan* plan;
  CUmodule* modules;
  CUfunction* kernels;
};

struct Gpu {
  CUdevice device;
  CUcontext context;  // the primary one, which the CUDA runtime and the frameworks use too
  int capability;
  int multiprocessors;
  int arch;    // its position among the library's
  Code* code;  // for each function
  char* weights;
  int users;
  Gpu* next;
};

static Gpu* gpus_in_use;
static pthread_mutex_t gpus_mutex = PTHREAD_MUTEX_INITIALIZER;

inline int find_device(int ordinal, CUdevice& device) {
  if (ordinal < 0 && driver.get_current_device(&device) == CUDA_SUCCESS) return DOCCC_OK;
  if (ordinal < 0) ordinal = 0;
  int count = 0;
  DOCCC_TRY(check(driver.count_devices(&count), "count the GPUs"));
  if (ordinal >= count) {
    return fail(DOCCC_UNSUPPORTED_DEVICE, "there is no GPU %d: this process sees %d", ordinal, count);
  }
  return check(driver.get_device(&device, ordinal), "find the GPU");
}

inline int refuse(const Gpu& gpu) {
  char name[128] = "the GPU", archs[256] = "";
  driver.get_device_name(name, sizeof name, gpu.device);
  for (int i = 0; i < kLibrary.arch_count; ++i) {
    const size_t used = strlen(archs);
    snprintf(archs + used, sizeof archs - used, "%s%s", i ? ", " : "", kLibrary.plans[i].arch);
  }
  return fail(DOCCC_UNSUPPORTED_DEVICE, "the library was built for %s, and cannot run on %s (sm_%d)", archs,
              name, gpu.capability);
}

inline int choose_arch(Gpu& gpu) {
  const auto read = [&](int& value, CUdevice_attribute attribute) {
    return check(driver.get_device_attribute(&value, attribute, gpu.device), "read the GPU's properties");
  };
  int major = 0, minor = 0;
  DOCCC_TRY(read(major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR));
  DOCCC_TRY(read(minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR));
  DOCCC_TRY(read(gpu.multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT));
  gpu.capability = major * 10 + minor;
  for (gpu.arch = 0; gpu.arch < kLibrary.arch_count; ++gpu.arch) {
    const Plan& plan = kLibrary.plans[gpu.arch];
    if (plan.lowest_capability <= gpu.capability && gpu.capability <= plan.highest_capability) return DOCCC_OK;
  }
  return refuse(gpu);
}

inline int load_kernel(const Gpu& gpu, const Code& code, const Kernel& kernel, CUfunction& function) {
  DOCCC_TRY(check(driver.get_function(&function, code.modules[kernel.module], kernel.name), "load a kernel"));
  const CUfunction_attribute most_shared = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  const bool is_placed = places_blocks(*code.plan, gpu.capability);
  const int bytes = is_placed ? most_claimed_bytes(kernel) : kernel.shared_bytes;
  return check(driver.set_function_attribute(function, most_shared, bytes),
               "give a kernel its shared memory");
}

inline int load_kernels(const Gpu& gpu, const Plan& plan, Code& code) {
  code.plan = &plan;
  DOCCC_TRY(allocate_zeros(code.modules, plan.module_count));
  DOCCC_TRY(allocate_zeros(code.kernels, plan.kernel_count));
  for (int i = 0; i < plan.module_count; ++i) {
    CUmodule module;
    DOCCC_TRY(check(driver.load_module(&module, plan.modules[i]), "load the kernels"));
    code.modules[i] = module;
  }
  for (int i = 0; i < plan.kernel_count; ++i) {
    DOCCC_TRY(load_kernel(gpu, code, plan.kernels[i], code.kernels[i]));
  }
  return DOCCC_OK;
}

inline int upload_weights(Gpu& gpu) {
  DOCCC_TRY(allocate_on_device(gpu.weights, kLibrary.weight_bytes + kSlackBytes, "the weights"));
  if (kLibrary.weight_bytes == 0) return DOCCC_OK;
  return upload_and_wait(gpu.weights, kLibrary.weights, kLibrary.weight_bytes, "copy the weights to the GPU");
}

inline int load(Gpu& gpu) {
  DOCCC_TRY(choose_arch(gpu));
  CUcontext context;
  DOCCC_TRY(check(driver.retain_context(&context, gpu.device), "open the GPU"));
  gpu.context = context;
  ContextScope scope(context);
  DOCCC_TRY(scope.status);
  RelaxedCapture relaxed;
  DOCCC_TRY(allocate_zeros(gpu.code, kLibrary.function_count));
  for (int i = 0; i < kLibrary.function_count; ++i) {
    DOCCC_TRY(load_kernels(gpu, kLibrary.plans[i * kLibrary.arch_count + gpu.arch], gpu.code[i]));
  }
  return upload_weights(gpu);
}

inline void unload_modules(const Code& code) {
  for (int i = 0; code.modules && i < code.plan->module_count; ++i) {
    if (code.modules[i]) driver.unload_module(code.modules[i]);
  }
}

// Undoes as much as `load` did.
inline void unload(Gpu* gpu) {
  if (gpu->context) {
    if (ContextScope scope(gpu->context); scope.status == DOCCC_OK) {
      RelaxedCapture relaxed;
      free_on_device(gpu->weights);
      for (int i = 0; gpu->code && i < kLibrary.function_count; ++i) unload_modules(gpu->code[i]);
    }
    driver.release_context(gpu->device);
  }
  for (int i = 0; gpu->code && i < kLibrary.function_count; ++i) {
    free(gpu->code[i].modules);
    free(gpu->code[i].kernels);
  }
  free(gpu->code);
  free(gpu);
}

// An ordinal of -1 means this thread's current GPU, or else the first.
inline int acquire_gpu(int ordinal, Gpu*& result) {
  Lock lock(gpus_mutex);
  DOCCC_TRY(open_driver());
  CUdevice device;
  DOCCC_TRY(find_device(ordinal, device));
  Gpu* gpu = gpus_in_use;
  while (gpu && gpu->device != device) gpu = gpu->next;
  if (!gpu) {
    DOCCC_TRY(allocate_zeros(gpu));
    gpu->device = device;
    if (const int status = load(*gpu)) {
      unload(gpu);
      return status;
    }
    gpu->next = gpus_in_use;
    gpus_in_use = gpu;
  }
  ++gpu->users;
  result = gpu;
  return DOCCC_OK;
}

inline Gpu* retain_gpu(Gpu* gpu) {
  Lock lock(gpus_mutex);
  ++gpu->users;
  return gpu;
}

inline void release_gpu(Gpu* gpu) {
  Lock lock(gpus_mutex);
  if (--gpu->users > 0) return;
  Gpu** link = &gpus_in_use;
  while (*link != gpu) link = &(*link)->next;
  *link = gpu->next;
  unload(gpu);
}

}  // namespace doccc
