// The functions that printed indices call. Divisors are positive, unless a loop around the call is empty.
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define DOCCC_INLINE __device__ __forceinline__
#else
#define DOCCC_INLINE inline __attribute__((always_inline))
#endif

namespace doccc {

// For a dividend that is not negative. Unsigned division by a constant is the cheaper one.
template <class A, class B>
DOCCC_INLINE auto quotient(A a, B b) -> decltype(a + b) {
  if (b == 0) return 0;
  if constexpr (sizeof(a + b) == 4) return uint32_t(a) / uint32_t(b);
  return uint64_t(a) / uint64_t(b);
}

template <class A, class B>
DOCCC_INLINE auto remainder(A a, B b) -> decltype(a + b) {
  if (b == 0) return 0;
  if constexpr (sizeof(a + b) == 4) return uint32_t(a) % uint32_t(b);
  return uint64_t(a) % uint64_t(b);
}

template <class A, class B>
DOCCC_INLINE auto floor_quotient(A a, B b) -> decltype(a + b) {
  return a >= 0 ? quotient(a, b) : -1 - quotient(-1 - a, b);
}

template <class A, class B>
DOCCC_INLINE auto floor_remainder(A a, B b) -> decltype(a + b) {
  return a - floor_quotient(a, b) * b;
}

template <class A, class B>
DOCCC_INLINE auto smaller(A a, B b) -> decltype(a + b) {
  return a < b ? a : b;
}

template <class A, class B>
DOCCC_INLINE auto larger(A a, B b) -> decltype(a + b) {
  return a < b ? b : a;
}

}  // namespace doccc
