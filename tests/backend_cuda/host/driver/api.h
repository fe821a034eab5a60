// What the functions of the stand-in libcuda.so.1 share. It has one GPU, with one context.
#pragma once

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <map>
#include <mutex>
#include <string>

#include "machine.h"

// Starts each function: one thread at a time is inside the driver, and tests can count the calls.
#define ENTER()                                       \
  const std::lock_guard lock(emulator::driver_mutex); \
  ++emulator::calls[__func__]

#define ENTER_WITH_CONTEXT() \
  ENTER();                   \
  if (emulator::contexts.empty()) return CUDA_ERROR_INVALID_CONTEXT

#define REQUIRE(condition) \
  if (!(condition))        \
  return emulator::refuse(CUDA_ERROR_INVALID_VALUE, std::string(__func__) + " needs " #condition)

#define TRY(call) \
  if (const CUresult result_ = (call)) return result_

struct CUfunc_st {
  const emulator::Kernel* kernel;
  std::string name;
  int most_shared_bytes = 48 << 10;
};

namespace emulator {

// Tests write these. A capability of zero takes the GPU away.
struct Settings {
  int capability = 90;
  int multiprocessors = 132;
  size_t memory_bytes = size_t(16) << 30;
};

inline Settings settings;
inline std::mutex driver_mutex;
inline std::map<std::string, long> calls;
inline long live_objects;  // allocations, modules, streams, events, graphs, and holds on the context
inline thread_local std::vector<CUcontext> contexts;

// cuGetErrorString gives the cause of this thread's last error, where a real driver has only a fixed text.
inline thread_local std::pair<CUresult, std::string> last_error;

inline CUresult refuse(CUresult result, std::string cause) {
  last_error = {result, std::move(cause)};
  return result;
}

// Runs a kernel now, and returns what went wrong, if anything.
std::string execute(const Grid& grid);

// Whether these bytes lie within one allocation.
bool is_on_device(CUdeviceptr address, size_t bytes);
void mark_uploaded(CUdeviceptr address);

// Runs all that is waiting on any stream.
void finish_streams();

// Fails, and spoils the capture, if one forbids this thread to allocate or to wait.
CUresult check_no_capture(const char* function);

}  // namespace emulator
