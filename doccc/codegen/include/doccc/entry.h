// The C ABI, over a back end's engine. Only a library's generated entry unit includes this.
#pragma once

#include <stdlib.h>
#include <unistd.h>

#include "doccc/engine.h"
#include "doccc/last_error.h"
#include "doccc/state.h"

namespace doccc {

// Defined by the entry unit.
int check_conditions(const int64_t* dims);  // what the model needs of them, besides their ranges
void compute_input_shape(const int64_t* dims, int input, int64_t* shape);
extern const int inner_dim_count;
extern const int check_count;
extern const char* const fault_places[];  // for each check, the end of its message
void compute_output_room(const int64_t* dims, int output, int64_t* shape);   // from the caller's dimensions
void compute_output_shape(const int64_t* dims, int output, int64_t* shape);  // from the inner ones too

// The arrays are each call's scratch space, kept here so that a call allocates nothing.
struct Context {
  Engine* engine;
  Interruption interruption;
  uint64_t seed;
  int64_t* dims;
  int64_t* shape;
  const void** inputs;
  size_t* input_bytes;
  size_t* output_bytes;
};

// What doccc's own tools call. It is no part of the public ABI, so it has a version of its own.
// A later version may only add members at the end, since the loader opens earlier libraries too.
struct PrivateTable {
  static constexpr int32_t current_version = 3;

