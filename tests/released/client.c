/* A program for the first release's header. It runs a batch of two from standard input to standard output. */
#include <stdio.h>

#include "cpu.h"

static float image[2][32][12][12], y[2][36][24];
static int64_t label[2];

int main(void) {
  const void *inputs[] = {image, label};
  void *outputs[] = {y};
  int64_t batch = 2, shape[3] = {0}, *shapes[] = {shape};
  if (fread(image, sizeof image, 1, stdin) != 1 || fread(label, sizeof label, 1, stdin) != 1) return 1;

  const doccc_signature *signature = cpu_signature();
  if (signature->input_count != 2 || signature->outputs[0]->shape[2] != 24) return 2;
  if (cpu_output_shape(&batch, 0, shape) || shape[0] != batch) return 3;

  doccc_options options = DOCCC_OPTIONS_INIT;
  options.threads = 1;
  doccc_call call = DOCCC_CALL_INIT;
  call.dims = &batch;
  call.output_shapes = shapes;
  cpu_context *context;
  if (cpu_create(&context, &options) || cpu_run(context, inputs, outputs, &call) || cpu_synchronize(context)) {
    fprintf(stderr, "%s\n", cpu_last_error());
    return 4;
  }
  cpu_destroy(context);
  return fwrite(y, sizeof y, 1, stdout) != 1;
}
