// Hopper's warpgroup matrix instruction. It names each of its registers, so every width is spelled out.
#pragma once

#include "doccc/device/primitives.cuh"

namespace doccc {

// Comes before a warpgroup's first product, and after any other use of the sums.
DOCCC_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DOCCC_INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING of this warp's committed groups are unfinished.
template <int PENDING>
DOCCC_INLINE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of `sum` across the wait beside it.
DOCCC_INLINE void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
DOCCC_INLINE void pin(int32_t& sum) { asm volatile("" : "+r"(sum)::"memory"); }
DOCCC_INLINE void pin(uint32_t& word) { asm volatile("" : "+r"(word)::"memory"); }

// Shows this thread's writes to shared memory to the products that follow the next barrier.
DOCCC_INLINE void publish_tiles() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#define DOCCC_NAMES_32 "%2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17"
#define DOCCC_NAMES_64 \
  DOCCC_NAMES_32 ", %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33"
#define DOCCC_NAMES_96 \
  DOCCC_NAMES_64 ", %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49"
#define DOCCC_NAMES_128 \
  DOCCC_NAMES_96 ", %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63, %64, %65"
#define DOCCC_NAMES_160 \
  DOCCC_NAMES_128 ", %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81"
#define DOCCC_NAMES_192 \
  DOCCC_NAMES_160 ", %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97"
#define DOCCC_NAMES_224 \
  DOCCC_NAMES_192       \
  ", %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113"
#define DOCCC_NAMES_256 \
  DOCCC_NAMES_224       \
  ", %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129"

// `c` is the constraint of the sums' registers.
#define DOCCC_ACCUMULATOR_AT(c, n) c(top[n]), c(top[n + 1]), c(bottom[n]), c(bottom[n + 1])
#define DOCCC_ACCUMULATOR_FROM(c, n)                                                          \
  DOCCC_ACCUMULATOR_AT(c, n), DOCCC_ACCUMULATOR_AT(c, n + 2), DOCCC_ACCUMULATOR_AT(c, n + 4), \
      DOCCC_ACCUMULATOR_AT(c, n + 6)
#define DOCCC_ACCUMULATOR_32(c) DOCCC_ACCUMULATOR_FROM(c, 0)
#define DOCCC_ACCUMULATOR_64(c) DOCCC_ACCUMULATOR_32(c), DOCCC_ACCUMULATOR_FROM(c, 8)
#define DOCCC_ACCUMULATOR_96(c) DOCCC_ACCUMULATOR_64(c), DOCCC_ACCUMULATOR_FROM(c, 16)
#define DOCCC_ACCUMULATOR_128(c) DOCCC_ACCUMULATOR_96(c), DOCCC_ACCUMULATOR_FROM(c, 24)
#define DOCCC_ACCUMULATOR_160(c) DOCCC_ACCUMULATOR_128(c), DOCCC_ACCUMULATOR_FROM(c, 32)
#define DOCCC_ACCUMULATOR_192(c) DOCCC_ACCUMULATOR_160(c), DOCCC_ACCUMULATOR_FROM(c, 40)
#define DOCCC_ACCUMULATOR_224(c) DOCCC_ACCUMULATOR_192(c), DOCCC_ACCUMULATOR_FROM(c, 48)
#define DOCCC_ACCUMULATOR_256(c) DOCCC_ACCUMULATOR_224(c), DOCCC_ACCUMULATOR_FROM(c, 56)

// Starts to add the product of 64 rows and N columns, over 32 bytes of depth. `a` and `b` describe tiles in
// shared memory. The sums lie as for `mma`, with 16 rows to each warp. The descriptors pass as outputs only
// so that the sums' numbers do not depend on N. Tiles of tf32 or e4m3 are K-major: their depth is last.
#define DOCCC_WGMMA_K_MAJOR(T, N, types, options)                                                        \
  DOCCC_INLINE void wgmma(T, float (&top)[N / 4], float (&bottom)[N / 4], uint64_t a, uint64_t b) {      \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N types " {" DOCCC_NAMES_##N "}, %0, %1, " options \
                 : "+l"(a), "+l"(b), DOCCC_ACCUMULATOR_##N("+f"));                                       \
  }

// So are both tiles of bytes.
#define DOCCC_WGMMA_BYTES(Left, Right, N, types)                                                           \
  DOCCC_INLINE void wgmma(Bytes<Left, Right>, int32_t (&top)[N / 4], int32_t (&bottom)[N / 4], uint64_t a, \
                          uint64_t b) {                                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k32.s32." types " {" DOCCC_NAMES_##N              \
                 "}, %0, %1, 1;"                                                                           \
                 : "+l"(a), "+l"(b), DOCCC_ACCUMULATOR_##N("+r"));                                         \
  }

// A tile of halves may also be MN-major, with its rows or its columns innermost. With OVERWRITES, the product
// takes the place of the sums.
#define DOCCC_WGMMA_HALVES(T, N, adds, majors)                                                      \
  template <bool M_MAJOR = false, bool N_MAJOR = false, bool OVERWRITES = false>                    \
  DOCCC_INLINE void wgmma(T, float (&top)[N / 4], float (&bottom)[N / 4], uint64_t a, uint64_t b) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #T "." #T " {" DOCCC_NAMES_##N   \
                 "}, %0, %1, " adds ", 1, 1, " majors ";"                                           \
                 : "+l"(a), "+l"(b), DOCCC_ACCUMULATOR_##N("+f")                                    \
                 : "n"(int(!OVERWRITES)), "n"(int(M_MAJOR)), "n"(int(N_MAJOR)));                    \
  }

