/* Ends an endless call from another thread, and then uses its context again. */
#define _POSIX_C_SOURCE 200809L
#include <pthread.h>
#include <stdio.h>
#include <time.h>

#include "spin.h"

static spin_context *context;
static int has_returned;

static void *cancel_until_it_returns(void *unused) {
  const struct timespec pause = {0, 10000000};
  while (!__atomic_load_n(&has_returned, __ATOMIC_ACQUIRE)) {
    nanosleep(&pause, NULL);
    spin_cancel(context);
  }
  return unused;
}

static void spin(int64_t count) {
  static float x[3], wide[1 << 16], y[3], wide_y[1 << 16];
  const int64_t dims[] = {1};
  const void *inputs[] = {&count, x, wide};
  void *outputs[] = {y, wide_y};
  doccc_call call = DOCCC_CALL_INIT;
  call.dims = dims;
  call.host_memory = 1;
  const int status = spin_run(context, inputs, outputs, &call);
  if (status == DOCCC_OK) printf("%g\n", y[0]);
  if (status == DOCCC_CANCELLED) printf("%s\n", spin_last_error());
}

int main(void) {
  pthread_t thread;
  if (spin_create(&context, NULL) || pthread_create(&thread, NULL, cancel_until_it_returns, NULL)) return 1;
  spin(INT64_MAX);
  __atomic_store_n(&has_returned, 1, __ATOMIC_RELEASE);
  pthread_join(thread, NULL);
  spin_cancel(context); /* with no call under way */
  spin(5);
  spin_destroy(context);
  return spin_cancel(NULL) == DOCCC_INVALID_ARGUMENT ? 0 : 1;
}
