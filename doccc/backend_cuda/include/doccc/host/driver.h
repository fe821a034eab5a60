// NVIDIA's driver, found at run time so that a library loads, and can explain itself, where there is none.
#pragma once

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdlib.h>

#include "doccc/engine.h"

// Each symbol is one version of its function that every driver since 12.4 has, whatever cuda.h prefers.
#define DOCCC_DRIVER_FUNCTIONS(X)                             \
  X(initialize, cuInit)                                       \
  X(get_version, cuDriverGetVersion)                          \
  X(get_error_text, cuGetErrorString)                         \
  X(count_devices, cuDeviceGetCount)                          \
  X(get_device, cuDeviceGet)                                  \
  X(get_device_name, cuDeviceGetName)                         \
  X(get_device_attribute, cuDeviceGetAttribute)               \
  X(retain_context, cuDevicePrimaryCtxRetain)                 \
  X(release_context, cuDevicePrimaryCtxRelease_v2)            \
  X(get_current_context, cuCtxGetCurrent)                     \
  X(get_current_device, cuCtxGetDevice)                       \
  X(push_context, cuCtxPushCurrent_v2)                        \
  X(pop_context, cuCtxPopCurrent_v2)                          \
  X(load_module, cuModuleLoadData)                            \
  X(unload_module, cuModuleUnload)                            \
  X(get_function, cuModuleGetFunction)                        \
  X(set_function_attribute, cuFuncSetAttribute)               \
  X(allocate, cuMemAlloc_v2)                                  \
  X(free, cuMemFree_v2)                                       \
  X(allocate_host, cuMemHostAlloc)                            \
  X(free_host, cuMemFreeHost)                                 \
  X(map_host, cuMemHostGetDevicePointer_v2)                   \
  X(upload, cuMemcpyHtoDAsync_v2)                             \
  X(download, cuMemcpyDtoHAsync_v2)                           \
  X(copy, cuMemcpyDtoDAsync_v2)                               \
  X(set_words, cuMemsetD32Async)                              \
  X(create_stream, cuStreamCreate)                            \
  X(destroy_stream, cuStreamDestroy_v2)                       \
  X(get_stream_id, cuStreamGetId)                             \
  X(synchronize_stream, cuStreamSynchronize)                  \
  X(wait_for_event, cuStreamWaitEvent)                        \
  X(create_event, cuEventCreate)                              \
  X(destroy_event, cuEventDestroy_v2)                         \
  X(record_event, cuEventRecord)                              \
  X(synchronize_event, cuEventSynchronize)                    \
  X(get_elapsed_time, cuEventElapsedTime)                     \
  X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode) \
  X(begin_capture, cuStreamBeginCapture_v2)                   \
  X(end_capture, cuStreamEndCapture)                          \
  X(get_capture, cuStreamGetCaptureInfo_v3)                   \
  X(instantiate_graph, cuGraphInstantiateWithFlags)           \
  X(destroy_graph, cuGraphDestroy)                            \
  X(destroy_instance, cuGraphExecDestroy)                     \
  X(patch_node, cuGraphExecKernelNodeSetParams_v2)            \
  X(launch_graph, cuGraphLaunch)                              \
  X(create_user_object, cuUserObjectCreate)                   \
  X(release_user_object, cuUserObjectRelease)                 \
  X(retain_user_object, cuGraphRetainUserObject)              \
  X(launch_kernel, cuLaunchKernelEx)                          \
  X(encode_boxes, cuTensorMapEncodeTiled)                     \
  X(encode_windows, cuTensorMapEncodeIm2col)

// Leaves the enclosing function unless `call` gives DOCCC_OK.
#define DOCCC_TRY(call)                             \
  do {                                              \
    if (const int status_ = (call)) return status_; \
  } while (false)

namespace doccc {

struct Driver {
#define DOCCC_DECLARE(name, symbol) decltype(&::symbol) name;
  DOCCC_DRIVER_FUNCTIONS(DOCCC_DECLARE)
#undef DOCCC_DECLARE
  int version;  // 1000 * major + 10 * minor; zero until the driver is ready
};

static Driver driver;

// The driver's threads and its hold on the GPU stay with the parent, so a child must never call it.
static bool forked;

inline int refuse_after_fork() {
  return fail(DOCCC_DEVICE_ERROR,
              "CUDA cannot be used after a fork from a process that had used it: start workers with 'spawn'");
}

// Turns the driver's result into a status and a message. `action` completes "cannot ...".
inline int check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return DOCCC_OK;
  const char* text = nullptr;
  driver.get_error_text(result, &text);
  int status = DOCCC_DEVICE_ERROR;
  if (result == CUDA_ERROR_OUT_OF_MEMORY) status = DOCCC_OUT_OF_MEMORY;
  if (result == CUDA_ERROR_NO_BINARY_FOR_GPU) status = DOCCC_UNSUPPORTED_DEVICE;
  if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION) {
    return fail(DOCCC_UNSUPPORTED_DEVICE,
                "cannot %s: this GPU runs the library's PTX, which needs an NVIDIA driver for CUDA %d.%d or "
                "newer. Install one, or build with this GPU's --arch",
                action, CUDA_VERSION / 1000, CUDA_VERSION % 1000 / 10);
  }
  return fail(status, "cannot %s: %s (CUDA error %d)", action, text ? text : "unknown error", int(result));
}

