// The instructions that multiply bytes, for the microkernels of doccc/cpu/multiply.h.
//
// Each lane sums the products of neighbouring steps of the depth in 32 bits. None of them saturates.
#pragma once

#include "doccc/cpu/integers.h"

namespace doccc {

// Four bytes of each factor. x86 takes one signed factor and one unsigned, and Arm two of the same kind.
template <class Left, class Right>
struct DotBytes {
  using Sum = int32_t;
  using Vector = simd::Ints;
  static constexpr int kDepth = 4;

  static DOCCC_INLINE Vector columns(const Right* right) { return simd::read<Vector>(right, simd::All{}); }
  static DOCCC_INLINE Vector row(const Left* left) {
    return simd::splat(simd::read<int32_t>(left, simd::All{}));
  }
  static DOCCC_INLINE void add(Vector& sum, Vector row, Vector columns) {
#if defined(DOCCC_VNNI)
    static_assert(is_signed<Left> != is_signed<Right>);
    const Vector with_sign = is_signed<Left> ? row : columns, without = is_signed<Left> ? columns : row;
    sum = DOCCC_VNNI(vpdpbusd)(sum, without, with_sign);
#elif defined(__x86_64__)
    static_assert(sizeof(Left) == 0, "this CPU has no dot product of bytes");
#else
    static_assert(is_signed<Left> == is_signed<Right>);
    if constexpr (is_signed<Left>) asm("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(row), "w"(columns));
    if constexpr (!is_signed<Left>) asm("udot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(row), "w"(columns));
#endif
  }
};

// Two elements of each factor, in 16 bits, for a CPU that has no dot product of bytes. A right factor of bytes
// is widened as it loads. x86's vpmaddubsw would take bytes as they are, but it saturates.
template <class Right>
struct DotPairs {
  using Sum = int32_t;
  using Vector = simd::Ints;
  static constexpr int kDepth = 2;

  static DOCCC_INLINE Vector columns(const Right* right) {
#if defined(__x86_64__)
    return simd::bit_cast<Vector>(simd::load_as_int16(right, simd::All{}));
#else
    // The first element of each pair goes to the low half of the vector, and the second to the high half.
    using Pairs = simd::Vector<Right, 8>;
    const Pairs halves = simd::shuffle(simd::read<Pairs>(right, simd::All{}), Pairs{0, 2, 4, 6, 1, 3, 5, 7});
    return simd::bit_cast<Vector>(simd::as_int16<Right>(halves));
#endif
  }
  static DOCCC_INLINE Vector row(const int16_t* left) {
    return simd::splat(simd::read<int32_t>(left, simd::All{}));
  }
  static DOCCC_INLINE void add(Vector& sum, Vector row, Vector columns) {
#if defined(__x86_64__)
    // In one statement, so that g++ cannot put off the additions and run out of registers.
    Vector products;
    asm("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(row), "v"(columns));
#else
    asm("smlal %0.4s, %2.4h, %1.h[0]" : "+w"(sum) : "x"(row), "w"(columns));
    asm("smlal2 %0.4s, %2.8h, %1.h[1]" : "+w"(sum) : "x"(row), "w"(columns));
#endif
  }
};

}  // namespace doccc
