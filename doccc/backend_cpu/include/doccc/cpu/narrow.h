// The 16-bit floats, which are widened when loaded and rounded to nearest when stored.
#pragma once

#include "doccc/cpu/vector.h"

namespace doccc::simd {

#if defined(__x86_64__)

DOCCC_INLINE Floats from_f16(Halves bits) {
  Floats value;
  asm("vcvtph2ps %1, %0" : "=v"(value) : "v"(bits));
  return value;
}

DOCCC_INLINE Halves to_f16(Floats value) {
  Halves bits;
  asm("vcvtps2ph $0, %1, %0" : "=v"(bits) : "v"(value));
  return bits;
}

DOCCC_INLINE Words zero_extended(Halves bits) {
  Words words;
  asm("vpmovzxwd %1, %0" : "=v"(words) : "vm"(bits));
  return words;
}

#else

DOCCC_INLINE Floats from_f16(Halves bits) {
  Floats value;
  asm("fcvtl %0.4s, %1.4h" : "=w"(value) : "w"(bits));
  return value;
}

DOCCC_INLINE Halves to_f16(Floats value) {
  Halves bits;
  asm("fcvtn %0.4h, %1.4s" : "=w"(bits) : "w"(value));
  return bits;
}

DOCCC_INLINE Words zero_extended(Halves bits) { return __builtin_convertvector(bits, Words); }

#endif

// For one float's bits or a vector of them. The result is in the low half of each word.
template <class Bits>
DOCCC_INLINE Bits rounded_to_bf16(Bits bits) {
  const Bits high = bits >> 16;
  return (bits & 0x7fffffff) > 0x7f800000 ? high | 0x40 : (bits + 0x7fff + (high & 1)) >> 16;
}

DOCCC_INLINE Floats from_bf16(Halves bits) { return bit_cast<Floats>(zero_extended(bits) << 16); }

DOCCC_INLINE Halves to_bf16(Floats value) {
#if defined(__AVX512BF16__)
  Halves bits;
  asm("vcvtneps2bf16 %1, %0" : "=v"(bits) : "v"(value));
  return bits;
#else
  return __builtin_convertvector(rounded_to_bf16(bit_cast<Words>(value)), Halves);
#endif
}

DOCCC_INLINE Floats round_f16(Floats value) { return from_f16(to_f16(value)); }
DOCCC_INLINE Floats round_bf16(Floats value) { return from_bf16(to_bf16(value)); }

template <class Lanes>
DOCCC_INLINE Floats load(const f16* from, Lanes lanes) {
  return from_f16(read<Halves>(from, lanes));
}

template <class Lanes>
DOCCC_INLINE Floats load(const bf16* from, Lanes lanes) {
  return from_bf16(read<Halves>(from, lanes));
}

// A vector has half as many doubles as floats, so only that many elements may be read for one.
using HalfOfFloats = Vector<float, kLanes<Vector<double>>>;

DOCCC_INLINE Vector<double> to_doubles(HalfOfFloats floats) {
#if defined(__x86_64__)
  Vector<double> doubles;
  asm("vcvtps2pd %1, %0" : "=v"(doubles) : "v"(floats));  // g++ 12 would convert it in two halves
  return doubles;
#else
  return __builtin_convertvector(floats, Vector<double>);
#endif
}

DOCCC_INLINE Range within_doubles(All) { return {0, kLanes<HalfOfFloats>}; }
DOCCC_INLINE Range within_doubles(Range lanes) {
  return {lanes.first, smaller(lanes.last, kLanes<HalfOfFloats>)};
}

template <class T, class Lanes>
DOCCC_INLINE Vector<double> load_as_doubles(const T* from, Lanes lanes) {
  if constexpr (sizeof(T) == sizeof(float)) {
    return to_doubles(read<HalfOfFloats>(from, lanes));
  } else {
    const Floats floats = load(from, within_doubles(lanes));
    return to_doubles(read<HalfOfFloats>(&floats, All{}));
  }
}

// Each lane has one more than the last, and wraps as a cast to int32 does.
DOCCC_INLINE Ints count_from(int64_t first) {
  Words lanes{};
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<Words>; ++i) lanes[i] = i;
  return Ints(lanes + uint32_t(first));
}

template <class Lanes>
DOCCC_INLINE Vector<int64_t> load_as_int64(const int32_t* from, Lanes lanes) {
  return __builtin_convertvector(read<Vector<int32_t, kLanes<Vector<int64_t>>>>(from, lanes),
                                 Vector<int64_t>);
}

template <class Lanes>
DOCCC_INLINE void store(f16* to, Floats value, Lanes lanes) {
  write(to, to_f16(value), lanes);
}

template <class Lanes>
DOCCC_INLINE void store(bf16* to, Floats value, Lanes lanes) {
  write(to, to_bf16(value), lanes);
}

}  // namespace doccc::simd

namespace doccc {

DOCCC_INLINE float widen(f16 x) { return simd::from_f16(simd::Halves{x.bits})[0]; }
DOCCC_INLINE float widen(bf16 x) { return simd::bit_cast<float>(uint32_t(x.bits) << 16); }

DOCCC_INLINE f16 to_f16(float x) { return {simd::to_f16(simd::Floats{x})[0]}; }
DOCCC_INLINE bf16 to_bf16(float x) { return {uint16_t(simd::rounded_to_bf16(simd::bit_cast<uint32_t>(x)))}; }

DOCCC_INLINE float round_f16(float x) { return widen(to_f16(x)); }
DOCCC_INLINE float round_bf16(float x) { return widen(to_bf16(x)); }

}  // namespace doccc
