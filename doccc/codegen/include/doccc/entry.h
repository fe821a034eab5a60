// The C ABI, over a back end's engine. Only a library's generated entry unit includes this.
#pragma once

#include <stdlib.h>
#include <unistd.h>

#include "doccc/call_checks.h"
#include "doccc/last_error.h"

namespace doccc {

// Defined by the entry unit.
extern const int check_count;
extern const char* const fault_places[];  // for each check, the end of its message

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
  int32_t region_count;  // of the function that has most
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

bool holds_floats(const Call& call, int output) {
  const int32_t dtype = functions[call.function].signature.outputs[output]->dtype;
  return dtype == DOCCC_FLOAT16 || dtype == DOCCC_BFLOAT16 || dtype == DOCCC_FLOAT32 ||
         dtype == DOCCC_FLOAT64;
}

InputRole role_of(const Call& call, int input) {
  const Function& function = functions[call.function];
  if (input >= function.seed_position()) return InputRole::seed;
  if (input >= function.first_state()) return InputRole::state;
  return function.signature.inputs[input]->is_written ? InputRole::written : InputRole::read;
}

size_t filled_bytes(const Call& call, int output) {
  return functions[call.function].filled_bytes(call.dims, output);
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

static int set_seed(Context* context, int position, const uint64_t* given) {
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
  doccc_call request = DOCCC_CALL_INIT;
  if (int status = read_struct(given, request, "doccc_call", offsetof(doccc_call, state))) return status;
  const Function* function;
  if (int status = find_function(request.function, function)) return status;
  const doccc_signature& signature = function->signature;
  if (!inputs && signature.input_count > 0) return missing("the array of inputs");
  if (!outputs && signature.output_count > 0) return missing("the array of outputs");
  const State* state = function->state_count > 0 ? static_cast<State*>(request.state) : nullptr;
  if (function->state_count > 0) {
    if (!state) return fail(DOCCC_INVALID_ARGUMENT, "the model has state: create one, and put it in the call");
    if (int status = use.take(state)) return status;
  }
  if (int status = read_dims(*function, request.dims, context->dims, state)) return status;

  int64_t* shape = context->shape;
  for (int i = 0; i < signature.input_count; ++i) {
    const doccc_tensor& tensor = *signature.inputs[i];
    function->input_shape(context->dims, i, shape);
    if (int status = check_buffer("input", tensor, shape, inputs[i], context->input_bytes[i])) return status;
    context->inputs[i] = inputs[i];
  }
  for (int i = 0; i < function->state_count; ++i) {
    const StateSlot& slot = state_slots[function->state[i].tensor];
    context->inputs[function->first_state() + i] = state->start + slot.offset;
    context->input_bytes[function->first_state() + i] = slot.bytes;
  }
  if (signature.is_random) {
    if (int status = set_seed(context, function->seed_position(), request.seed)) return status;
  }
  for (int i = 0; i < signature.output_count; ++i) {
    const doccc_tensor& tensor = *signature.outputs[i];
    function->output_room(context->dims, i, shape);
    if (int status = check_buffer("output", tensor, shape, outputs[i], context->output_bytes[i])) {
      return status;
    }
  }
  call = {int(function - functions), context->inputs, outputs, context->dims, context->input_bytes,
          context->output_bytes, request.stream, request.host_memory != 0, &context->interruption,
          state ? state->memory : nullptr, function->has_caches, signature.is_random && !request.seed};
  return check_overlaps(signature, call);
}

// A request that came too late to stop the engine still fails the call. Otherwise the exception that a
// signal's handler has raised would be lost.
static int outcome(const Call& call, int status) {
  return status == DOCCC_OK && call.interruption->was_requested() ? report_cancelled() : status;
}

// The lengths of a context's arrays, which serve all functions.
struct ScratchSizes {
  int dims = 0, rank = 0, inputs = 0, outputs = 0;

  ScratchSizes() {
    for (const Function* function = functions; function < functions + function_count; ++function) {
      const doccc_signature& signature = function->signature;
      raise(dims, signature.dim_count + function->inner_dim_count);
      raise(inputs, function->seed_position() + signature.is_random);
      raise(outputs, signature.output_count);
      for (int i = 0; i < signature.input_count; ++i) raise(rank, signature.inputs[i]->rank);
      for (int i = 0; i < signature.output_count; ++i) raise(rank, signature.outputs[i]->rank);
    }
  }

  static void raise(int& most, int count) {
    if (count > most) most = count;
  }
};

// One block holds the context and then its arrays, whose elements all have the same size.
static Context* allocate_context() {
  static_assert(sizeof(size_t) == sizeof(int64_t) && sizeof(void*) == sizeof(int64_t));
  const ScratchSizes sizes;
  const size_t words = sizes.dims + sizes.rank + 2 * sizes.inputs + sizes.outputs;
  Context* context = static_cast<Context*>(calloc(1, sizeof(Context) + words * sizeof(int64_t)));
  if (!context) return nullptr;
  context->dims = reinterpret_cast<int64_t*>(context + 1);
  context->shape = context->dims + sizes.dims;
  context->inputs = reinterpret_cast<const void**>(context->shape + sizes.rank);
  context->input_bytes = reinterpret_cast<size_t*>(context->inputs + sizes.inputs);
  context->output_bytes = context->input_bytes + sizes.inputs;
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
  const Function& function = functions[call.function];
  if (call.has_caches) function.set_lengths(call.dims, static_cast<State*>(given->state)->lengths);
  for (int i = 0; given && given->output_shapes && i < function.signature.output_count; ++i) {
    if (given->output_shapes[i]) function.output_shape(call.dims, i, given->output_shapes[i]);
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
static int output_shape(const doccc_signature* wanted, const int64_t* given, int64_t* dims, int output,
                        int64_t* shape) {
  const Function* function;
  if (int status = find_function(wanted, function)) return status;
  const doccc_signature& signature = function->signature;
  if (output < 0 || output >= signature.output_count) {
    return fail(DOCCC_INVALID_ARGUMENT, "there is no output %d: the model has %d", output,
                signature.output_count);
  }
  if (!shape && signature.outputs[output]->rank > 0) return missing("the place for the shape");
  if (int status = read_dims(*function, given, dims)) return status;
  function->output_room(dims, output, shape);
  return DOCCC_OK;
}

}  // namespace entry
}  // namespace doccc
