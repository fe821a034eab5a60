// The C ABI's states: what a model keeps from call to call. Only entry.h includes this.
//
// A state is one block of the engine's memory, and the lengths of the caches in it. To an engine its tensors
// are inputs, which follow the caller's own.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "doccc/engine.h"

namespace doccc {

// Where one tensor lies in the block.
struct StateSlot {
  size_t offset;
  size_t bytes;
  const unsigned char* initial;  // null for zeros
  bool grows;                    // it starts empty, so its elements need no first value
};

// Defined by the entry unit.
extern const doccc_signature signature;
extern const StateSlot state_slots[];
extern const size_t state_bytes;
extern const bool is_state_length[];  // for each dimension
void compute_next_lengths(const int64_t* dims, int64_t* lengths);

struct State {
  const doccc_signature* owner;  // tells it from another library's
  StateMemory* memory;
  char* start;
  int64_t* lengths;  // for each dimension, though only the caches' are used
  mutable bool is_busy;
};

namespace entry {

static int missing(const char* what) { return fail(DOCCC_INVALID_ARGUMENT, "%s is NULL", what); }

// Holds a state for one call of the ABI, or refuses it.
class StateInUse {
 public:
  StateInUse() = default;
  StateInUse(const StateInUse&) = delete;
  ~StateInUse() {
    if (state_) __atomic_store_n(&state_->is_busy, false, __ATOMIC_RELEASE);
  }

  int take(const State* state) {
    if (!state) return missing("the state");
    if (state->owner != &signature) return fail(DOCCC_INVALID_ARGUMENT, "the state is another library's");
    if (__atomic_exchange_n(&state->is_busy, true, __ATOMIC_ACQUIRE)) {
      return fail(DOCCC_INVALID_ARGUMENT, "the state is in use: it serves one call at a time");
    }
    state_ = state;
    return DOCCC_OK;
  }

 private:
  const State* state_ = nullptr;
};

static bool state_grows() {
  for (int i = 0; i < signature.state_count; ++i) {
    if (state_slots[i].grows) return true;
  }
  return false;
}

static int reset_state(State* state) {
  StateInUse use;
  if (int status = use.take(state)) return status;
  for (const StateSlot* slot = state_slots; slot < state_slots + signature.state_count; ++slot) {
    if (slot->grows || slot->bytes == 0) continue;
    if (int status = write_state_memory(state->memory, slot->offset, slot->initial, slot->bytes)) return status;
  }
  memset(state->lengths, 0, signature.dim_count * sizeof(int64_t));
  return DOCCC_OK;
}

static void destroy_state(State* state) {
  if (!state) return;
  if (state->memory) destroy_state_memory(state->memory);
  free(state);
}

template <typename Handle>
static int create_state(Engine* engine, Handle** result) {
  if (!result) return missing("the place for the state");
  *result = nullptr;
  if (!engine) return missing("the context");
  auto state = static_cast<State*>(calloc(1, sizeof(State) + signature.dim_count * sizeof(int64_t)));
  if (!state) return fail(DOCCC_OUT_OF_MEMORY, "no memory is left for a state");
  state->owner = &signature;
  state->lengths = reinterpret_cast<int64_t*>(state + 1);
  int status = create_state_memory(engine, state_bytes, &state->memory, &state->start);
  if (status == DOCCC_OK) status = reset_state(state);
  if (status != DOCCC_OK) {
    destroy_state(state);
    return status;
  }
  *result = static_cast<Handle*>(state);
  return DOCCC_OK;
}

static int copy_state(State* to, const State* from) {
  StateInUse target, source;
  if (int status = target.take(to)) return status;
  if (to == from) return DOCCC_OK;
  if (int status = source.take(from)) return status;
  if (int status = copy_state_memory(to->memory, from->memory, state_bytes)) return status;
  memcpy(to->lengths, from->lengths, signature.dim_count * sizeof(int64_t));
  return DOCCC_OK;
}

static int state_dims(const State* state, int64_t* dims) {
  StateInUse use;
  if (int status = use.take(state)) return status;
  if (!dims && signature.dim_count > 0) return missing("the place for the dimensions");
  for (int i = 0; i < signature.dim_count; ++i) {
    if (is_state_length[i]) dims[i] = state->lengths[i];
  }
  return DOCCC_OK;
}

static int check_state_tensor(int tensor, const void* data) {
  if (tensor < 0 || tensor >= signature.state_count) {
    return fail(DOCCC_INVALID_ARGUMENT, "there is no state tensor %d: the model has %d", tensor,
                signature.state_count);
  }
  return data || state_slots[tensor].bytes == 0 ? DOCCC_OK : missing("the tensor's data");
}

static int read_state(const State* state, int tensor, void* data) {
  StateInUse use;
  if (int status = use.take(state)) return status;
  if (int status = check_state_tensor(tensor, data)) return status;
  const StateSlot& slot = state_slots[tensor];
  return slot.bytes ? read_state_memory(state->memory, slot.offset, data, slot.bytes) : DOCCC_OK;
}

static int write_state(State* state, int tensor, const void* data) {
  StateInUse use;
  if (int status = use.take(state)) return status;
  if (int status = check_state_tensor(tensor, data)) return status;
  const StateSlot& slot = state_slots[tensor];
  return slot.bytes ? write_state_memory(state->memory, slot.offset, data, slot.bytes) : DOCCC_OK;
}

}  // namespace entry
}  // namespace doccc