inline int find_driver_functions() {
  // Never closed: the driver has threads of its own, and other libraries may share it.
  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return fail(DOCCC_UNSUPPORTED_DEVICE, "there is no NVIDIA driver: %s", dlerror());
  const char* absent = nullptr;
#define DOCCC_FIND(name, symbol)                                                  \
  driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, #symbol)); \
  if (!driver.name) absent = #symbol;
  DOCCC_DRIVER_FUNCTIONS(DOCCC_FIND)
#undef DOCCC_FIND
  if (!absent) return DOCCC_OK;
  return fail(DOCCC_UNSUPPORTED_DEVICE, "the NVIDIA driver lacks %s: install one for CUDA 12.4 or newer",
              absent);
}

// One thread at a time may call this.
inline int open_driver() {
  if (driver.version) return DOCCC_OK;
  DOCCC_TRY(find_driver_functions());
  const CUresult result = driver.initialize(0);
  if (result == CUDA_ERROR_NOT_INITIALIZED) return refuse_after_fork();  // the parent used it, by other code
  if (result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_STUB_LIBRARY) {
    return fail(DOCCC_UNSUPPORTED_DEVICE, "there is no NVIDIA GPU that this process may use");
  }
  DOCCC_TRY(check(result, "start the NVIDIA driver"));
  if (pthread_atfork(nullptr, nullptr, [] { forked = true; })) {
    return fail(DOCCC_OUT_OF_MEMORY, "there is no memory left to watch for forks");
  }
  return check(driver.get_version(&driver.version), "read the driver's version");
}

class Lock {
 public:
  explicit Lock(pthread_mutex_t& mutex) : mutex_(mutex) { pthread_mutex_lock(&mutex_); }
  Lock(const Lock&) = delete;
  ~Lock() { pthread_mutex_unlock(&mutex_); }

 private:
  pthread_mutex_t& mutex_;
};

// Makes a context current for a while, and then leaves the thread as it was.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context) {
    CUcontext current = nullptr;
    if (driver.get_current_context(&current) == CUDA_SUCCESS && current == context) return;
    status = check(driver.push_context(context), "select the GPU");
    pushed_ = status == DOCCC_OK;
  }
  ContextScope(const ContextScope&) = delete;
  ~ContextScope() {
    CUcontext popped;
    if (pushed_) driver.pop_context(&popped);
  }

  int status = DOCCC_OK;

 private:
  bool pushed_ = false;
};

// Outside this scope, allocating or waiting would spoil a graph that any thread is capturing.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver.exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver.exchange_capture_mode(&mode_); }

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// What a stream is capturing, if anything.
struct Capture {
  CUstreamCaptureStatus status;
  cuuint64_t id;
  CUgraph graph;
  const CUgraphNode* last_nodes;
  size_t last_node_count;
};

inline int inspect(CUstream stream, Capture& capture) {
  const CUgraphEdgeData* edges;  // the driver refuses to name the nodes without these
  return check(driver.get_capture(stream, &capture.status, &capture.id, &capture.graph, &capture.last_nodes,
                                  &edges, &capture.last_node_count),
               "use the stream");
}

// Zeroed host memory, for `free`.
template <class T>
int allocate_zeros(T*& array, size_t count = 1) {
  array = static_cast<T*>(calloc(count ? count : 1, sizeof(T)));
  return array ? DOCCC_OK : fail(DOCCC_OUT_OF_MEMORY, "there is no host memory left");
}

// A kernel's last vector may reach past the end of a constant or a temporary, by less than this.
constexpr size_t kSlackBytes = 256;

inline CUdeviceptr device_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

inline int allocate_on_device(char*& memory, size_t bytes, const char* purpose) {
  RelaxedCapture relaxed;
  CUdeviceptr address = 0;
  const CUresult result = driver.allocate(&address, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) {
    return fail(DOCCC_OUT_OF_MEMORY, "the GPU has no memory left for %s (%zu bytes)", purpose, bytes);
  }
  DOCCC_TRY(check(result, "allocate GPU memory"));
  memory = reinterpret_cast<char*>(address);
  return DOCCC_OK;
}

// On a stream of its own: the default one would wait for the caller's work, and spoil a capture.
inline int upload_and_wait(char* to, const void* from, size_t bytes, const char* action) {
  RelaxedCapture relaxed;
  CUstream stream;
  DOCCC_TRY(check(driver.create_stream(&stream, CU_STREAM_NON_BLOCKING), "create a stream"));
  CUresult result = driver.upload(device_address(to), from, bytes, stream);
  if (result == CUDA_SUCCESS) result = driver.synchronize_stream(stream);
  driver.destroy_stream(stream);
  return check(result, action);
}

inline void free_on_device(char* memory) {
  if (memory) driver.free(device_address(memory));
}

}  // namespace doccc
