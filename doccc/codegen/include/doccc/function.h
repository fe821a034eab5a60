// What the entry unit tells the C ABI of each of a library's functions. Only entry.h includes this.
#pragma once

#include "doccc/engine.h"

namespace doccc {

constexpr int kNoLength = -1;

// A tensor of the library's state that a function takes as an input.
struct StateUse {
  int tensor;
  int length;  // the position of the dimension that is given the cache's length, or kNoLength
};

using ShapeFormula = void(const int64_t* dims, int tensor, int64_t* shape);

struct Function {
  const doccc_signature& signature;
  int inner_dim_count;
  const StateUse* state;
  int state_count;
  bool has_caches;
  int (*check_conditions)(const int64_t* dims);  // what the model needs of them, besides their ranges
  ShapeFormula* input_shape;
  ShapeFormula* output_room;   // from the caller's dimensions
  ShapeFormula* output_shape;  // from the inner ones too
  size_t (*filled_bytes)(const int64_t* dims, int output);
  void (*set_lengths)(const int64_t* dims, int64_t* lengths);  // those that a call leaves, by state tensor

  // Of the inputs that an engine sees.
  int first_state() const { return signature.input_count; }
  int seed_position() const { return signature.input_count + state_count; }
};

// Defined by the entry unit.
extern const Function functions[];
extern const int function_count;

namespace entry {

// A null signature stands for the first function.
static int find_function(const doccc_signature* signature, const Function*& found) {
  for (found = functions; found < functions + function_count; ++found) {
    if (!signature || &found->signature == signature) return DOCCC_OK;
  }
  return fail(DOCCC_INVALID_ARGUMENT, "the function is another library's");
}

static const doccc_signature* function_named(const char* name) {
  for (int i = 0; name && i < function_count; ++i) {
    if (__builtin_strcmp(functions[i].signature.name, name) == 0) return &functions[i].signature;
  }
  fail(DOCCC_INVALID_ARGUMENT, "the library has no function '%s': its header lists them", name ? name : "");
  return nullptr;
}

}  // namespace entry
}  // namespace doccc
