// What the generated host code tells the engine: the kernels of each architecture, and how to launch them.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <initializer_list>

#include "doccc/arena.h"
#include "doccc/constants.h"
#include "doccc/flow.h"

namespace doccc {

// Where one call's data lie on the device. Each address is a multiple of kBufferAlignment.
struct Frame {
  char* weights;
  char* arena;
  const size_t* slot_starts;
  char* const* inputs;
  char* const* outputs;
  const int64_t* dims;
  const int* lengths;  // by dimension, on the device; only those of the state's caches are set
  int* fault;  // the launch's first fault word
  int multiprocessors;
};

enum class Element { kF16, kBF16, kTF32, kByte };  // TF32 rounds float32 data as it is copied

// A strided tensor that TMA reads `rows` rows of `row_bytes` at a time, swizzled over that width.
// Dimensions go from the innermost, whose stride is one. Strides count elements. Outside it are zeros.
struct Tensor {
  const char* data;
  Element element;
  std::initializer_list<int64_t> sizes;
  std::initializer_list<int64_t> strides;
  int row_bytes;
  int rows;
};

// The positions of a window over a tensor of (channel, x, y, image): from `lower` to the last element plus
// `upper`, in steps of `step`. Each holds x and then y.
struct Windows {
  int64_t lower[2];
  int64_t upper[2];
  int64_t step[2];
};

// One launch. A kernel takes one struct, whose members are appended in order with their natural alignment.
struct Launch {
  int kernel;  // a position in Plan::kernels
  int64_t blocks;  // with none, nothing is launched
  size_t size;
  int status;  // the driver's result for the first tensor map that it refused
  alignas(128) unsigned char arguments[4096];

  void pointer(const void* address);
  void integer(int64_t value);
  void divisor(int64_t value);
  void box_map(const Tensor& tensor);
  void window_map(const Tensor& tensor, const Windows& windows);
};

struct Kernel {
  const char* name;
  int module;  // a position in Plan::modules
  int threads;
  int shared_bytes;
  int cluster;
  bool has_matrix_tiles;  // each block has whole tiles of its own to multiply
};

constexpr int kNoCounter = -1;
constexpr int kNoKernel = -1;

// Some of a call's dimensions and buffers. Each has the bit of its position modulo 64, so a set may hold more.
struct Dependencies {
  uint64_t dims;
  uint64_t buffers;

  static uint64_t bit(int position) { return uint64_t(1) << position % 64; }
  bool meets(const Dependencies& other) const { return dims & other.dims || buffers & other.buffers; }
};

struct Step {
  int region;
  Dependencies depends_on;  // what its grid and its arguments follow, besides the workspace
  bool starts_early;        // may start before the step ahead of it has ended, on a GPU that can
  int counter;              // the position among the dimensions of its stream loop's counter
  int first_check;
};

// An input that a stream loop is the first to read, each chunk taking the next `bytes` of it.
struct Part {
  int input;
  int counter;
  size_t (*bytes)(const Frame& frame);
};

// What one function has on every architecture.
struct Counts {
  int dims;
  int inner_dims;
  int inputs;
  int outputs;
  int regions;
  const size_t* most_bytes;  // of each input and then each output, at the largest dimensions
  const bool* is_length;     // for each dimension, whether kernels may read it from the frame's `lengths`

  int buffers() const { return inputs + outputs; }  // the caller's, numbered with the inputs first
  int all_dims() const { return dims + inner_dims; }
};

// One function on one architecture.
struct Plan {
  Counts counts;
  const char* arch;
  int lowest_capability;  // major * 10 + minor
  int highest_capability;
  const unsigned char* const* modules;  // fat binaries
  int module_count;
  const Kernel* kernels;
  int kernel_count;
  const Step* steps;
  int step_count;
  const Part* parts;
  int part_count;
  Flow flow;
  ArenaPlan arena;
  int fault_kernel;  // the position of device/faults.cuh's kernel, or kNoKernel if no step can fault
  void (*describe)(int step, const Frame& frame, Launch& launch);  // `launch` comes with `size` zero
  bool (*streams_weights)(const Frame& frame);  // whether it launches a GEMV, and no kernel that uses TMA
};

struct Library {
  const Plan* plans;  // each function's in turn; the first architecture that serves the GPU is used
  int function_count;
  int arch_count;
  const unsigned char* weights;
  size_t weight_bytes;
  int check_count;
};

extern const Library kLibrary;

}  // namespace doccc
