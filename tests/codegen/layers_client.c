/* Reads a batch's inputs from standard input, and writes the model's outputs to standard output. */
#include <stdio.h>
#include <stdlib.h>

#include "layers.h"

static size_t bytes_of(const doccc_tensor *tensor, int64_t batch) {
  size_t bytes = tensor->element_bytes;
  for (int axis = 0; axis < tensor->rank; ++axis)
    bytes *= tensor->shape[axis] < 0 ? batch : tensor->shape[axis];
  return bytes;
}

int main(int count, char **arguments) {
  const doccc_signature *signature = layers_signature();
  const int64_t batch = count > 1 ? atoi(arguments[1]) : 1;
  const void *inputs[2];
  void *outputs[2];
  for (int i = 0; i < 2; ++i) {
    const size_t bytes = bytes_of(signature->inputs[i], batch);
    void *input = malloc(bytes);
    if (fread(input, 1, bytes, stdin) != bytes) return 1;
    inputs[i] = input;
    outputs[i] = malloc(bytes_of(signature->outputs[i], batch));
  }

  layers_context *context;
  doccc_call call = DOCCC_CALL_INIT;
  call.dims = &batch;
  call.host_memory = 1;
  if (layers_create(&context, NULL) != DOCCC_OK || layers_run(context, inputs, outputs, &call) != DOCCC_OK) {
    fprintf(stderr, "%s\n", layers_last_error());
    return 1;
  }
  layers_destroy(context);
  for (int i = 0; i < 2; ++i) fwrite(outputs[i], 1, bytes_of(signature->outputs[i], batch), stdout);
  return 0;
}
