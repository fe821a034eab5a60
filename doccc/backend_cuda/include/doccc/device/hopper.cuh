// The hardware that sm_90a adds, apart from its matrix instruction: barriers, TMA and clusters.
#pragma once

#include "doccc/device/primitives.cuh"

namespace doccc {

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

// Lives in shared memory. A phase ends when all arrivals are in, and all expected bytes have landed.
struct Barrier {
  uint64_t state;
};

// True for one lane of the warp, which all take part. The compiler then knows that a copy has one issuer.
DOCCC_INLINE bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, 0xffffffff; selp.s32 %0, 1, 0, one; }" : "=r"(elected));
  return elected;
}

DOCCC_INLINE void initialize(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

// Shows this thread's new barriers to TMA and to the cluster.
DOCCC_INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

DOCCC_INLINE void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

DOCCC_INLINE void arrive_expecting(Barrier* barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
               "r"(bytes)
               : "memory");
}

// Waits for the end of the phase with this parity. The phase before a new barrier's first has parity one.
DOCCC_INLINE void wait(Barrier* barrier, int parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again; }" ::"r"(shared_address(barrier)),
      "r"(parity)
      : "memory");
}

DOCCC_INLINE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Starts to copy a multiple of 16 bytes that will not be needed again, so L2 drops them first. They count
// towards `barrier`.
DOCCC_INLINE void copy_once(const void* to, const void* from, int bytes, Barrier* barrier) {
  asm volatile(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], policy; }" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(shared_address(barrier))
      : "memory");
}

#define DOCCC_COPY(rank, mode) \
  "cp.async.bulk.tensor." #rank "d.shared::cluster.global" mode ".mbarrier::complete_tx::bytes "
#define DOCCC_COPY_OPERANDS "r"(shared_address(to)), "l"(&map), "r"(shared_address(barrier))

// Starts to copy the box whose first element is at `c`, innermost first. Its bytes count towards `barrier`.
template <int RANK>
DOCCC_INLINE void copy_box(void* to, const TensorMap& map, Barrier* barrier, const int (&c)[RANK]) {
  if constexpr (RANK == 2) {
    asm volatile(DOCCC_COPY(2, "") "[%0], [%1, {%3, %4}], [%2];" ::DOCCC_COPY_OPERANDS, "r"(c[0]), "r"(c[1])
                 : "memory");
  } else if constexpr (RANK == 3) {
    asm volatile(DOCCC_COPY(3, "") "[%0], [%1, {%3, %4, %5}], [%2];" ::DOCCC_COPY_OPERANDS, "r"(c[0]),
                 "r"(c[1]), "r"(c[2])
                 : "memory");
  } else if constexpr (RANK == 4) {
    asm volatile(DOCCC_COPY(4, "") "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::DOCCC_COPY_OPERANDS, "r"(c[0]),
                 "r"(c[1]), "r"(c[2]), "r"(c[3])
                 : "memory");
  } else {
    asm volatile(DOCCC_COPY(5, "") "[%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::DOCCC_COPY_OPERANDS, "r"(c[0]),
                 "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4])
                 : "memory");
  }
}

// Starts to copy one tap of consecutive windows. `c` holds the first window's channel, x, y and image, and
// then the tap's offsets in x and y.
DOCCC_INLINE void copy_windows(void* to, const TensorMap& map, Barrier* barrier, const int (&c)[6]) {
  asm volatile(DOCCC_COPY(4, ".im2col") "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::DOCCC_COPY_OPERANDS,
               "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "h"(uint16_t(c[4])), "h"(uint16_t(c[5]))
               : "memory");
}

#undef DOCCC_COPY
#undef DOCCC_COPY_OPERANDS

// Every thread of every block in the cluster takes part.
DOCCC_INLINE void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Where `pointer` lies in the shared memory of the cluster's block `rank`.
DOCCC_INLINE uint32_t remote_address(const void* pointer, int rank) {
  uint32_t result;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(result) : "r"(shared_address(pointer)), "r"(rank));
  return result;
}

// Starts to store four floats in block `rank`. Their 16 bytes count towards that block's `barrier`.
DOCCC_INLINE void send(void* to, Barrier* barrier, int rank, const float* values) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          remote_address(to, rank)),
      "r"(remote_address(barrier, rank)), "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
      : "memory");
}

// A whole warpgroup gives up registers, or takes those that another gave up.
template <int COUNT>
DOCCC_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
DOCCC_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

}  // namespace doccc
