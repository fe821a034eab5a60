// What kernels compiled for the host call in the stand-in driver, which runs each thread as a fiber.
#pragma once

#include <stddef.h>
#include <stdint.h>

#pragma GCC visibility push(default)

namespace emulator {

// A module exports one of these under each kernel's name.
struct Kernel {
  void (*entry)(const void* arguments);
  size_t argument_bytes;
  int most_threads;
};

struct Place {
  int thread;
  int block;
  int blocks;
  char* shared;
};

extern const Place* here;  // of the running fiber

// Sums are floats, but for bytes, whose sums are 32-bit integers.
enum class Factor { kF16, kBF16, kTF32, kE4M3, kU8ByU8, kU8ByI8, kI8ByU8, kI8ByI8 };

uint32_t shared_address(const void* pointer);
void sync_block();
void sync_cluster();
void launch_next_kernel();
void wait_for_previous_kernel();
void await_other_blocks();

uint32_t shuffle_xor(uint32_t value, int mask);
uint32_t ballot(bool vote);
int warp_uniform(int value);
void load_matrices(uint32_t* fragments, const void* row, bool transposed);
void mma(Factor factor, void* top, void* bottom, const uint32_t* a, uint32_t b0, uint32_t b1);
void mma(double* top, double* bottom, const double* a, double b0, double b1);

void begin_products();
void wgmma(Factor factor, int columns, void* top, void* bottom, uint64_t a, uint64_t b, bool m_major,
           bool n_major);
void wgmma_from_registers(Factor factor, int columns, float* top, float* bottom, const uint32_t* a,
                          uint64_t b);
void commit_products();
void wait_for_products(int pending);

void copy_async(void* to, const void* from, int bytes, bool wanted);
void commit_copies();
void wait_for_copies(int pending);

void initialize(void* barrier, int arrivals);
void publish_barriers();
void arrive(void* barrier, int expected_bytes);
void wait(void* barrier, int parity);

void copy_bytes(const void* to, const void* from, int bytes, void* barrier);
void copy_box(void* to, const void* map, void* barrier, const int* coordinates, int rank);
void copy_windows(void* to, const void* map, void* barrier, const int* coordinates);
void send(void* to, void* barrier, int rank, const float* values);

float widen_half(uint16_t bits);
uint16_t narrow_to_half(float x);

// `x` rounded to nearest with its lowest `dropped` bits zero. A NaN stays one.
inline uint32_t round_bits(float x, int dropped, bool ties_to_even = true) {
  const uint32_t bits = __builtin_bit_cast(uint32_t, x), half = 1u << (dropped - 1);
  const uint32_t rounded = x != x ? 0x7FFFFFFF : bits + half - (ties_to_even && !(bits >> dropped & 1));
  return rounded >> dropped << dropped;
}

}  // namespace emulator

#pragma GCC visibility pop
