/* Generates from token ids with a language model's library, and prints the new ids.
 *
 *     doccc compile hf:HuggingFaceTB/SmolLM2-135M-Instruct -o chat.so
 *     cc generate.c -I. chat.so -Wl,-rpath,'$ORIGIN' -o generate
 *     ./generate 16 2 504 3575 282 4649 314
 *
 * The arguments are the most tokens to generate, the token that ends a text, and then the prompt.
 */
#include <stdio.h>
#include <stdlib.h>

#include "chat.h"

static chat_context *context;
static chat_state *state;

static void check(int status) {
  if (status == DOCCC_OK) return;
  fprintf(stderr, "%s\n", chat_last_error());
  exit(1);
}

static int64_t number(const char *text) {
  char *end;
  const int64_t value = strtoll(text, &end, 10);
  if (end != text && !*end) return value;
  fprintf(stderr, "'%s' is not a whole number; give the prompt as token ids\n", text);
  exit(2);
}

static void run(const char *function, const int64_t *dims, const void *input, void *output) {
  doccc_call call = DOCCC_CALL_INIT;
  call.function = chat_function(function);
  call.dims = dims;
  call.state = state;
  call.host_memory = 1; /* so that this also runs a CUDA library */
  check(chat_run(context, &input, &output, &call));
}

/* Adds tokens to the cache, and writes the logits of the last. */
static void decode(const int64_t *tokens, int64_t count, float *logits) {
  const int64_t dims[] = {count, -1}; /* `tokens` and `past`, which the state knows */
  run("decode", dims, tokens, logits);
}

int main(int argc, char **argv) {
  if (argc < 4) {
    fprintf(stderr, "usage: %s MOST_TOKENS END_TOKEN PROMPT_TOKEN...\n", argv[0]);
    return 2;
  }
  const int64_t most = number(argv[1]), end_token = number(argv[2]), length = argc - 3;
  const doccc_signature *signature = chat_function("decode");
  const int64_t vocabulary = signature->outputs[0]->shape[1];
  const int64_t room = signature->dims[1]->max + 1 - length; /* what the prompt leaves of the context */

  int64_t *prompt = malloc(length * sizeof *prompt);
  float *logits = malloc(vocabulary * sizeof *logits);
  if (!prompt || !logits) return 1;
  for (int64_t i = 0; i < length; ++i) prompt[i] = number(argv[i + 3]);

  check(chat_create(&context, NULL));
  check(chat_state_create(context, &state));
  decode(prompt, length, logits);
  for (int64_t count = 0; count < most && count < room; ++count) {
    int64_t token;
    run("greedy", NULL, logits, &token);
    printf("%lld\n", (long long)token);
    if (token == end_token) break;
    decode(&token, 1, logits);
  }

  chat_state_destroy(state);
  chat_destroy(context);
  free(logits);
  free(prompt);
  return 0;
}
