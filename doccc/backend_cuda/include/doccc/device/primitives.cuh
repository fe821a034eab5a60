// The hardware that every supported GPU has. With hopper.cuh and wgmma.cuh, this is all the inline PTX and
// all the CUDA built-ins that kernels use: the tests swap these three files for host versions.
#pragma once

#include "doccc/constants.h"
#include "doccc/scalar.h"

#define DOCCC_KERNEL(name, Arguments, threads, blocks)          \
  extern "C" __global__ void __launch_bounds__(threads, blocks) \
      name(const __grid_constant__ Arguments arguments)

// nvcc refuses a register limit beside launch bounds, so `registers` must itself leave room for the threads.
#define DOCCC_LIMITED_KERNEL(name, Arguments, threads, registers) \
  extern "C" __global__ void __maxnreg__(registers) name(const __grid_constant__ Arguments arguments)

namespace doccc {

DOCCC_INLINE int thread_index() { return threadIdx.x; }
DOCCC_INLINE int block_index() { return blockIdx.x; }
DOCCC_INLINE int block_count() { return gridDim.x; }

DOCCC_INLINE char* shared_memory() {
  extern __shared__ __align__(kSharedTileAlignment) char memory[];
  return memory;
}

DOCCC_INLINE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

DOCCC_INLINE void sync_block() { __syncthreads(); }

// The value that lane `lane ^ mask` passes. The whole warp takes part.
DOCCC_INLINE uint32_t shuffle_xor(uint32_t value, int mask) { return __shfl_xor_sync(~0u, value, mask); }

// The value that `lane` passes. The whole warp takes part.
DOCCC_INLINE uint32_t shuffle(uint32_t value, int lane) { return __shfl_sync(~0u, value, lane); }

// A bit for each lane that passes true. The whole warp takes part.
DOCCC_INLINE uint32_t ballot(bool vote) { return __ballot_sync(~0u, vote); }

DOCCC_INLINE int count_bits(uint32_t bits) { return __popc(bits); }

// Adds to a counter in shared or global memory, and gives what it held.
DOCCC_INLINE uint32_t add_to_counter(uint32_t* counter, uint32_t value) { return atomicAdd(counter, value); }

// CUDA spells its 64-bit atomics for `long long`, which is not the type of int64_t.
template <class T>
struct Atomic {
  using Word = T;
};
template <>
struct Atomic<int64_t> {
  using Word = long long;
};
template <>
struct Atomic<uint64_t> {
  using Word = unsigned long long;
};

// Atomic updates of integers in global memory, for which the thread does not wait.
template <class T, class Word = typename Atomic<T>::Word>
DOCCC_INLINE void reduce_add(T* to, T value) {
  atomicAdd(reinterpret_cast<Word*>(to), Word(value));
}

template <class T, class Word = typename Atomic<T>::Word>
DOCCC_INLINE void reduce_max(T* to, T value) {
  atomicMax(reinterpret_cast<Word*>(to), Word(value));
}

template <class T, class Word = typename Atomic<T>::Word>
DOCCC_INLINE void reduce_min(T* to, T value) {
  atomicMin(reinterpret_cast<Word*>(to), Word(value));
}

// A word of global memory that blocks of one kernel share. These go around L1, and order no other access.
DOCCC_INLINE void publish(uint32_t* word, uint32_t value) {
  asm volatile("st.relaxed.gpu.u32 [%0], %1;" ::"l"(word), "r"(value) : "memory");
}

DOCCC_INLINE void publish(uint64_t* word, uint64_t value) {
  asm volatile("st.relaxed.gpu.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

DOCCC_INLINE uint32_t load_published(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.relaxed.gpu.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

DOCCC_INLINE uint64_t load_published(const uint64_t* word) {
  uint64_t value;
  asm volatile("ld.relaxed.gpu.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

// Comes between two looks at words that a running block has yet to publish.
DOCCC_INLINE void await_other_blocks() { __nanosleep(20); }

// A value that is the same across the warp, in a way that the compiler can see.
DOCCC_INLINE int warp_uniform(int value) { return __shfl_sync(~0u, value, 0); }

// Lets the next kernel start, once every block has called this or ended.
DOCCC_INLINE void launch_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Until this returns, the kernel before may be running: read only constants, and write nothing global.
DOCCC_INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Starts to copy 4, 8 or 16 bytes to shared memory, or to write zeros there if `wanted` is false.
template <int BYTES>
DOCCC_INLINE void copy_async(void* to, const void* from, bool wanted) {
  const uint32_t address = shared_address(to), count = wanted ? BYTES : 0;
  if constexpr (BYTES == 16) {  // only these can go around L1
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(count)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(from), "n"(BYTES),
                 "r"(count)
                 : "memory");
  }
}

// Loads 16 bytes that this multiprocessor will not need again, so they take no room in L1.
DOCCC_INLINE void load_around_l1(uint32_t (&words)[4], const void* from) {
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "l"(from));
}

// Starts to bring a multiple of 16 bytes into L2. Before Hopper it does nothing.
DOCCC_INLINE void prefetch_to_l2(const void* start, uint32_t bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
#endif
}

DOCCC_INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
DOCCC_INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Four matrices of 8 rows of 16 bytes. Lane l names row l % 8 of matrix l / 8.
template <bool TRANSPOSED>
DOCCC_INLINE void load_matrices(uint32_t (&m)[4], const void* row) {
  if constexpr (TRANSPOSED) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// Adds the product of 16 rows and 8 columns, over 32 bytes of depth. `top` and `bottom` are this lane's two
// sums in row lane / 4, and in the row eight further down.
#define DOCCC_MMA(T, instruction)                                                                          \
  DOCCC_INLINE void mma(T, float* top, float* bottom, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {  \
    asm("mma.sync.aligned." instruction " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
        : "+f"(top[0]), "+f"(top[1]), "+f"(bottom[0]), "+f"(bottom[1])                                     \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                                   \
  }

DOCCC_MMA(f16, "m16n8k16.row.col.f32.f16.f16.f32")
DOCCC_MMA(bf16, "m16n8k16.row.col.f32.bf16.bf16.f32")
DOCCC_MMA(tf32, "m16n8k8.row.col.f32.tf32.tf32.f32")

#undef DOCCC_MMA

// Stands for the factors' types where they are bytes, since each may have a sign or not.
template <class Left, class Right>
struct Bytes {};

#define DOCCC_MMA_BYTES(Left, Right, types)                                                        \
  DOCCC_INLINE void mma(Bytes<Left, Right>, int32_t* top, int32_t* bottom, const uint32_t (&a)[4], \
                        uint32_t b0, uint32_t b1) {                                                \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." types                                             \
        ".s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
        : "+r"(top[0]), "+r"(top[1]), "+r"(bottom[0]), "+r"(bottom[1])                             \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));                           \
  }

DOCCC_MMA_BYTES(uint8_t, uint8_t, "u8.u8")
DOCCC_MMA_BYTES(uint8_t, int8_t, "u8.s8")
DOCCC_MMA_BYTES(int8_t, uint8_t, "s8.u8")
DOCCC_MMA_BYTES(int8_t, int8_t, "s8.s8")

#undef DOCCC_MMA_BYTES

// The same in float64, over eight depths. Before Hopper an instruction takes eight rows and four depths.
DOCCC_INLINE void mma(double* top, double* bottom, const double (&a)[4], double b0, double b1) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(top[0]), "+d"(top[1]), "+d"(bottom[0]), "+d"(bottom[1])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b0), "d"(b1));
#else
#pragma unroll
  for (int part = 0; part < 4; part++) {
    double* accumulator = part % 2 ? bottom : top;
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(accumulator[0]), "+d"(accumulator[1])
        : "d"(a[part]), "d"(part < 2 ? b0 : b1));
  }
#endif
}

DOCCC_INLINE float widen(f16 x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

// Two floats rounded to nearest, `low` in the lower half.
DOCCC_INLINE uint32_t narrow_pair(f16, float low, float high) {
  uint32_t result;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

DOCCC_INLINE uint32_t narrow_pair(bf16, float low, float high) {
  uint32_t result;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
  return result;
}

// a * b + c in each half, rounded once.
DOCCC_INLINE uint32_t fma_pairs(f16, uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

DOCCC_INLINE uint32_t fma_pairs(bf16, uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// (bits & mask) | set, in one instruction. With two constants, nvcc would take two.
DOCCC_INLINE uint32_t mask_and_set(uint32_t bits, uint32_t mask, uint32_t set) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(set));
  return result;
}

// Each of the four lowest hex digits of `choice` picks a byte: 0 to 3 from `low`, and 4 to 7 from `high`.
DOCCC_INLINE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t choice) {
  return __byte_perm(low, high, choice);
}

DOCCC_INLINE e4m3 nearest_e4m3(float x) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
  return {uint8_t(pair)};
#else
  return to_e4m3(x);
#endif
}

// The byte nearest to `x`, however far that is. A NaN gives zero.
DOCCC_INLINE uint8_t nearest_byte(uint8_t, float x) {
  uint32_t result;
  asm("cvt.rni.sat.u8.f32 %0, %1;" : "=r"(result) : "f"(x));
  __builtin_assume(result <= UINT8_MAX);
  return result;
}

DOCCC_INLINE int8_t nearest_byte(int8_t, float x) {
  int32_t result;
  asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(result) : "f"(x));
  __builtin_assume(result >= INT8_MIN && result <= INT8_MAX);
  return result;
}

