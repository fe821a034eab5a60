// A back end small enough to check by eye. See toy.py for what it computes.
#include <stdlib.h>
#include <string.h>

#include "doccc/engine.h"

extern "C" const unsigned char toy_weights[];

namespace doccc {

struct Engine {
  doccc_options options;
  int busy;
};

int create_engine(Engine** engine, const doccc_options& options) {
  if (options.device > 1) return fail(DOCCC_UNSUPPORTED_DEVICE, "there is no GPU %d", options.device);
  *engine = static_cast<Engine*>(calloc(1, sizeof(Engine)));
  (*engine)->options = options;
  return DOCCC_OK;
}

int run_engine(Engine* engine, const Call& call) {
  if (__atomic_exchange_n(&engine->busy, 1, __ATOMIC_ACQUIRE)) {
    return fail(DOCCC_DEVICE_ERROR, "two calls shared a context");
  }
  const int64_t batch = call.dims[0];
  auto weights = reinterpret_cast<const float*>(toy_weights);
  auto x = static_cast<const float*>(call.inputs[0]);
  auto index = static_cast<const int64_t*>(call.inputs[1]);
  auto scaled = static_cast<float*>(call.outputs[0]);
  auto picked = static_cast<float*>(call.outputs[1]);

  int fault = 0;
  for (int64_t row = 0; row < batch; ++row) {
    for (int column = 0; column < 3; ++column) scaled[row * 3 + column] = x[row * 3 + column] * weights[column];
    if (index[row] < 0 || index[row] >= 3) {
      fault = DOCCC_FAULT_INDEX;
    } else {
      picked[row] = picked[batch + row] = weights[index[row]];
    }
  }
  const int64_t seen[] = {engine->options.threads,      engine->options.device,
                          int64_t(call.stream),         call.host_memory,
                          int64_t(call.inputs[0]),      int64_t(call.input_bytes[0]),
                          int64_t(call.output_bytes[1])};
  memcpy(call.outputs[2], seen, sizeof seen);
  __atomic_store_n(&engine->busy, 0, __ATOMIC_RELEASE);
  return report_fault(fault);
}

int synchronize_engine(Engine*) { return DOCCC_OK; }

void destroy_engine(Engine* engine) { free(engine); }

int peek_engine(Engine*, const Call&, const Peek&) { return fail(DOCCC_INVALID_ARGUMENT, "there is no arena"); }

int create_state_memory(Engine*, size_t, StateMemory**, char**) { return fail(DOCCC_INVALID_ARGUMENT, "no state"); }
int write_state_memory(StateMemory*, size_t, const void*, size_t) { return DOCCC_OK; }
int read_state_memory(StateMemory*, size_t, void*, size_t) { return DOCCC_OK; }
int copy_state_memory(StateMemory*, StateMemory*, const StateContents&) { return DOCCC_OK; }
void destroy_state_memory(StateMemory*) {}

int time_regions(Engine*, const Call& call, int repeats, double* seconds) {
  seconds[0] = repeats;
  seconds[1] = call.dims[0];
  return DOCCC_OK;
}

}  // namespace doccc
