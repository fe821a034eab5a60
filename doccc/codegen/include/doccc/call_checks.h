// The checks of a call's dimensions and buffers. Only entry.h includes this.
#pragma once

#include "doccc/function.h"
#include "doccc/state.h"

namespace doccc::entry {

// Finds the length of the caches that the dimension at `position` measures. With none, it gives -1.
static int find_length(const Function& function, const State& state, int position, int64_t& length) {
  length = -1;
  for (const StateUse* use = function.state; use < function.state + function.state_count; ++use) {
    if (use->length != position) continue;
    const int64_t own = state.lengths[use->tensor];
    if (length != -1 && own != length) {
      return fail(DOCCC_INVALID_ARGUMENT, "the cache '%s' has %lld elements, but others along '%s' have %lld",
                  function.signature.state[use->tensor]->name, (long long)own,
                  function.signature.dims[position]->name, (long long)length);
    }
    length = own;
  }
  return DOCCC_OK;
}

static int check_length(const doccc_dim& dim, int64_t given, int64_t length) {
  if (length > dim.max) {
    return fail(DOCCC_INVALID_ARGUMENT,
                "the state is full: %s is %lld, and a call must start from %lld at most. Reset the state, "
                "or compile with a larger --dim or --context",
                dim.name, (long long)length, (long long)dim.max);
  }
  if (length < dim.min) {
    return fail(DOCCC_INVALID_ARGUMENT,
                "the state has %lld for %s, and needs %lld at least. First call the function that fills it",
                (long long)length, dim.name, (long long)dim.min);
  }
  if (given == -1 || given == length) return DOCCC_OK;
  return fail(DOCCC_INVALID_ARGUMENT, "dimension '%s' is %lld, but the state has %lld", dim.name,
              (long long)given, (long long)length);
}

// With a `state`, that gives the lengths of its caches.
static int read_dims(const Function& function, const int64_t* given, int64_t* dims,
                     const State* state = nullptr) {
  for (int i = 0; i < function.signature.dim_count; ++i) {
    const doccc_dim& dim = *function.signature.dims[i];
    if (state) {
      if (int status = find_length(function, *state, i, dims[i])) return status;
      if (dims[i] != -1) {
        if (int status = check_length(dim, given ? given[i] : -1, dims[i])) return status;
        continue;
      }
    }
    if (!given && dim.min != dim.max) {
      return fail(DOCCC_INVALID_ARGUMENT, "no size was given for dimension '%s'", dim.name);
    }
    dims[i] = given ? given[i] : dim.min;
    if (dims[i] < dim.min || dims[i] > dim.max) {
      return fail(DOCCC_INVALID_ARGUMENT, "dimension '%s' is %lld, but the library was built for %lld..%lld",
                  dim.name, (long long)dims[i], (long long)dim.min, (long long)dim.max);
    }
  }
  return function.check_conditions(dims);
}

static int check_buffer(const char* role, const doccc_tensor& tensor, const int64_t* shape,
                        const void* buffer, size_t& bytes) {
  bytes = tensor.element_bytes;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (__builtin_mul_overflow(bytes, shape[axis], &bytes)) {
      return fail(DOCCC_INVALID_ARGUMENT, "%s '%s' is larger than any memory", role, tensor.name);
    }
  }
  if (bytes == 0) return DOCCC_OK;
  if (!buffer) return fail(DOCCC_INVALID_ARGUMENT, "%s '%s' is NULL", role, tensor.name);
  if (uintptr_t(buffer) % tensor.element_bytes != 0) {
    return fail(DOCCC_INVALID_ARGUMENT, "%s '%s' is not aligned to its %zu-byte elements", role, tensor.name,
                tensor.element_bytes);
  }
  return DOCCC_OK;
}

static bool overlap(const void* a, size_t a_bytes, const void* b, size_t b_bytes) {
  if (a_bytes == 0 || b_bytes == 0) return false;
  return uintptr_t(a) < uintptr_t(b) + b_bytes && uintptr_t(b) < uintptr_t(a) + a_bytes;
}

static int check_written_inputs(const doccc_signature& signature, const Call& call) {
  for (int in = 0; in < signature.input_count; ++in) {
    for (int other = 0; signature.inputs[in]->is_written && other < signature.input_count; ++other) {
      if (other == in) continue;
      if (overlap(call.inputs[in], call.input_bytes[in], call.inputs[other], call.input_bytes[other])) {
        return fail(DOCCC_INVALID_ARGUMENT, "input '%s' is written, and overlaps input '%s'",
                    signature.inputs[in]->name, signature.inputs[other]->name);
      }
    }
  }
  return DOCCC_OK;
}

static int check_overlaps(const doccc_signature& signature, const Call& call) {
  if (int status = check_written_inputs(signature, call)) return status;
  for (int out = 0; out < signature.output_count; ++out) {
    const char* name = signature.outputs[out]->name;
    for (int in = 0; in < signature.input_count; ++in) {
      if (overlap(call.outputs[out], call.output_bytes[out], call.inputs[in], call.input_bytes[in])) {
        return fail(DOCCC_INVALID_ARGUMENT, "output '%s' overlaps input '%s'", name,
                    signature.inputs[in]->name);
      }
    }
    for (int other = 0; other < out; ++other) {
      if (overlap(call.outputs[out], call.output_bytes[out], call.outputs[other], call.output_bytes[other])) {
        return fail(DOCCC_INVALID_ARGUMENT, "output '%s' overlaps output '%s'", name,
                    signature.outputs[other]->name);
      }
    }
  }
  return DOCCC_OK;
}

}  // namespace doccc::entry
