/* Uses the states of compiled/test_state.py's decoder, whose dimensions are `past` and `new`. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libdecoder.h"

#define CHECK(test) ((test) ? (void)0 : (printf("line %d: %s\n", __LINE__, decoder_last_error()), exit(1)))

static float x[2 * 30 * 64], y[2 * 30 * 64];

static int step(decoder_context *context, decoder_state *state, int64_t past, int64_t count) {
  const int64_t dims[] = {past, count};
  const void *inputs[] = {x};
  void *outputs[] = {y};
  doccc_call call = DOCCC_CALL_INIT;
  call.dims = dims;
  call.state = state;
  call.host_memory = 1;
  return decoder_run(context, inputs, outputs, &call);
}

int main(void) {
  const doccc_signature *signature = decoder_signature();
  decoder_context *context;
  decoder_state *first, *second;
  int64_t length;
  float calls = 7;
  CHECK(signature->input_count == 1 && signature->output_count == 1 && signature->state_count == 3);
  CHECK(signature->state[0]->shape[1] == 70 && signature->state[0]->dims[1] == 0);
  CHECK(decoder_create(&context, NULL) == DOCCC_OK);
  CHECK(decoder_state_create(context, &first) == DOCCC_OK && decoder_state_create(context, &second) == DOCCC_OK);

  CHECK(step(context, NULL, -1, 1) == DOCCC_INVALID_ARGUMENT && strstr(decoder_last_error(), "has state"));
  CHECK(decoder_state_write(first, 2, &calls) == DOCCC_OK);
  CHECK(step(context, first, -1, 30) == DOCCC_OK);
  CHECK(step(context, first, 0, 1) == DOCCC_INVALID_ARGUMENT && strstr(decoder_last_error(), "state has 30"));
  CHECK(decoder_state_copy(second, first) == DOCCC_OK);
  CHECK(step(context, second, 30, 30) == DOCCC_OK);
  CHECK(step(context, second, -1, 1) == DOCCC_INVALID_ARGUMENT && strstr(decoder_last_error(), "is full"));
  decoder_destroy(context);

  CHECK(decoder_state_length(first, 1, &length) == DOCCC_OK && length == 30);
  CHECK(decoder_state_length(first, 2, &length) == DOCCC_INVALID_ARGUMENT);
  CHECK(decoder_state_read(second, 2, &calls) == DOCCC_OK && calls == 9);
  CHECK(decoder_state_read(second, 3, &calls) == DOCCC_INVALID_ARGUMENT);
  CHECK(decoder_state_reset(second) == DOCCC_OK);
  CHECK(decoder_state_length(second, 0, &length) == DOCCC_OK && length == 0);
  decoder_state_destroy(first);
  decoder_state_destroy(second);
  return 0;
}
