// Vectors of integers.
//
// Beside floats, an integer of up to 32 bits takes a 32-bit lane, where it is kept within the range of its
// own type T. One of 64 bits takes a lane as wide as a double's.
// A loop that has nothing but bytes gives each a lane of one byte instead, and one that computes in int16 a lane of two.
#pragma once

#include "doccc/cpu/functions.h"

// The builtin for an instruction of VNNI. Around assembly, g++ would copy accumulators in and out at each step.
#if defined(__AVX512VNNI__) && defined(__clang__)
#define DOCCC_VNNI(instruction) __builtin_ia32_##instruction##512
#elif defined(__AVX512VNNI__)
#define DOCCC_VNNI(instruction) __builtin_ia32_##instruction##_v16si
#elif defined(__AVXVNNI__) && defined(__clang__)
#define DOCCC_VNNI(instruction) __builtin_ia32_##instruction##256
#elif defined(__AVXVNNI__)
#define DOCCC_VNNI(instruction) __builtin_ia32_##instruction##_v8si
#endif

namespace doccc::simd {

template <class T>
using Narrow = Vector<T, kLanes<Ints>>;

template <class T>
DOCCC_INLINE Ints extended(Narrow<T> x) {
  Ints lanes;
#if defined(__x86_64__)
  if constexpr (sizeof(T) == 1 && is_signed<T>) asm("vpmovsxbd %1, %0" : "=v"(lanes) : "vm"(x));
  if constexpr (sizeof(T) == 1 && !is_signed<T>) asm("vpmovzxbd %1, %0" : "=v"(lanes) : "vm"(x));
  if constexpr (sizeof(T) == 2 && is_signed<T>) asm("vpmovsxwd %1, %0" : "=v"(lanes) : "vm"(x));
  if constexpr (sizeof(T) == 2 && !is_signed<T>) asm("vpmovzxwd %1, %0" : "=v"(lanes) : "vm"(x));
#else
  if constexpr (sizeof(T) == 1) {
    const uint32_t bits = bit_cast<uint32_t>(x);
    if constexpr (is_signed<T>) asm("sxtl %0.8h, %1.8b\n sxtl %0.4s, %0.4h" : "=w"(lanes) : "w"(bits));
    if constexpr (!is_signed<T>) asm("uxtl %0.8h, %1.8b\n uxtl %0.4s, %0.4h" : "=w"(lanes) : "w"(bits));
  } else {
    lanes = __builtin_convertvector(x, Ints);
  }
#endif
  return lanes;
}

// The low bits of each lane.
template <class T>
DOCCC_INLINE Narrow<T> truncated(Ints x) {
  if constexpr (sizeof(T) == 1 && kBytes < 64) {
    // g++ 12 would move these bytes one at a time.
    Vector<uint8_t> lows{};
#pragma GCC unroll 32
    for (int i = 0; i < kBytes; ++i) lows[i] = i / 16 * 16 + i % 4 * 4;
    const Ints fours = bit_cast<Ints>(shuffle(bit_cast<Vector<uint8_t>>(x), lows));
    const Ints bytes = kBytes == 16 ? fours : shuffle(fours, Ints{0, 4});
    return read<Narrow<T>>(&bytes, All{});
  } else {
    return __builtin_convertvector(x, Narrow<T>);
  }
}

#define DOCCC_NARROW_INTEGER(T)                             \
  template <class Lanes>                                    \
  DOCCC_INLINE Ints load(const T* from, Lanes lanes) {      \
    return extended<T>(read<Narrow<T>>(from, lanes));       \
  }                                                         \
  template <class Lanes>                                    \
  DOCCC_INLINE void store(T* to, Ints value, Lanes lanes) { \
    write(to, truncated<T>(value), lanes);                  \
  }

DOCCC_NARROW_INTEGER(int8_t)
DOCCC_NARROW_INTEGER(uint8_t)
DOCCC_NARROW_INTEGER(int16_t)
DOCCC_NARROW_INTEGER(uint16_t)

#undef DOCCC_NARROW_INTEGER

using Shorts = Vector<int16_t>;

template <class T>
DOCCC_INLINE Shorts as_int16(Vector<T, kLanes<Shorts>> x) {
  if constexpr (sizeof(T) == 2) {
    return x;
  } else {
    Shorts lanes;
#if defined(__x86_64__)
    if constexpr (is_signed<T>) asm("vpmovsxbw %1, %0" : "=v"(lanes) : "vm"(x));
    if constexpr (!is_signed<T>) asm("vpmovzxbw %1, %0" : "=v"(lanes) : "vm"(x));
#else
    if constexpr (is_signed<T>) asm("sxtl %0.8h, %1.8b" : "=w"(lanes) : "w"(x));
    if constexpr (!is_signed<T>) asm("uxtl %0.8h, %1.8b" : "=w"(lanes) : "w"(x));
#endif
    return lanes;
  }
}

template <class T, class Lanes>
DOCCC_INLINE Shorts load_as_int16(const T* from, Lanes lanes) {
  return as_int16<T>(read<Vector<T, kLanes<Shorts>>>(from, lanes));
}

#define DOCCC_WIDE_INTEGER(T)                               \
  template <class Lanes>                                    \
  DOCCC_INLINE Vector<T> load(const T* from, Lanes lanes) { \
    return read<Vector<T>>(from, lanes);                    \
  }

DOCCC_WIDE_INTEGER(int32_t)
DOCCC_WIDE_INTEGER(uint32_t)
DOCCC_WIDE_INTEGER(int64_t)
DOCCC_WIDE_INTEGER(uint64_t)

#undef DOCCC_WIDE_INTEGER

template <class Lanes>
DOCCC_INLINE void store(bool* to, Mask<double> mask, Lanes lanes) {
  using Bytes = Vector<int8_t, kLanes<Mask<double>>>;
  write(to, __builtin_convertvector(mask & 1, Bytes), lanes);
}

template <class Lanes>
DOCCC_INLINE void store(bool* to, Mask<float> mask, Lanes lanes) {
  write(to, truncated<uint8_t>(mask & 1), lanes);
}

template <class Lanes>
DOCCC_INLINE void store(bool* to, Mask<uint8_t> mask, Lanes lanes) {
  write(to, mask & 1, lanes);
}

// The IR's operations on integers of type T, where they differ from those of doccc/cpu/functions.h.
namespace integer {

// Signed lanes must not overflow in C++, so arithmetic goes through these.
template <class V>
DOCCC_INLINE auto as_unsigned(V x) {
  if constexpr (sizeof(x[0]) == 1) return bit_cast<Vector<uint8_t>>(x);
  if constexpr (sizeof(x[0]) == 2) return bit_cast<Vector<uint16_t>>(x);
  if constexpr (sizeof(x[0]) == 4) return bit_cast<Words>(x);
  if constexpr (sizeof(x[0]) == 8) return bit_cast<Vector<uint64_t>>(x);
}

// The low bits of each lane, as the T that they stand for.
template <class T, class V>
DOCCC_INLINE auto wrapped(V x) {
  constexpr int spare = 8 * (sizeof(x[0]) - sizeof(T));
  if constexpr (spare == 0) {
    return bit_cast<Vector<T>>(x);
  } else if constexpr (is_signed<T>) {
    return bit_cast<Ints>(as_unsigned(x) << spare) >> spare;
  } else {
    return bit_cast<Ints>(x) & T(-1);
  }
}

// As doccc::cast, which wraps a float's whole part, and gives zero for a NaN or an infinity.
template <class T>
DOCCC_INLINE auto from_float(Floats x) {
#if defined(__x86_64__)
  if constexpr (sizeof(T) == 1) {
    // What does not fit 32 bits is a multiple of 256, and so is the instruction's answer for it.
    Ints whole;
    asm("vcvttps2dq %1, %0" : "=v"(whole) : "v"(x));
    return wrapped<T>(whole);
  }
#endif
  const Floats rest = x - rint(x * 0x1p-32f) * 0x1p32f;
  const Floats fitting = rest < 0x1p31f ? rest : rest == rest ? -rest : Floats{};
  return wrapped<T>(__builtin_convertvector(fitting, Ints));
}

// rint(steps) + Zero, kept between Low and High. A NaN gives Low.
template <class T, int Zero, int Low, int High>
DOCCC_INLINE Ints quantize(Floats steps) {
  const Floats low = splat<float>(Low - Zero), high = splat<float>(High - Zero);
  Ints whole;
#if defined(__x86_64__)
  // Of a number and a NaN, at_least gives its first operand. The conversion rounds as a call does: to nearest.
  asm("vcvtps2dq %1, %0" : "=v"(whole) : "v"(at_most(at_least(low, steps), high)));
#else
  asm("fcvtns %0.4s, %1.4s" : "=w"(whole) : "w"(at_most(steps > low ? steps : low, high)));
#endif
  return whole + Zero;
}

#if defined(__x86_64__)

// Stores what `quantize` gives for two or four vectors of `steps`, as bytes. The instructions that narrow them
// saturate, and so stand in for the lower limit.
template <class T, int Zero, int Low, int High, class... Steps>
DOCCC_INLINE void store_codes(T* to, Steps... steps) {
  constexpr int count = sizeof...(steps), parts = kBytes / 16;
  auto whole = [](Floats x) __attribute__((always_inline)) {
    Ints lanes;  // A NaN gives the lowest number, as all that does not fit does.
    asm("vcvtps2dq %1, %0" : "=v"(lanes) : "v"(at_most(x, splat<float>(High - Zero))));
    return lanes;
  };
  const Ints wholes[] = {whole(steps)...};
  Shorts pairs[count / 2];
#pragma GCC unroll 2
  for (int i = 0; i < count / 2; ++i) {
    asm("vpackssdw %2, %1, %0" : "=v"(pairs[i]) : "v"(wholes[2 * i]), "v"(wholes[2 * i + 1]));
    if constexpr (Zero != 0 || Low != (is_signed<T> ? -128 : 0)) {
      const Shorts low = splat<int16_t>(Low - Zero);
      pairs[i] = (pairs[i] > low ? pairs[i] : low) + int16_t(Zero);
    }
  }
  Ints bytes, order{};
  const Shorts first = pairs[0], last = pairs[count / 2 - 1];
  if constexpr (is_signed<T>) asm("vpacksswb %2, %1, %0" : "=v"(bytes) : "v"(first), "v"(last));
  if constexpr (!is_signed<T>) asm("vpackuswb %2, %1, %0" : "=v"(bytes) : "v"(first), "v"(last));
  // Each 16 bytes now have four from each vector.
#pragma GCC unroll 16
  for (int i = 0; i < kLanes<Ints>; ++i) order[i] = i % parts * 4 + i / parts;
  const Ints codes = shuffle(bytes, order);
  write(to, read<Vector<T, count * kLanes<Ints>>>(&codes, All{}), All{});
}

#endif

template <class V>
DOCCC_INLINE Floats to_float(V x) {
  return __builtin_convertvector(x, Floats);
}

#define DOCCC_OPERATOR(name, expression) \
  template <class T, class V>            \
  DOCCC_INLINE V name(V a, V b) {        \
    return expression;                   \
  }

DOCCC_OPERATOR(add, wrapped<T>(as_unsigned(a) + as_unsigned(b)))
DOCCC_OPERATOR(sub, wrapped<T>(as_unsigned(a) - as_unsigned(b)))
DOCCC_OPERATOR(mul, wrapped<T>(as_unsigned(a) * as_unsigned(b)))
DOCCC_OPERATOR(maximum, a > b ? a : b)
DOCCC_OPERATOR(minimum, a < b ? a : b)

#undef DOCCC_OPERATOR

template <class T, class V>
DOCCC_INLINE V neg(V x) {
  return wrapped<T>(-as_unsigned(x));
}

template <class T, class V>
DOCCC_INLINE V abs(V x) {
  return x < 0 ? neg<T>(x) : x;
}

template <class T, class V>
DOCCC_INLINE V invert(V x) {
  return wrapped<T>(~x);
}

template <class T, class V>
DOCCC_INLINE V shift_left(V x, V count) {
  constexpr uint8_t last = 8 * sizeof(T) - 1;
  return as_unsigned(count) <= last ? wrapped<T>(as_unsigned(x) << (as_unsigned(count) & last)) : V{};
}

template <class T, class V>
DOCCC_INLINE V shift_right(V x, V count) {
  constexpr uint8_t last = 8 * sizeof(T) - 1;
  return as_unsigned(count) <= last ? x >> (count & last) : is_signed<T> ? x >> last : V{};
}

// sum + a * b, where a and b are bytes or int16, of the types A and B. x86 multiplies the halves of a lane much
// faster than the whole. The high halves add nothing if one of them is zero, as that of an unsigned byte is.
template <class A, class B>
DOCCC_INLINE Ints add_product(Ints sum, Ints a, Ints b) {
#if defined(__x86_64__)
  if constexpr (is_signed<A> && is_signed<B>) b &= 0xffff;
#endif
#if defined(DOCCC_VNNI)
  return DOCCC_VNNI(vpdpwssd)(sum, a, b);
#elif defined(__x86_64__)
  Ints product;
  asm("vpmaddwd %2, %1, %0" : "=v"(product) : "v"(a), "v"(b));
  return add<int32_t>(sum, product);
#else
  return add<int32_t>(sum, a * b);
#endif
}

}  // namespace integer
}  // namespace doccc::simd
