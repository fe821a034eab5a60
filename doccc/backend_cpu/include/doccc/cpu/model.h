// The tables by which generated code describes a model to the engine.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "doccc/arena.h"
#include "doccc/flow.h"

namespace doccc {

// Runs one step of a parallel loop. `scratch` belongs to the calling thread, and is as the step `previous`
// of the same launch left it. That is -1 in a thread's first step. `fault` has a word for each of its tests.
using Kernel = void(void* const* arguments, const int64_t* dims, int64_t step, int64_t previous,
                    char* scratch, int* fault);

struct Launch {
  Kernel* kernel;
  int64_t (*steps)(const int64_t* dims);
  int first_argument;
  int region;
  int first_check;
  int check_count;
  // Null, or moves the arguments that are windows from their places to where they now lie.
  void (*move_windows)(void** arguments, void* const* places, const int64_t* dims);
};

// `offset` counts bytes in the weights, slots in the arena, and tensors among the inputs and outputs.
struct Place {
  enum Home { input, output, weights, arena } home;
  size_t offset;
};

// What a plan needs of the CPU.
enum class Level { neon, neon_dotprod, avx2, avx2_vnni, avx512, avx512_vnni, avx512_bf16 };

struct Plan {
  Level level;
  const Launch* launches;
  Flow flow;
  const Place* arguments;
  int argument_count;
  ArenaPlan arena;
  size_t scratch_bytes;
};

struct EntryPoint {
  const Plan* plans;  // one for each architecture, the most demanding first
  int region_count;
  int output_count;
};

struct Model {
  const char* archs;
  int arch_count;
  const EntryPoint* functions;
  int function_count;
  int most_checks;  // of any one launch
  const unsigned char* weights;
};

extern const Model model;

}  // namespace doccc
