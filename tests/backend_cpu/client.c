/* Runs a model of fixed sizes from standard input to standard output, on the threads that it is told. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static size_t bytes_of(const doccc_tensor *tensor) {
  size_t bytes = tensor->element_bytes;
  for (int axis = 0; axis < tensor->rank; ++axis) bytes *= tensor->shape[axis];
  return bytes;
}

static void *inputs[256], *outputs[256];

int main(int count, char **arguments) {
  const doccc_signature *signature = model_signature();
  for (int i = 0; i < signature->input_count; ++i) {
    const size_t bytes = bytes_of(signature->inputs[i]);
    if (fread(inputs[i] = malloc(bytes), 1, bytes, stdin) != bytes) return 1;
  }
  for (int i = 0; i < signature->output_count; ++i) outputs[i] = malloc(bytes_of(signature->outputs[i]));

  /* One context for each argument, all alive together and called in turn. */
  model_context *contexts[8] = {0};
  int status = DOCCC_OK;
  for (int i = 1; i < count && status == DOCCC_OK; ++i) {
    doccc_options options = DOCCC_OPTIONS_INIT;
    options.threads = atoi(arguments[i]);
    status = model_create(&contexts[i], &options);
    for (int j = i; j >= 1 && status == DOCCC_OK; --j) {
      status = model_run(contexts[j], (const void *const *)inputs, outputs, NULL);
    }
  }
  for (int i = 1; i < count; ++i) model_destroy(contexts[i]);
  if (status != DOCCC_OK) {
    fprintf(stderr, "%s\n", model_last_error());
    return status;
  }
  for (int i = 0; i < signature->output_count; ++i) {
    fwrite(outputs[i], 1, bytes_of(signature->outputs[i]), stdout);
  }
  return 0;
}
