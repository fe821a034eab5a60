// The 8-bit floats, for host and device code alike. They are storage only: their values are floats.
//
// A conversion rounds to the nearest, and a tie goes to the even code. e4m3 has no infinity, so it saturates.
#pragma once

#include <stdint.h>

#include "doccc/index.h"

namespace doccc {

struct e4m3 {
  static constexpr uint32_t kMantissa = 3, kBias = 7, kLargestCode = 0x7e;
  static constexpr bool kHasInfinity = false;
  uint8_t bits;
};
struct e5m2 {
  static constexpr uint32_t kMantissa = 2, kBias = 15, kLargestCode = 0x7c;
  static constexpr bool kHasInfinity = true;
  uint8_t bits;
};

// Converts one float, or a vector of them. `Word` has a uint32_t for each, and holds a code in its low byte.
template <class T, class Float, class Word>
class Float8 {
 public:
  static DOCCC_INLINE Word encode(Float value) {
    const Word bits = as<Word>(value), magnitude = bits & 0x7fffffff;
    const Word is_odd = magnitude >> kDropped & 1;
    const Word normal = (magnitude - kRebias + (kHalfStep - 1) + is_odd) >> kDropped;
    const Word subnormal = as<Word>(as<Float>(magnitude) + as<Float>(all(kAligner))) - kAligner;
    Word code = magnitude < kSmallestNormal ? subnormal : normal;
    code = code > T::kLargestCode ? all(T::kLargestCode) : code;
    code = magnitude > kInfinity ? all(0x7f) : code;
    return code | (bits >> 24 & 0x80);
  }

  static DOCCC_INLINE Float decode(Word code) {
    const Word magnitude = code & 0x7f;
    const Word subnormal = as<Word>(as<Float>(magnitude + kAligner) - as<Float>(all(kAligner)));
    Word bits = magnitude < (1u << T::kMantissa) ? subnormal : (magnitude << kDropped) + kRebias;
    if constexpr (T::kHasInfinity) bits = magnitude == T::kLargestCode ? all(kInfinity) : bits;
    bits = magnitude > T::kLargestCode ? all(kNan) : bits;
    return as<Float>(bits | (code & 0x80) << 24);
  }

 private:
  static constexpr uint32_t kDropped = 23 - T::kMantissa, kHalfStep = 1u << (kDropped - 1);
  static constexpr uint32_t kRebias = (127 - T::kBias) << 23, kSmallestNormal = kRebias + (1u << 23);
  static constexpr uint32_t kInfinity = 0x7f800000, kNan = 0x7fc00000;
  // The power of two whose last bit is worth T's smallest subnormal. Adding it rounds a float to those.
  static constexpr uint32_t kAligner = kSmallestNormal + (kDropped << 23);

  static DOCCC_INLINE Word all(uint32_t bits) { return Word{} + bits; }

  template <class To, class From>
  static DOCCC_INLINE To as(From from) {
    To to;
    __builtin_memcpy(&to, &from, sizeof(To));
    return to;
  }
};

template <class T>
using ScalarFloat8 = Float8<T, float, uint32_t>;

DOCCC_INLINE float widen(e4m3 x) { return ScalarFloat8<e4m3>::decode(x.bits); }
DOCCC_INLINE float widen(e5m2 x) { return ScalarFloat8<e5m2>::decode(x.bits); }
DOCCC_INLINE e4m3 to_e4m3(float x) { return {uint8_t(ScalarFloat8<e4m3>::encode(x))}; }
DOCCC_INLINE e5m2 to_e5m2(float x) { return {uint8_t(ScalarFloat8<e5m2>::encode(x))}; }
DOCCC_INLINE float round_e4m3(float x) { return widen(to_e4m3(x)); }
DOCCC_INLINE float round_e5m2(float x) { return widen(to_e5m2(x)); }

}  // namespace doccc
