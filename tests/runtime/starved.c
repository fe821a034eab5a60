/* Loads a build of tests/support/layers.py, takes all the memory that there is, and gives it back little by little.
 * Prints the status and the message of each attempt at a call, until one works. */
#define _POSIX_C_SOURCE 200809L
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "layers.h"

#define FUNCTION(name) ((__typeof__(&name))dlsym(library, #name))

static float x[200][64], y[200][64], picked[200];
static int64_t at[200], batch = 200;
static char output_buffer[BUFSIZ];

static int attempt(void *library) {
  const void *inputs[] = {x, at};
  void *outputs[] = {y, picked};
  doccc_options options = DOCCC_OPTIONS_INIT;
  doccc_call call = DOCCC_CALL_INIT;
  layers_context *context;
  options.threads = 3;
  call.dims = &batch;
  int status = FUNCTION(layers_create)(&context, &options);
  if (status == DOCCC_OK) status = FUNCTION(layers_run)(context, inputs, outputs, &call);
  printf("%d %s\n", status, status ? FUNCTION(layers_last_error)() : "");
  FUNCTION(layers_destroy)(context);
  return status;
}

static void limit_memory(rlim_t bytes) {
  struct rlimit limit;
  getrlimit(RLIMIT_AS, &limit);
  limit.rlim_cur = bytes;
  if (setrlimit(RLIMIT_AS, &limit)) exit(1);
}

int main(int count, char **arguments) {
  void *library = count > 1 ? dlopen(arguments[1], RTLD_NOW) : NULL, *volatile spare = malloc(1 << 14);
  if (!library) return 1;
  setvbuf(stdout, output_buffer, _IOLBF, sizeof output_buffer);
  limit_memory(0);
  for (size_t bytes = 1 << 12; bytes > 0; bytes -= 8) {
    for (void *volatile taken; (taken = malloc(bytes));) continue;
  }
  attempt(library);
  free(spare);
  for (rlim_t bytes = 0; attempt(library) != DOCCC_OK; bytes += 1 << 20) {
    if (bytes > 1 << 30) return 1;
    limit_memory(bytes);
  }
  return 0;
}
