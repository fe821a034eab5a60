/* Calls the functions of compiled/test_functions.py's translator. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "libtranslator.h"

#define CHECK(test) ((test) ? (void)0 : (printf("line %d: %s\n", __LINE__, translator_last_error()), exit(1)))

static float x[5 * 32], y[5 * 32];

static int run(translator_context *context, const doccc_signature *function, translator_state *state,
               const int64_t *dims) {
  const void *inputs[] = {x};
  void *outputs[] = {y};
  doccc_call call = DOCCC_CALL_INIT;
  call.function = function;
  call.dims = dims;
  call.state = state;
  call.host_memory = 1;
  return translator_run(context, inputs, outputs, &call);
}

int main(void) {
  const doccc_signature *encode = translator_function("encode"), *decode = translator_function("decode");
  const doccc_signature *project = translator_function("project"), foreign = *decode;
  const int64_t five[] = {5}, from_state[] = {-1, -1};
  translator_context *context;
  translator_state *state;
  int64_t length, shape[2];
  CHECK(encode == translator_signature() && encode->function_count == 3 && encode->functions[1] == decode);
  CHECK(strcmp(decode->name, "decode") == 0 && decode->state_count == 2 && encode->output_count == 0);
  CHECK(!translator_function("absent") && strstr(translator_last_error(), "no function 'absent'"));
  CHECK(translator_function_output_shape(project, five, 0, shape) == DOCCC_OK && shape[0] == 5);
  CHECK(translator_create(&context, NULL) == DOCCC_OK && translator_state_create(context, &state) == DOCCC_OK);

  CHECK(run(context, project, NULL, five) == DOCCC_OK);
  CHECK(run(context, &foreign, state, from_state) == DOCCC_INVALID_ARGUMENT);
  CHECK(run(context, decode, state, from_state) && strstr(translator_last_error(), "function that fills it"));
  CHECK(run(context, NULL, state, five) == DOCCC_OK);
  CHECK(run(context, decode, state, from_state) == DOCCC_OK && run(context, decode, state, from_state) == DOCCC_OK);
  CHECK(translator_state_length(state, 0, &length) == DOCCC_OK && length == 5);
  CHECK(translator_state_length(state, 1, &length) == DOCCC_OK && length == 2);
  translator_state_destroy(state);
  translator_destroy(context);
  return 0;
}
