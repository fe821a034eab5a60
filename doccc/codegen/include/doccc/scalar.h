// The IR's scalar operations, each under its name in the text form, for host and device code alike.
//
// An operation is defined for every value: integers wrap, and a fault is recorded rather than raised.
// Each back end defines `widen` and `narrow` for the narrow floats, and exp, erf and tanh for float.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include "doccc/fault.h"
#include "doccc/float8.h"
#include "doccc/index.h"

namespace doccc {

// Storage only: their values are floats.
struct f16 {
  uint16_t bits;
};
struct bf16 {
  uint16_t bits;
};
struct tf32 {
  float value;
};

// Storage only: their values are bytes. Each lies in the low half of a byte, whose high half is ignored.
struct i4 {
  int8_t bits;
};
struct u4 {
  uint8_t bits;
};
DOCCC_INLINE int8_t widen(i4 x) { return ((x.bits & 0xf) ^ 8) - 8; }
DOCCC_INLINE uint8_t widen(u4 x) { return x.bits & 0xf; }
DOCCC_INLINE i4 to_i4(int8_t x) { return {int8_t(x & 0xf)}; }
DOCCC_INLINE u4 to_u4(uint8_t x) { return {uint8_t(x & 0xf)}; }

// A caller's bool may be any byte, and C++ gives a meaning to only two.
DOCCC_INLINE bool widen(const bool& x) { return reinterpret_cast<const uint8_t&>(x) != 0; }

template <class T>
constexpr bool is_float = T(0.5) != T(0) && T(0.5) != T(1);
template <class T>
constexpr bool is_signed = T(-1) < T(0);

// The type in which T's sums and products wrap.
template <class T, bool = is_float<T>, bool = sizeof(T) == 8>
struct Wrapping {
  using type = T;
};
template <class T>
struct Wrapping<T, false, false> {
  using type = uint32_t;
};
template <class T>
struct Wrapping<T, false, true> {
  using type = uint64_t;
};
template <class T>
using wrapping = typename Wrapping<T>::type;

#define DOCCC_FROM_LIBM(name, function)                         \
  DOCCC_INLINE float name(float x) { return ::function##f(x); } \
  DOCCC_INLINE double name(double x) { return ::function(x); }

DOCCC_FROM_LIBM(abs, fabs)
DOCCC_FROM_LIBM(expm1, expm1)
DOCCC_FROM_LIBM(log, log)
DOCCC_FROM_LIBM(log1p, log1p)
DOCCC_FROM_LIBM(log2, log2)
DOCCC_FROM_LIBM(sqrt, sqrt)
DOCCC_FROM_LIBM(sin, sin)
DOCCC_FROM_LIBM(cos, cos)
DOCCC_FROM_LIBM(tan, tan)
DOCCC_FROM_LIBM(asin, asin)
DOCCC_FROM_LIBM(acos, acos)
DOCCC_FROM_LIBM(atan, atan)
DOCCC_FROM_LIBM(sinh, sinh)
DOCCC_FROM_LIBM(cosh, cosh)
DOCCC_FROM_LIBM(asinh, asinh)
DOCCC_FROM_LIBM(acosh, acosh)
DOCCC_FROM_LIBM(atanh, atanh)
DOCCC_FROM_LIBM(floor, floor)
DOCCC_FROM_LIBM(ceil, ceil)
DOCCC_FROM_LIBM(trunc, trunc)
DOCCC_FROM_LIBM(rint, rint)

#undef DOCCC_FROM_LIBM

DOCCC_INLINE double log10(double x) { return ::log10(x); }
DOCCC_INLINE double exp(double x) { return ::exp(x); }
DOCCC_INLINE double erf(double x) { return ::erf(x); }
DOCCC_INLINE double tanh(double x) { return ::tanh(x); }
DOCCC_INLINE double pow(double x, double y) { return ::pow(x, y); }
DOCCC_INLINE float atan2(float y, float x) { return ::atan2f(y, x); }
DOCCC_INLINE double atan2(double y, double x) { return ::atan2(y, x); }
DOCCC_INLINE float rem(float a, float b) { return ::fmodf(a, b); }
DOCCC_INLINE double rem(double a, double b) { return ::fmod(a, b); }
DOCCC_INLINE float div(float a, float b) { return a / b; }
DOCCC_INLINE double div(double a, double b) { return a / b; }

// CUDA's log10f and powf err by a few units in the last place, so that 10^3 could be cast to 999. A result
// that lies so near a whole number is worked out again in double precision.
DOCCC_INLINE bool is_nearly_whole(float x) { return abs(x - rint(x)) < abs(x) * 0x1p-20f; }

DOCCC_INLINE float log10(float x) {
  const float rough = ::log10f(x);
  return is_nearly_whole(rough) ? float(log10(double(x))) : rough;
}

DOCCC_INLINE float pow(float x, float y) {
  const float rough = ::powf(x, y);
  return is_nearly_whole(rough) ? float(pow(double(x), double(y))) : rough;
}

template <class T>
DOCCC_INLINE T neg(T x) {
  return T(-wrapping<T>(x));
}

template <class T>
DOCCC_INLINE T abs(T x) {
  if constexpr (is_signed<T>) return x < 0 ? neg(x) : x;
  return x;
}

template <class T>
DOCCC_INLINE T add(T a, T b) {
  return T(wrapping<T>(a) + wrapping<T>(b));
}

template <class T>
DOCCC_INLINE T sub(T a, T b) {
  return T(wrapping<T>(a) - wrapping<T>(b));
}

template <class T>
DOCCC_INLINE T mul(T a, T b) {
  return T(wrapping<T>(a) * wrapping<T>(b));
}

// Threads may raise faults at once; any one of them is reported.
DOCCC_INLINE void raise_fault(int* fault, int kind) {
#ifdef __CUDACC__
  *static_cast<volatile int*>(fault) = kind;
#else
  __atomic_store_n(fault, kind, __ATOMIC_RELAXED);
#endif
}

template <class T>
DOCCC_INLINE T div(T a, T b, int* fault) {
  if (b == 0) {
    raise_fault(fault, DOCCC_FAULT_DIVISION);
    return 0;
  }
  return is_signed<T> && b == T(-1) ? neg(a) : T(a / b);  // the lowest value over -1 would trap
}

template <class T>
DOCCC_INLINE T rem(T a, T b, int* fault) {
  return sub(a, mul(div(a, b, fault), b));
}

template <class To, class From>
DOCCC_INLINE To with_bits_of(From x) {
  To result;
  memcpy(&result, &x, sizeof result);
  return result;
}
DOCCC_INLINE int32_t reinterpret(float x) { return with_bits_of<int32_t>(x); }
DOCCC_INLINE float reinterpret(int32_t x) { return with_bits_of<float>(x); }
DOCCC_INLINE int64_t reinterpret(double x) { return with_bits_of<int64_t>(x); }
DOCCC_INLINE double reinterpret(int64_t x) { return with_bits_of<double>(x); }

DOCCC_INLINE int64_t same_size(int64_t a, int64_t b, int* fault) {
  if (a != b) raise_fault(fault, DOCCC_FAULT_SIZES);
  return a;
}

DOCCC_INLINE int64_t at_most(int64_t size, int64_t bound, int* fault) {
  if (size < 0 || size > bound) raise_fault(fault, DOCCC_FAULT_BOUND);
  return size;
}

DOCCC_INLINE int64_t checked_index(int64_t index, int64_t size, int* fault) {
  if (index < -size || index >= size) raise_fault(fault, DOCCC_FAULT_INDEX);
  return index;
}

DOCCC_INLINE bool check(bool condition, int* fault) {
  if (!condition) raise_fault(fault, DOCCC_FAULT_CHECK);
  return condition;
}

// A gather's position, or zero and a fault.
DOCCC_INLINE int64_t checked(int64_t position, int64_t limit, int* fault) {
  if (uint64_t(position) < uint64_t(limit)) return position;
  raise_fault(fault, DOCCC_FAULT_INDEX);
  return 0;
}

// A loop that the data end may never end once an index has been out of range, so now and then it looks.
DOCCC_INLINE bool is_time_to_poll(int64_t step) { return step % 1024 == 1023; }

DOCCC_INLINE bool has_faulted(const volatile int* fault, int count) {
  for (int i = 0; i < count; ++i) {
    if (fault[i] != 0) return true;
  }
  return false;
}

template <class T>
DOCCC_INLINE T maximum(T a, T b) {
  return a > b || a != a ? a : b;
}

template <class T>
DOCCC_INLINE T minimum(T a, T b) {
  return a < b || a != a ? a : b;
}

DOCCC_INLINE bool invert(bool x) { return !x; }

template <class T>
DOCCC_INLINE T invert(T x) {
  return T(~x);
}

template <class T>
DOCCC_INLINE T bit_and(T a, T b) {
  return T(a & b);
}

template <class T>
DOCCC_INLINE T bit_or(T a, T b) {
  return T(a | b);
}

template <class T>
DOCCC_INLINE T bit_xor(T a, T b) {
  return T(a ^ b);
}

template <class T>
DOCCC_INLINE T shift_left(T x, T count) {
  return uint64_t(count) < 8 * sizeof(T) ? T(wrapping<T>(x) << count) : T(0);
}

template <class T>
DOCCC_INLINE T shift_right(T x, T count) {
  if (uint64_t(count) < 8 * sizeof(T)) return T(x >> count);
  return is_signed<T> ? T(x >> (8 * sizeof(T) - 1)) : T(0);
}

template <class T>
DOCCC_INLINE bool equal(T a, T b) {
  return a == b;
}

template <class T>
DOCCC_INLINE bool less(T a, T b) {
  return a < b;
}

template <class T>
DOCCC_INLINE bool less_equal(T a, T b) {
  return a <= b;
}

template <class T>
DOCCC_INLINE T where(bool condition, T chosen, T otherwise) {
  return condition ? chosen : otherwise;
}

// A float goes to an integer through 64 bits, and wraps from there. Beyond those it gives the lowest one.
template <class To, class From>
DOCCC_INLINE To cast(From x) {
  if constexpr (is_float<From> && !is_float<To> && To(2) != To(1)) {
    if (!is_signed<To> && x >= From(0x1p63) && x < From(0x1p64)) return To(uint64_t(x));
    return To(x >= From(-0x1p63) && x < From(0x1p63) ? int64_t(x) : INT64_MIN);
  }
  return To(x);
}

}  // namespace doccc
