// The C ABI's states: what a model keeps from call to call. Only entry.h includes this.
//
// A state is one block of the engine's memory, and the lengths of the caches in it. All of a library's
// functions share it. To an engine, the tensors that a function uses are inputs, which follow the caller's own.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "doccc/engine.h"

namespace doccc {

// Defined by the entry unit.
extern const int state_count;
extern const StateSlot state_slots[];
extern const size_t state_bytes;

struct State {
  const StateSlot* owner;  // tells it from another library's
  StateMemory* memory;
  char* start;
  int64_t* lengths;  // for each tensor, though only the caches' are used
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
    if (state->owner != state_slots) return fail(DOCCC_INVALID_ARGUMENT, "the state is another library's");
    if (__atomic_exchange_n(&state->is_busy, true, __ATOMIC_ACQUIRE)) {
      return fail(DOCCC_INVALID_ARGUMENT, "the state is in use: it serves one call at a time");
    }
    state_ = state;
    return DOCCC_OK;
  }

 private:
  const State* state_ = nullptr;
};

static int reset_state(State* state) {
  StateInUse use;
  if (int status = use.take(state)) return status;
  for (const StateSlot* slot = state_slots; slot < state_slots + state_count; ++slot) {
    if (slot->grows || slot->bytes == 0) continue;
    if (int status = write_state_memory(state->memory, slot->offset, slot->initial, slot->bytes)) return status;
  }
  memset(state->lengths, 0, state_count * sizeof(int64_t));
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
  auto state = static_cast<State*>(calloc(1, sizeof(State) + state_count * sizeof(int64_t)));
  if (!state) return fail(DOCCC_OUT_OF_MEMORY, "no memory is left for a state");
  state->owner = state_slots;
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
  const StateContents contents = {state_bytes, state_count, state_slots, from->lengths};
  if (int status = copy_state_memory(to->memory, from->memory, contents)) return status;
  memcpy(to->lengths, from->lengths, state_count * sizeof(int64_t));
  return DOCCC_OK;
}

static int check_state_tensor(int tensor) {
  if (tensor >= 0 && tensor < state_count) return DOCCC_OK;
  return fail(DOCCC_INVALID_ARGUMENT, "there is no state tensor %d: the model has %d", tensor, state_count);
}

static int check_state_tensor(int tensor, const void* data) {
  if (int status = check_state_tensor(tensor)) return status;
  return data || state_slots[tensor].bytes == 0 ? DOCCC_OK : missing("the tensor's data");
}

static int state_length(const State* state, int tensor, int64_t* length) {
  StateInUse use;
  if (int status = use.take(state)) return status;
  if (int status = check_state_tensor(tensor)) return status;
  if (!state_slots[tensor].grows) return fail(DOCCC_INVALID_ARGUMENT, "state tensor %d is no cache", tensor);
  if (!length) return missing("the place for the length");
  *length = state->lengths[tensor];
  return DOCCC_OK;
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
