// The host's version of the back end's header of this name, which says what each function does.
#pragma once

#include "doccc/scalar.h"
#include "emulator.h"

#define DOCCC_KERNEL(name, Arguments, threads, blocks)                                                \
  static void name##_body(const Arguments& arguments);                                                \
  static void name##_entry(const void* bytes) { name##_body(*static_cast<const Arguments*>(bytes)); } \
  extern "C" __attribute__((visibility("default")))                                                   \
  const emulator::Kernel name = {name##_entry, sizeof(Arguments), threads};                           \
  static void name##_body(const Arguments& arguments)

#define DOCCC_LIMITED_KERNEL(name, Arguments, threads, registers)                      \
  static_assert((threads + 127) / 128 * 128 * ((registers + 7) / 8 * 8) <= 64 * 1024); \
  DOCCC_KERNEL(name, Arguments, threads, 1)

namespace doccc {

constexpr emulator::Factor factor_of(f16) { return emulator::Factor::kF16; }
constexpr emulator::Factor factor_of(bf16) { return emulator::Factor::kBF16; }
constexpr emulator::Factor factor_of(tf32) { return emulator::Factor::kTF32; }
constexpr emulator::Factor factor_of(e4m3) { return emulator::Factor::kE4M3; }

template <class Left, class Right>
struct Bytes {};

constexpr emulator::Factor factor_of(Bytes<uint8_t, uint8_t>) { return emulator::Factor::kU8ByU8; }
constexpr emulator::Factor factor_of(Bytes<uint8_t, int8_t>) { return emulator::Factor::kU8ByI8; }
constexpr emulator::Factor factor_of(Bytes<int8_t, uint8_t>) { return emulator::Factor::kI8ByU8; }
constexpr emulator::Factor factor_of(Bytes<int8_t, int8_t>) { return emulator::Factor::kI8ByI8; }

template <class T>
struct Accumulator {
  using type = float;
};
template <class Left, class Right>
struct Accumulator<Bytes<Left, Right>> {
  using type = int32_t;
};
template <class T>
using SumOf = typename Accumulator<T>::type;

inline int thread_index() { return emulator::here->thread; }
inline int block_index() { return emulator::here->block; }
inline int block_count() { return emulator::here->blocks; }
inline char* shared_memory() { return emulator::here->shared; }
inline uint32_t shared_address(const void* pointer) { return emulator::shared_address(pointer); }
inline void sync_block() { emulator::sync_block(); }
inline uint32_t shuffle_xor(uint32_t value, int mask) { return emulator::shuffle_xor(value, mask); }
inline uint32_t shuffle(uint32_t value, int lane) { return shuffle_xor(value, lane ^ thread_index() % 32); }
inline uint32_t ballot(bool vote) { return emulator::ballot(vote); }
inline int count_bits(uint32_t bits) { return __builtin_popcount(bits); }
inline int warp_uniform(int value) { return emulator::warp_uniform(value); }
inline void launch_next_kernel() { emulator::launch_next_kernel(); }
inline void wait_for_previous_kernel() { emulator::wait_for_previous_kernel(); }
inline void commit_copies() { emulator::commit_copies(); }

// No other fiber runs between the two steps.
inline uint32_t add_to_counter(uint32_t* counter, uint32_t value) { return (*counter += value) - value; }

template <class T>
void reduce_add(T* to, T value) {
  *to += value;
}

template <class T>
void reduce_max(T* to, T value) {
  if (value > *to) *to = value;
}

template <class T>
void reduce_min(T* to, T value) {
  if (value < *to) *to = value;
}

inline void publish(uint32_t* word, uint32_t value) { *word = value; }
inline void publish(uint64_t* word, uint64_t value) { *word = value; }
inline uint32_t load_published(const uint32_t* word) { return *word; }
inline uint64_t load_published(const uint64_t* word) { return *word; }
inline void await_other_blocks() { emulator::await_other_blocks(); }

template <int BYTES>
void copy_async(void* to, const void* from, bool wanted) {
  emulator::copy_async(to, from, BYTES, wanted);
}

inline void load_around_l1(uint32_t (&words)[4], const void* from) {
  if (uintptr_t(from) % 16 != 0) __builtin_trap();
  __builtin_memcpy(words, from, sizeof(words));
}

inline void prefetch_to_l2(const void* start, uint32_t bytes) {
  if ((uintptr_t(start) | bytes) % 16 != 0) __builtin_trap();
}

// It reads the address, so that one outside the device's memory shows.
template <int PENDING>
void wait_for_copies() {
  emulator::wait_for_copies(PENDING);
}

template <bool TRANSPOSED>
void load_matrices(uint32_t (&m)[4], const void* row) {
  emulator::load_matrices(m, row, TRANSPOSED);
}

template <class T>
void mma(T type, SumOf<T>* top, SumOf<T>* bottom, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma(factor_of(type), top, bottom, a, b0, b1);
}

inline void mma(double* top, double* bottom, const double (&a)[4], double b0, double b1) {
  emulator::mma(top, bottom, a, b0, b1);
}

inline float widen(f16 x) { return emulator::widen_half(x.bits); }

inline uint32_t narrow_pair(f16, float low, float high) {
  return emulator::narrow_to_half(low) | uint32_t(emulator::narrow_to_half(high)) << 16;
}

inline uint32_t narrow_pair(bf16, float low, float high) {
  return emulator::round_bits(low, 16) >> 16 | emulator::round_bits(high, 16);
}

inline uint32_t fma_pairs(f16 type, uint32_t a, uint32_t b, uint32_t c) {
  auto half = [](uint32_t pair, int n) { return emulator::widen_half(uint16_t(pair >> 16 * n)); };
  return narrow_pair(type, half(a, 0) * half(b, 0) + half(c, 0), half(a, 1) * half(b, 1) + half(c, 1));
}

inline uint32_t fma_pairs(bf16 type, uint32_t a, uint32_t b, uint32_t c) {
  auto half = [](uint32_t pair, int n) { return __builtin_bit_cast(float, pair >> 16 * n << 16); };
  return narrow_pair(type, half(a, 0) * half(b, 0) + half(c, 0), half(a, 1) * half(b, 1) + half(c, 1));
}

inline uint32_t mask_and_set(uint32_t bits, uint32_t mask, uint32_t set) { return (bits & mask) | set; }

inline uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (int n = 0; n < 4; n++) result |= uint32_t(bytes >> 8 * (choice >> 4 * n & 7) & 0xff) << 8 * n;
  return result;
}

inline e4m3 nearest_e4m3(float x) { return to_e4m3(x); }

template <class T>
T nearest_byte(T, float x) {
  const float lowest = is_signed<T> ? INT8_MIN : 0;
  return x != x ? 0 : T(::fminf(::fmaxf(::rintf(x), lowest), lowest + 255));
}

template <class T>
uint32_t nearest_bytes(const float* x) {
  uint32_t word = 0;
  for (int n = 0; n < 4; n++) word |= uint32_t(uint8_t(nearest_byte(T{}, x[n]))) << 8 * n;
  return word;
}

inline uint32_t round_to_tf32(float x) { return emulator::round_bits(x, 13, __CUDA_ARCH__ >= 900); }

// The GPU puts -0 below +0.
inline float maximum(float a, float b) { return a > b || a != a || (a == b && __builtin_signbit(b)) ? a : b; }
inline float minimum(float a, float b) { return a < b || a != a || (a == b && __builtin_signbit(a)) ? a : b; }

// These are about as coarse as the instructions that they stand for.
inline float flushed(float x) { return ::fabsf(x) < 0x1p-126f ? ::copysignf(0, x) : x; }
inline float coarse(float x, int dropped) {
  return __builtin_bit_cast(float, emulator::round_bits(x, dropped));
}
inline float approximate_exp2(float x) { return flushed(coarse(::exp2f(x), 1)); }
inline float approximate_reciprocal(float x) { return flushed(1 / flushed(x)); }
inline float approximate_tanh(float x) { return coarse(::tanhf(x), 12); }

}  // namespace doccc