// Four such bytes in one word. The assembler makes one instruction of two conversions and their packing.
template <class T>
DOCCC_INLINE uint32_t nearest_bytes(const float* x) {
  uint32_t word = 0;
#pragma unroll
  for (int pair = 1; pair >= 0; pair--) {
    const int low = __float2int_rn(x[2 * pair]), high = __float2int_rn(x[2 * pair + 1]);
    if constexpr (is_signed<T>) {
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
    } else {
      asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %0;" : "+r"(word) : "r"(high), "r"(low));
    }
  }
  return word;
}

// Tensor cores cut a float32 short, which biases long sums. This rounds it to nearest first.
DOCCC_INLINE uint32_t round_to_tf32(float x) {
  uint32_t result;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(result) : "f"(x));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(result) : "f"(x));
#endif
  return result;
}

DOCCC_INLINE float maximum(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

DOCCC_INLINE float minimum(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// One instruction each. The first two are good to 22 bits and flush subnormals; tanh is good to 11 bits.
#define DOCCC_APPROXIMATE(name, instruction)             \
  DOCCC_INLINE float name(float x) {                     \
    float result;                                        \
    asm(instruction " %0, %1;" : "=f"(result) : "f"(x)); \
    return result;                                       \
  }

DOCCC_APPROXIMATE(approximate_exp2, "ex2.approx.ftz.f32")
DOCCC_APPROXIMATE(approximate_reciprocal, "rcp.approx.ftz.f32")
DOCCC_APPROXIMATE(approximate_tanh, "tanh.approx.f32")

#undef DOCCC_APPROXIMATE

}  // namespace doccc