  int32_t version;
  int32_t region_count;
  int (*time_regions)(Context*, const void* const*, void* const*, doccc_call*, int, double*);
  int (*peek)(Context*, const void* const*, void* const*, doccc_call*, const Peek*);
  void (*poll_on)(Context*, pthread_t, Poll*);
};

static const char* cause_of(int kind) {
  switch (kind) {
    case DOCCC_FAULT_INDEX:
      return "a gather or scatter index is out of range";
    case DOCCC_FAULT_DIVISION:
      return "integer division by zero";
    case DOCCC_FAULT_SIZES:
      return "two sizes that the data decide differ, where they must be equal";
    case DOCCC_FAULT_BOUND:
      return "a size that the data decide is negative, or is past its bound (see --bound)";
    case DOCCC_FAULT_CHECK:
      return "a check that the model makes on its data failed";
    default:
      return nullptr;
  }
}

int report_fault(int fault, const char* when) {
  if (fault == 0) return DOCCC_OK;
  const char* cause = cause_of(fault % DOCCC_FAULT_KINDS);
  if (!cause) return fail(DOCCC_DEVICE_ERROR, "a kernel raised the unknown fault %d", fault);
  const int check = fault / DOCCC_FAULT_KINDS;
  return fail(DOCCC_INVALID_DATA, "%s%s%s", when, cause, check < check_count ? fault_places[check] : "");
}

int report_cancelled() { return fail(DOCCC_CANCELLED, "the call was cancelled"); }

bool holds_floats(int output) {
  const int32_t dtype = signature.outputs[output]->dtype;
  return dtype == DOCCC_FLOAT16 || dtype == DOCCC_BFLOAT16 || dtype == DOCCC_FLOAT32 ||
         dtype == DOCCC_FLOAT64;
}

InputRole role_of(int input) {
  if (input >= signature.input_count + signature.state_count) return InputRole::seed;
  if (input >= signature.input_count) return InputRole::state;
  return signature.inputs[input]->is_written ? InputRole::written : InputRole::read;
}

namespace entry {

// Overwrites the defaults in `known` with the caller's struct, if there is one. Fields that a later
// version adds default to zero, so a longer struct is accepted unless it asks for one of them.
// A program that was built against an earlier header gives a shorter one, of at least `shortest` bytes.
template <typename Struct>
static int read_struct(const Struct* given, Struct& known, const char* name, size_t shortest) {
  if (!given) return DOCCC_OK;
  constexpr size_t longest = 4096;
  if (given->size < shortest || given->size > longest) {
    return fail(DOCCC_INVALID_ARGUMENT, "%s.size is %zu: set the struct with its initializer macro", name,
                given->size);
  }
  for (size_t at = sizeof(Struct); at < given->size; ++at) {
    if (reinterpret_cast<const char*>(given)[at] != 0) {
      return fail(DOCCC_INVALID_ARGUMENT, "%s sets a field that is newer than this library", name);
    }
  }
  memcpy(&known, given, given->size < sizeof(Struct) ? given->size : sizeof(Struct));
  return DOCCC_OK;
}

static int read_thread_variable(int32_t& threads) {
  const char* text = getenv("DOCCC_NUM_THREADS");
  if (!text || !*text) return DOCCC_OK;
  char* end;
  const double count = strtod(text, &end);  // strtol would tie the library to a recent glibc
  if (*end || !(count >= 1 && count <= INT32_MAX) || count != int32_t(count)) {
    return fail(DOCCC_INVALID_ARGUMENT, "DOCCC_NUM_THREADS must be a positive integer, not '%s'", text);
  }
  threads = int32_t(count);
  return DOCCC_OK;
}

static int read_length(const doccc_dim& dim, int64_t given, int64_t length) {
  if (length > dim.max) {
    return fail(DOCCC_INVALID_ARGUMENT,
                "the state is full: '%s' is %lld, and the library was built for %lld at most. Reset the state, "
                "or compile with a larger --dim",
                dim.name, (long long)length, (long long)dim.max);
  }
  if (given == -1 || given == length) return DOCCC_OK;
  return fail(DOCCC_INVALID_ARGUMENT, "dimension '%s' is %lld, but the state has %lld", dim.name,
              (long long)given, (long long)length);
}

// With a `state`, that gives the lengths of its caches.
static int read_dims(const int64_t* given, int64_t* dims, const State* state = nullptr) {
  for (int i = 0; i < signature.dim_count; ++i) {
    const doccc_dim& dim = *signature.dims[i];
    if (state && is_state_length[i]) {
      dims[i] = state->lengths[i];
      if (int status = read_length(dim, given ? given[i] : -1, dims[i])) return status;
      continue;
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
  return check_conditions(dims);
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

static int check_written_inputs(const Call& call) {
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

static int check_overlaps(const Call& call) {
  if (int status = check_written_inputs(call)) return status;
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

static int set_seed(Context* context, const uint64_t* given) {
  const int position = signature.input_count + signature.state_count;
  context->inputs[position] = &context->seed;
  context->input_bytes[position] = sizeof context->seed;
  if (given) {
    context->seed = *given;
  } else if (getentropy(&context->seed, sizeof context->seed) != 0) {
    return fail(DOCCC_DEVICE_ERROR, "the system gives no random bytes: give the call a seed");
  }
  return DOCCC_OK;
}

// Checks a caller's arguments, and makes of them the call that an engine is promised.
static int prepare(Context* context, const void* const* inputs, void* const* outputs, doccc_call* given,
                   Call& call, StateInUse& use) {
  if (!context) return missing("the context");
  context->interruption.start_call();
  if (!inputs && signature.input_count > 0) return missing("the array of inputs");
  if (!outputs && signature.output_count > 0) return missing("the array of outputs");
  doccc_call request = DOCCC_CALL_INIT;
  if (int status = read_struct(given, request, "doccc_call", offsetof(doccc_call, state))) return status;
  const State* state = signature.state_count > 0 ? static_cast<State*>(request.state) : nullptr;
  if (signature.state_count > 0) {
    if (!state) return fail(DOCCC_INVALID_ARGUMENT, "the model has state: create one, and put it in the call");
    if (int status = use.take(state)) return status;
  }
  if (int status = read_dims(request.dims, context->dims, state)) return status;

  int64_t* shape = context->shape;
  for (int i = 0; i < signature.input_count; ++i) {
    const doccc_tensor& tensor = *signature.inputs[i];
    compute_input_shape(context->dims, i, shape);
    if (int status = check_buffer("input", tensor, shape, inputs[i], context->input_bytes[i])) return status;
    context->inputs[i] = inputs[i];
  }
  for (int i = 0; i < signature.state_count; ++i) {
    context->inputs[signature.input_count + i] = state->start + state_slots[i].offset;
    context->input_bytes[signature.input_count + i] = state_slots[i].bytes;
  }
  if (signature.is_random) {
    if (int status = set_seed(context, request.seed)) return status;
  }
  for (int i = 0; i < signature.output_count; ++i) {
    const doccc_tensor& tensor = *signature.outputs[i];
    compute_output_room(context->dims, i, shape);
    if (int status = check_buffer("output", tensor, shape, outputs[i], context->output_bytes[i])) {
      return status;
    }
  }
  call = {context->inputs, outputs, context->dims, context->input_bytes, context->output_bytes,
          request.stream, request.host_memory != 0, &context->interruption,
          state ? state->memory : nullptr, state_grows(), signature.is_random && !request.seed};
  return check_overlaps(call);
}

// A request that came too late to stop the engine still fails the call. Otherwise the exception that a
// signal's handler has raised would be lost.
static int outcome(const Call& call, int status) {
  return status == DOCCC_OK && call.interruption->was_requested() ? report_cancelled() : status;
}

static int highest_rank() {
  int rank = 0;
  for (int i = 0; i < signature.input_count; ++i) {
    if (signature.inputs[i]->rank > rank) rank = signature.inputs[i]->rank;
  }
  for (int i = 0; i < signature.output_count; ++i) {
    if (signature.outputs[i]->rank > rank) rank = signature.outputs[i]->rank;
  }
  return rank;
}

// One block holds the context and then its arrays, whose elements all have the same size.
static Context* allocate_context() {
  static_assert(sizeof(size_t) == sizeof(int64_t) && sizeof(void*) == sizeof(int64_t));
  const int rank = highest_rank();
  const int dim_count = signature.dim_count + inner_dim_count;
  const int input_count = signature.input_count + signature.state_count + signature.is_random;
  const size_t words = dim_count + rank + 2 * input_count + signature.output_count;
  Context* context = static_cast<Context*>(calloc(1, sizeof(Context) + words * sizeof(int64_t)));
  if (!context) return nullptr;
  context->dims = reinterpret_cast<int64_t*>(context + 1);
  context->shape = context->dims + dim_count;
  context->inputs = reinterpret_cast<const void**>(context->shape + rank);
  context->input_bytes = reinterpret_cast<size_t*>(context->inputs + input_count);
  context->output_bytes = context->input_bytes + input_count;
  return context;
}

template <typename Handle>
static int create(Handle** result, const doccc_options* given) {
  if (!result) return missing("the place for the context");
  *result = nullptr;
  doccc_options options = DOCCC_OPTIONS_INIT;
  if (int status = read_struct(given, options, "doccc_options", sizeof(doccc_options))) return status;
  if (options.threads < 0) return fail(DOCCC_INVALID_ARGUMENT, "threads is %d", options.threads);
  if (options.device < -1) return fail(DOCCC_INVALID_ARGUMENT, "device is %d", options.device);
  if (options.threads == 0) {
    if (int status = read_thread_variable(options.threads)) return status;
  }

  Context* context = allocate_context();
  if (!context) return fail(DOCCC_OUT_OF_MEMORY, "no memory is left for a context");
  if (int status = create_engine(&context->engine, options)) {
    free(context);
    return status;
  }
  *result = static_cast<Handle*>(context);
  return DOCCC_OK;
}

static int run(Context* context, const void* const* inputs, void* const* outputs, doccc_call* given) {
  Call call;
  StateInUse use;
  if (int status = prepare(context, inputs, outputs, given, call, use)) return status;
  if (int status = outcome(call, run_engine(context->engine, call))) return status;
  if (call.state_grows) compute_next_lengths(call.dims, static_cast<State*>(given->state)->lengths);
  for (int i = 0; given && given->output_shapes && i < signature.output_count; ++i) {
    if (given->output_shapes[i]) compute_output_shape(call.dims, i, given->output_shapes[i]);
  }
  return DOCCC_OK;
}

static int time_each_region(Context* context, const void* const* inputs, void* const* outputs,
                            doccc_call* given, int repeats, double* seconds) {
  if (repeats < 1) return fail(DOCCC_INVALID_ARGUMENT, "repeats is %d", repeats);
  Call call;
  StateInUse use;
  if (int status = prepare(context, inputs, outputs, given, call, use)) return status;
  return outcome(call, time_regions(context->engine, call, repeats, seconds));
}

static int peek(Context* context, const void* const* inputs, void* const* outputs, doccc_call* given,
                const Peek* request) {
  Call call;
  StateInUse use;
  if (int status = prepare(context, inputs, outputs, given, call, use)) return status;
  return outcome(call, peek_engine(context->engine, call, *request));
}

static void poll_on(Context* context, pthread_t thread, Poll* poll) {
  context->interruption.poll_on(thread, poll);
}

static int cancel(Context* context) {
  if (!context) return missing("the context");
  context->interruption.request();
  return DOCCC_OK;
}

static int synchronize(Context* context) {
  return context ? synchronize_engine(context->engine) : missing("the context");
}

static void destroy(Context* context) {
  if (!context) return;
  destroy_engine(context->engine);
  free(context);
}

// `dims` is room for the checked dimensions.
static int output_shape(const int64_t* given, int64_t* dims, int output, int64_t* shape) {
  if (output < 0 || output >= signature.output_count) {
    return fail(DOCCC_INVALID_ARGUMENT, "there is no output %d: the model has %d", output,
                signature.output_count);
  }
  if (!shape && signature.outputs[output]->rank > 0) return missing("the place for the shape");
  if (int status = read_dims(given, dims)) return status;
  compute_output_room(dims, output, shape);
  return DOCCC_OK;
}

}  // namespace entry
}  // namespace doccc
