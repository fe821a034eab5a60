/* Links two builds of tests/support/layers.py, and calls both from several threads, as a server would.
 * Standard input holds the inputs of the largest batch, and then its outputs. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "first.h"
#include "second.h"

enum { BATCH = 200, WIDTH = 64, CALLERS = 4, LIVES = 3, CALLS = 6 };

static struct {
  float x[BATCH][WIDTH];
  int64_t at[BATCH];
  float y[BATCH][WIDTH];
  float picked[BATCH];
} given;

static void expect(int condition, const char *what) {
  if (condition) return;
  fprintf(stderr, "%s (first: %s; second: %s)\n", what, first_last_error(), second_last_error());
  exit(1);
}

/* Buffers have their exact sizes, so that a sanitizer sees any access past them. */
static void *copy_of(const void *data, size_t bytes) { return memcpy(malloc(bytes), data, bytes); }

static void call_both(first_context *first, second_context *second, int64_t batch, int is_bad) {
  const size_t y_bytes = batch * sizeof given.y[0], picked_bytes = batch * sizeof given.picked[0];
  float *x = copy_of(given.x, y_bytes);
  int64_t *at = copy_of(given.at, batch * sizeof *at);
  const void *inputs[] = {x, at};
  doccc_call call = DOCCC_CALL_INIT;
  call.dims = &batch;
  call.host_memory = 1;
  if (is_bad) at[batch - 1] = INT64_MAX;
  for (int is_second = 0; is_second < 2; ++is_second) {
    void *outputs[] = {malloc(y_bytes), malloc(picked_bytes)};
    const int status =
        is_second ? second_run(second, inputs, outputs, &call) : first_run(first, inputs, outputs, &call);
    if (is_bad) {
      const char *message = is_second ? second_last_error() : first_last_error();
      expect(status == DOCCC_INVALID_DATA && strstr(message, "index"), "a fault was not reported");
    } else {
      expect(status == DOCCC_OK, "a call failed");
      expect(!memcmp(outputs[0], given.y, y_bytes), "y is wrong");
      expect(!memcmp(outputs[1], given.picked, picked_bytes), "picked is wrong");
    }
    free(outputs[0]);
    free(outputs[1]);
  }
  free(x);
  free(at);
}

static void *serve(void *argument) {
  const int caller = *(const int *)argument;
  doccc_options options = DOCCC_OPTIONS_INIT;
  options.threads = 1 + caller;
  for (int life = 0; life < LIVES; ++life) {
    first_context *first = NULL;
    second_context *second = NULL;
    expect(!first_create(&first, &options) && !second_create(&second, &options), "no context was made");
    for (int n = 0; n < CALLS; ++n) call_both(first, second, BATCH - 37 * n - 3 * caller - life, n == 2);
    first_destroy(first);
    second_destroy(second);
  }
  return NULL;
}

int main(void) {
  pthread_t threads[CALLERS];
  int callers[CALLERS];
  expect(fread(&given, sizeof given, 1, stdin) == 1, "the data are missing");
  for (int i = 0; i < CALLERS; ++i) {
    callers[i] = i;
    expect(!pthread_create(&threads[i], NULL, serve, &callers[i]), "no thread was started");
  }
  for (int i = 0; i < CALLERS; ++i) pthread_join(threads[i], NULL);
  expect(!*first_last_error() && !*second_last_error(), "another thread's message came here");
  return 0;
}
