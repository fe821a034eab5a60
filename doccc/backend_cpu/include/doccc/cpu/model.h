// The tables by which generated code describes a model to the engine.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace doccc {

// Runs one step of a parallel loop. `scratch` belongs to the calling thread.
using Kernel = void(void* const* arguments, const int64_t* dims, int64_t step, char* scratch, int* fault);

struct Launch {
  Kernel* kernel;
  int64_t (*steps)(const int64_t* dims);
  int first_argument;
  int region;
};

// `offset` counts bytes in the weights and the arena, and tensors among the inputs and outputs.
struct Place {
  enum Home { input, output, weights, arena } home;
  size_t offset;
};

// What a plan needs of the CPU. On x86-64 each level includes those before it.
enum class Level { neon, avx2, avx512, avx512_bf16 };

struct Plan {
  Level level;
  const Launch* launches;
  int launch_count;
  const Place* arguments;
  int argument_count;
  size_t arena_bytes;
  size_t scratch_bytes;
};

struct Model {
  const char* archs;
  const Plan* plans;  // the most demanding first
  int plan_count;
  int region_count;
  const unsigned char* weights;
  size_t weight_bytes;
};

extern const Model model;

}  // namespace doccc
