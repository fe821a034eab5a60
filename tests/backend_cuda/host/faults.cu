// Kernels that each break one rule of the hardware when `broken` is set, and keep it otherwise.
#include "doccc/device/hopper.cuh"
#include "doccc/device/wgmma.cuh"

using namespace doccc;

struct alignas(16) Four {
  float lanes[4];
};

struct Arguments {
  const float* input;  // 128 ones
  float* output;       // gets 128 ones
  int64_t broken;
};

// Each is launched as one cluster of two blocks, with 128 threads and 4,160 bytes of shared memory.
#define CASE(name)                                                                              \
  static void name##_case(const float*, float*, bool, int, float*, Barrier*);                   \
  DOCCC_KERNEL(name, Arguments, 128, 1) {                                                       \
    char* shared = shared_memory();                                                             \
    name##_case(arguments.input, arguments.output, arguments.broken, thread_index(),            \
                reinterpret_cast<float*>(shared), reinterpret_cast<Barrier*>(shared + 4096));   \
  }                                                                                             \
  static void name##_case(const float* input, float* output, bool broken, int t, float* shared, \
                          Barrier* barrier)

CASE(never_waits) {
  if (broken) return;
  wait_for_previous_kernel();
  output[t] = 1;
}

CASE(writes_before_its_wait) {
  if (!broken || t == 0) wait_for_previous_kernel();
  output[t] = 1;
}

CASE(reads_past_an_allocation) {
  wait_for_previous_kernel();
  output[t] = input[t + broken];
}

CASE(misaligned_vector) {
  wait_for_previous_kernel();
  const Four four = *reinterpret_cast<const Four*>(input + broken);
  output[t] = four.lanes[t % 4];
}

CASE(writes_past_shared_memory) {
  wait_for_previous_kernel();
  output[t] = shared[1039 + broken] = 1;
}

CASE(reads_far_past_shared_memory) {
  wait_for_previous_kernel();
  shared[t] = 1;
  output[t] = shared[t + 2000 * broken];
}

CASE(half_a_warp_shuffles) {
  wait_for_previous_kernel();
  output[t] = broken && t % 32 < 16 ? 1 : shuffle_xor(1, 4);
}

CASE(skips_sync_block) {
  wait_for_previous_kernel();
  shared[t] = 1;
  if (!broken) sync_block();
  output[t] = shared[127 - t];
}

CASE(waits_for_too_few_copies) {
  wait_for_previous_kernel();
  for (int group = 0; group < 2; group++) {
    copy_async<16>(shared + 512 * group + 4 * t, input, true);
    commit_copies();
  }
  wait_for_copies<1>();
  output[t] = shared[512 * broken + 4 * t];
}

// The blocks swap values. The barrier expects `bytes`, and 2,048 are sent.
static void exchange(float* output, int t, float* shared, Barrier* barrier, int bytes, bool syncs,
                     bool waits) {
  if (t == 0) {
    initialize(barrier, 1);
    arrive_expecting(barrier, bytes);
    publish_barriers();
  }
  syncs ? sync_cluster() : sync_block();
  const float ones[] = {1, 1, 1, 1};
  send(shared + 4 * t, barrier, 1 - block_index(), ones);
  if (waits) wait(barrier, 0);
  wait_for_previous_kernel();
  output[t] = shared[4 * t];
}

CASE(expects_too_many_bytes) { exchange(output, t, shared, barrier, 2048 + 16 * broken, true, true); }
CASE(sends_before_the_barrier_exists) { exchange(output, t, shared, barrier, 2048, !broken, true); }
CASE(ends_before_its_values_arrive) { exchange(output, t, shared, barrier, 2048, true, !broken); }

// One tile of 64 rows of 32 bytes is both factors.
static void square(float* output, int t, float* shared, int start, bool overwrites, bool waits) {
  for (int i = t; i < 1024; i += 128) shared[i] = 1;
  sync_block();
  const uint64_t tile = (shared_address(shared) + start) >> 4 | 1 << 16 | 16ull << 32 | 3ull << 62;
  float top[8] = {}, bottom[8] = {};
  begin_products();
  wgmma(tf32{}, top, bottom, tile, tile);
  commit_products();
  if (overwrites) shared[4 * t] = 2;
  if (waits) wait_for_products<0>();
  const float sum = top[t % 8];
  wait_for_products<0>();
  wait_for_previous_kernel();
  output[t] = sum / 8;
}

CASE(misaligned_tile) { square(output, t, shared, 128 * broken, false, true); }
CASE(overwrites_a_tile_in_use) { square(output, t, shared, 0, broken, true); }
CASE(reads_its_sums_early) { square(output, t, shared, 0, false, !broken); }
