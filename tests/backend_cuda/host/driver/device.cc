// The stand-in's GPU, its context, its memory and its modules.
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

#include "api.h"

struct CUctx_st {};

struct CUmod_st {
  void* library;
  std::deque<CUfunc_st> functions;
};

namespace emulator {

namespace {

// Far more than a page, to catch an access that is many rows out.
constexpr size_t kGuardBytes = 16 << 20;

// It ends at a guard, but for what aligning it to 16 bytes leaves.
struct Allocation {
  Span pages;
  size_t bytes;
  bool uploaded;  // from the host, and so no kernel's result
};

CUctx_st primary_context;
std::map<CUdeviceptr, Allocation> allocations;
size_t allocated_bytes;

auto find_allocation(CUdeviceptr address) {
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin()) return allocations.end();
  --found;
  return address - found->first < found->second.bytes ? found : allocations.end();
}

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

int most_shared_bytes() {
  const int capability = settings.capability;
  return (capability == 80 ? 163 : capability == 90 || capability == 100 ? 227 : 99) << 10;
}

}  // namespace

bool is_on_device(CUdeviceptr address, size_t bytes) {
  const auto found = find_allocation(address);
  return found != allocations.end() && address + bytes <= found->first + found->second.bytes;
}

void mark_uploaded(CUdeviceptr address) { find_allocation(address)->second.uploaded = true; }

std::string execute(const Grid& grid) {
  std::map<CUdeviceptr, Allocation> named;
  for (size_t at = 0; at + sizeof(CUdeviceptr) <= grid.arguments.size(); at += sizeof(CUdeviceptr)) {
    CUdeviceptr word;
    memcpy(&word, &grid.arguments[at], sizeof word);
    if (const auto found = find_allocation(word); found != allocations.end()) named.insert(*found);
  }
  std::vector<Span> unready;
  for (const auto& [address, allocation] : named) {
    if (!allocation.uploaded) unready.push_back(allocation.pages);
  }
  std::string error = run(grid, unready);
  for (const auto& [address, allocation] : named) {
    char* const end = reinterpret_cast<char*>(address) + allocation.bytes;
    char* const guard = allocation.pages.start + allocation.pages.bytes;
    if (error.empty() && std::count(end, guard, char(kPoison)) != guard - end) {
      error = grid.name + ": wrote past the end of an allocation";
    }
    std::fill(end, guard, char(kPoison));
  }
  return error;
}

}  // namespace emulator

using namespace emulator;

#pragma GCC visibility push(default)
extern "C" {

// For the tests alone.

void emulator_configure(int capability, int multiprocessors, size_t memory_bytes, uint64_t seed) {
  const std::lock_guard lock(driver_mutex);
  settings = {capability, multiprocessors, memory_bytes};
  random_state = seed;
}

// The calls so far of the functions whose names start with `prefix`.
long emulator_count_calls(const char* prefix) {
  const std::lock_guard lock(driver_mutex);
  long total = 0;
  for (const auto& [name, count] : calls) total += name.rfind(prefix, 0) == 0 ? count : 0;
  return total;
}

long emulator_count_live_objects() { return live_objects; }
}
#pragma GCC visibility pop

CUresult cuInit(unsigned) { return settings.capability ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }

CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult result, const char** text) {
  *text = result == last_error.first ? last_error.second.c_str() : "the stand-in driver refused";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = settings.capability ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetName(char* name, int room, CUdevice) {
  snprintf(name, room, "Emulated GPU");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  const std::map<CUdevice_attribute, int> known = {
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, settings.capability / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, settings.capability % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, settings.multiprocessors}};
  REQUIRE(known.count(attribute));
  *value = known.at(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  ENTER();
  *context = &primary_context;
  ++live_objects;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease_v2(CUdevice) {
  ENTER();
  --live_objects;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  ENTER();
  *context = contexts.empty() ? nullptr : contexts.back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  ENTER_WITH_CONTEXT();
  *device = 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  ENTER();
  REQUIRE(context == &primary_context);
  contexts.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  ENTER_WITH_CONTEXT();
  if (context) *context = contexts.back();
  contexts.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t bytes) {
  ENTER_WITH_CONTEXT();
  TRY(check_no_capture(__func__));
  REQUIRE(bytes > 0);
  if (allocated_bytes + bytes > settings.memory_bytes) return CUDA_ERROR_OUT_OF_MEMORY;
  const size_t extent = round_up(bytes, getpagesize());
  void* room = mmap(nullptr, extent + 2 * kGuardBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (room == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  const Span pages = {static_cast<char*>(room) + kGuardBytes, extent};
  mprotect(pages.start, extent, PROT_READ | PROT_WRITE);
  memset(pages.start, kPoison, extent);
  *address = reinterpret_cast<CUdeviceptr>(pages.start + extent - round_up(bytes, 16));
  allocations[*address] = {pages, bytes, false};
  allocated_bytes += bytes;
  ++live_objects;
  return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
  ENTER_WITH_CONTEXT();
  TRY(check_no_capture(__func__));
  REQUIRE(allocations.count(address));
  finish_streams();
  const Allocation allocation = allocations.extract(address).mapped();
  munmap(allocation.pages.start - kGuardBytes, allocation.pages.bytes + 2 * kGuardBytes);
  allocated_bytes -= allocation.bytes;
  --live_objects;
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** memory, size_t bytes, unsigned) {
  ENTER_WITH_CONTEXT();
  TRY(check_no_capture(__func__));
  *memory = memset(malloc(bytes), kPoison, bytes);
  ++live_objects;
  return CUDA_SUCCESS;
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr* address, void* memory, unsigned) {
  ENTER_WITH_CONTEXT();
  *address = reinterpret_cast<CUdeviceptr>(memory);
  return CUDA_SUCCESS;
}

CUresult cuMemFreeHost(void* memory) {
  ENTER_WITH_CONTEXT();
  TRY(check_no_capture(__func__));
  finish_streams();
  free(memory);
  --live_objects;
  return CUDA_SUCCESS;
}

// An image is this header, and then a shared object.
struct Image {
  char magic[8];
  uint64_t bytes;
};

CUresult cuModuleLoadData(CUmodule* module, const void* data) {
  ENTER_WITH_CONTEXT();
  Image image;
  memcpy(&image, data, sizeof image);
  if (memcmp(image.magic, "EMULATED", sizeof image.magic) != 0) {
    return refuse(CUDA_ERROR_INVALID_IMAGE, "this library's kernels were not compiled for the emulator");
  }
  char path[] = P_tmpdir "/doccc-module-XXXXXX";
  const int file = mkstemp(path);
  const bool written =
      write(file, static_cast<const char*>(data) + sizeof image, image.bytes) == ssize_t(image.bytes);
  close(file);
  void* library = written ? dlopen(path, RTLD_NOW | RTLD_LOCAL) : nullptr;
  unlink(path);
  if (!library)
    return refuse(CUDA_ERROR_INVALID_IMAGE, written ? dlerror() : "cannot write a temporary file");
  *module = new CUmod_st{library, {}};
  ++live_objects;
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER_WITH_CONTEXT();
  finish_streams();
  dlclose(module->library);
  delete module;
  --live_objects;
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER_WITH_CONTEXT();
  const auto* kernel = static_cast<const Kernel*>(dlsym(module->library, name));
  if (!kernel) return refuse(CUDA_ERROR_NOT_FOUND, std::string("the module has no kernel ") + name);
  *function = &module->functions.emplace_back(CUfunc_st{kernel, name});
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  ENTER_WITH_CONTEXT();
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  REQUIRE(value >= 0 && value <= most_shared_bytes());
  function->most_shared_bytes = value;
  return CUDA_SUCCESS;
}
