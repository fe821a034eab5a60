// Division by a size that only the call knows. A GPU has no instruction for it, and the routine that stands in
// takes a hundred cycles and branches. With a reciprocal from the host, it takes three instructions.
#pragma once

#include "doccc/index.h"

namespace doccc {

// For divisors and dividends under 2^31. A divisor of zero, which only an empty loop has, counts as one.
struct Divisor {
  uint32_t value;
  uint32_t reciprocal;  // 2^(32 + shift) / value, rounded up, without its leading bit
  uint32_t shift;
};

inline Divisor divisor_of(int64_t size) {
  const uint64_t value = size > 0 ? size : 1;
  uint32_t shift = 0;
  while (uint64_t(1) << shift < value) ++shift;
  return {uint32_t(value), uint32_t((uint64_t(1) << (32 + shift)) / value + 1), shift};
}

DOCCC_INLINE int quotient(int a, Divisor b) {
  const uint32_t high = uint64_t(uint32_t(a)) * b.reciprocal >> 32;
  return (high + uint32_t(a)) >> b.shift;
}

DOCCC_INLINE int remainder(int a, Divisor b) { return uint32_t(a) - quotient(a, b) * b.value; }

}  // namespace doccc