// The same, where `a` is in registers as for `mma`, and `b` is N-major.
#define DOCCC_WGMMA_FROM_REGISTERS(T, N, inputs)                                                          \
  DOCCC_INLINE void wgmma(T, float (&top)[N / 4], float (&bottom)[N / 4], uint32_t (&a)[4], uint64_t b) { \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." #T "." #T " {" DOCCC_NAMES_##N         \
                 "}, {%0, " inputs "}, %1, 1, 1, 1, 1;"                                                   \
                 : "+r"(a[0]), "+l"(b), DOCCC_ACCUMULATOR_##N("+f")                                       \
                 : "r"(a[1]), "r"(a[2]), "r"(a[3]));                                                      \
  }

// `first`, `second` and `third` name the operands that come after the sums.
#define DOCCC_WGMMA_WIDTH(N, first, second, third)                 \
  DOCCC_WGMMA_K_MAJOR(tf32, N, "k8.f32.tf32.tf32", "1, 1, 1;")     \
  DOCCC_WGMMA_K_MAJOR(e4m3, N, "k32.f32.e4m3.e4m3", "1, 1, 1;")    \
  DOCCC_WGMMA_BYTES(uint8_t, uint8_t, N, "u8.u8")                  \
  DOCCC_WGMMA_BYTES(uint8_t, int8_t, N, "u8.s8")                   \
  DOCCC_WGMMA_BYTES(int8_t, uint8_t, N, "s8.u8")                   \
  DOCCC_WGMMA_BYTES(int8_t, int8_t, N, "s8.s8")                    \
  DOCCC_WGMMA_HALVES(f16, N, first, second ", " third)             \
  DOCCC_WGMMA_HALVES(bf16, N, first, second ", " third)            \
  DOCCC_WGMMA_FROM_REGISTERS(f16, N, first ", " second ", " third) \
  DOCCC_WGMMA_FROM_REGISTERS(bf16, N, first ", " second ", " third)

DOCCC_WGMMA_WIDTH(32, "%18", "%19", "%20")
DOCCC_WGMMA_WIDTH(64, "%34", "%35", "%36")
DOCCC_WGMMA_WIDTH(96, "%50", "%51", "%52")
DOCCC_WGMMA_WIDTH(128, "%66", "%67", "%68")
DOCCC_WGMMA_WIDTH(160, "%82", "%83", "%84")
DOCCC_WGMMA_WIDTH(192, "%98", "%99", "%100")
DOCCC_WGMMA_WIDTH(224, "%114", "%115", "%116")
DOCCC_WGMMA_WIDTH(256, "%130", "%131", "%132")

}  // namespace doccc
