/* Links two toy libraries, and holds them to what their headers promise. */
#include <stdio.h>
#include <string.h>

#include "first.h"
#include "second.h"

static int failures;

#define EXPECT(condition) \
  if (!(condition)) failures += printf("line %d: %s\n", __LINE__, first_last_error()) > 0
#define REFUSED(call, text) EXPECT((call) == DOCCC_INVALID_ARGUMENT && strstr(first_last_error(), text))

static float x[2][3] = {{1, 2, 3}, {4, 5, 6}}, scaled[2][3], picked[4];
static int64_t choice[2] = {2, 0}, seen[7], batch = 2;
static const void *inputs[] = {x, choice};
static void *outputs[] = {scaled, picked, seen};

static void check_signature(void) {
  const doccc_signature *signature = first_signature();
  const doccc_tensor *input = signature->inputs[0], *output = signature->outputs[1];
  int64_t shape[1], too_many = 65537;
  EXPECT(signature->abi_version == DOCCC_ABI_VERSION && !strcmp(signature->target, "cpu"));
  EXPECT(signature->dim_count == 1 && signature->input_count == 2 && signature->output_count == 3);
  EXPECT(!strcmp(signature->dims[0]->name, "batch") && signature->dims[0]->max == 65536);
  EXPECT(!strcmp(input->name, "x") && input->dtype == DOCCC_FLOAT32 && input->element_bytes == 4);
  EXPECT(input->rank == 2 && input->shape[0] == -1 && input->dims[0] == 0 && input->shape[1] == 3);
  EXPECT(output->shape[0] == -1 && output->dims[0] == -1);
  EXPECT(first_output_shape(&batch, 1, shape) == DOCCC_OK && shape[0] == 4);
  REFUSED(first_output_shape(&batch, 3, shape), "no output 3");
  REFUSED(first_output_shape(&too_many, 1, shape), "'batch' is 65537");
}

static void check_options(void) {
  first_context *context;
  struct {
    doccc_options known;
    int64_t later;
  } longer = {DOCCC_OPTIONS_INIT, 1};
  longer.known.size = sizeof longer;
  REFUSED(first_create(&context, &longer.known), "newer");
  longer.later = 0;
  EXPECT(first_create(&context, &longer.known) == DOCCC_OK);
  first_destroy(context);
  longer.known.device = 2;
  EXPECT(first_create(&context, &longer.known) == DOCCC_UNSUPPORTED_DEVICE && context == NULL);
  longer.known.size = 0;
  REFUSED(first_create(&context, &longer.known), "size is 0");
  REFUSED(first_create(NULL, NULL), "NULL");
  first_destroy(NULL);
}

static void check_refusals(first_context *context, doccc_call *call) {
  const void *absent[] = {x, NULL}, *misaligned[] = {(char *)x + 1, choice};
  void *on_input[] = {scaled, &x[0][2], seen}, *on_output[] = {scaled, &scaled[0][2], seen};
  REFUSED(first_run(NULL, inputs, outputs, call), "context is NULL");
  REFUSED(first_run(context, NULL, outputs, call), "inputs is NULL");
  REFUSED(first_run(context, inputs, outputs, NULL), "dimension 'batch'");
  REFUSED(first_run(context, absent, outputs, call), "input 'index' is NULL");
  REFUSED(first_run(context, misaligned, outputs, call), "'x' is not aligned");
  REFUSED(first_run(context, inputs, on_input, call), "'picked' overlaps input 'x'");
  REFUSED(first_run(context, inputs, on_output, call), "'picked' overlaps output 'scaled'");
  choice[1] = 3;
  EXPECT(first_run(context, inputs, outputs, call) == DOCCC_INVALID_DATA);
  choice[1] = 0;
}

int main(void) {
  first_context *first;
  second_context *second;
  int64_t shape[1] = {0};
  int64_t *shapes[] = {NULL, shape, NULL};
  doccc_call call = DOCCC_CALL_INIT;
  call.dims = &batch;
  call.output_shapes = shapes;

  check_signature();
  check_options();
  EXPECT(first_create(&first, NULL) == DOCCC_OK && second_create(&second, NULL) == DOCCC_OK);
  check_refusals(first, &call);
  EXPECT(second_last_error()[0] == '\0');

  EXPECT(first_run(first, inputs, outputs, &call) == DOCCC_OK && first_synchronize(first) == DOCCC_OK);
  printf("%g %g %d\n", scaled[1][2], picked[2], (int)shape[0]);
  EXPECT(second_run(second, inputs, outputs, &call) == DOCCC_OK);
  printf("%g %g %d\n", scaled[1][2], picked[2], (int)shape[0]);
  first_destroy(first);
  second_destroy(second);
  return failures;
}
