// The IR's operations on vectors, under the same names as their scalar forms in doccc/scalar.h.
#pragma once

#include "doccc/cpu/vector.h"

namespace doccc {

DOCCC_INLINE float exp(float x) { return ::expf(x); }
DOCCC_INLINE float erf(float x) { return ::erff(x); }
DOCCC_INLINE float tanh(float x) { return ::tanhf(x); }

}  // namespace doccc

namespace doccc::simd {

#define DOCCC_OPERATOR(name, expression) \
  template <class V>                     \
  DOCCC_INLINE auto name(V a, V b) {     \
    return expression;                   \
  }

DOCCC_OPERATOR(add, a + b)
DOCCC_OPERATOR(sub, a - b)
DOCCC_OPERATOR(mul, a * b)
DOCCC_OPERATOR(div, a / b)
DOCCC_OPERATOR(equal, a == b)
DOCCC_OPERATOR(less, a < b)
DOCCC_OPERATOR(less_equal, a <= b)
DOCCC_OPERATOR(bit_and, a & b)
DOCCC_OPERATOR(bit_or, a | b)
DOCCC_OPERATOR(bit_xor, a ^ b)

#undef DOCCC_OPERATOR

template <class V>
DOCCC_INLINE V neg(V x) {
  return -x;
}

template <class M>
DOCCC_INLINE M invert(M mask) {
  return ~mask;
}

template <class M, class V>
DOCCC_INLINE V where(M mask, V chosen, V otherwise) {
  return mask ? chosen : otherwise;
}

template <class V>
DOCCC_INLINE V abs(V x) {
  using Bits = decltype(x < x);
  return bit_cast<V>(bit_cast<Bits>(x) & ~bit_cast<Bits>(-V{}));
}

#if defined(__x86_64__)

template <class V>
DOCCC_INLINE V sqrt(V x) {
  V result;
  if constexpr (sizeof(x[0]) == 4) asm("vsqrtps %1, %0" : "=v"(result) : "v"(x));
  if constexpr (sizeof(x[0]) == 8) asm("vsqrtpd %1, %0" : "=v"(result) : "v"(x));
  return result;
}

// at_least and at_most keep a NaN in `x`, and are for a `limit` that is a number.
template <class V>
DOCCC_INLINE V at_least(V x, V limit) {
  V result;
  if constexpr (sizeof(x[0]) == 4) asm("vmaxps %1, %2, %0" : "=v"(result) : "v"(x), "v"(limit));
  if constexpr (sizeof(x[0]) == 8) asm("vmaxpd %1, %2, %0" : "=v"(result) : "v"(x), "v"(limit));
  return result;
}

template <class V>
DOCCC_INLINE V at_most(V x, V limit) {
  V result;
  if constexpr (sizeof(x[0]) == 4) asm("vminps %1, %2, %0" : "=v"(result) : "v"(x), "v"(limit));
  if constexpr (sizeof(x[0]) == 8) asm("vminpd %1, %2, %0" : "=v"(result) : "v"(x), "v"(limit));
  return result;
}

#else

template <class V>
DOCCC_INLINE V sqrt(V x) {
  V result;
  if constexpr (sizeof(x[0]) == 4) asm("fsqrt %0.4s, %1.4s" : "=w"(result) : "w"(x));
  if constexpr (sizeof(x[0]) == 8) asm("fsqrt %0.2d, %1.2d" : "=w"(result) : "w"(x));
  return result;
}

template <class V>
DOCCC_INLINE V at_least(V x, V limit) {
  return limit > x ? limit : x;
}

template <class V>
DOCCC_INLINE V at_most(V x, V limit) {
  return limit < x ? limit : x;
}

#endif

#if defined(__AVX512F__)
#define DOCCC_ROUND(x86_mode, arm_name) asm("vrndscaleps $" #x86_mode ", %1, %0" : "=v"(x) : "v"(x))
#elif defined(__x86_64__)
#define DOCCC_ROUND(x86_mode, arm_name) asm("vroundps $" #x86_mode ", %1, %0" : "=x"(x) : "x"(x))
#else
#define DOCCC_ROUND(x86_mode, arm_name) asm(#arm_name " %0.4s, %1.4s" : "=w"(x) : "w"(x))
#endif

#define DOCCC_ROUNDING(name, x86_mode, arm_name) \
  DOCCC_INLINE Floats name(Floats x) {           \
    DOCCC_ROUND(x86_mode, arm_name);             \
    return x;                                    \
  }

DOCCC_ROUNDING(rint, 8, frintn)
DOCCC_ROUNDING(floor, 9, frintm)
DOCCC_ROUNDING(ceil, 10, frintp)
DOCCC_ROUNDING(trunc, 11, frintz)

#undef DOCCC_ROUNDING
#undef DOCCC_ROUND

template <class V>
DOCCC_INLINE V maximum(V a, V b) {
  return b != b ? b : at_least(a, b);
}

template <class V>
DOCCC_INLINE V minimum(V a, V b) {
  return b != b ? b : at_most(a, b);
}

// The polynomial with these coefficients, the constant first.
template <class... Rest>
DOCCC_INLINE Floats polynomial(Floats x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return polynomial(x, rest...) * x + constant;
  }
}

// The approximations below have a relative error under 1e-6, rounding included. Those of exp, erf and tanh
// are minimax fits.

DOCCC_INLINE Floats exp(Floats x) {
  // x = n ln 2 + rest. Adding 1.5 * 2^23 rounds to an integer, and ln 2 comes in two parts.
  const Floats limited = at_most(x, splat(89.0f));
  const Floats shifted = limited * 1.442695f + 0x1.8p23f;
  const Floats n = shifted - 0x1.8p23f;
  const Floats rest = limited - n * 0x1.62ep-1f - n * 3.1946183e-5f;
  const Floats power =
      polynomial(rest, 1.0f, 0.9999997f, 0.4999915f, 0.16667637f, 0.041897967f, 0.0082903085f);

  // Lanes that vanish are left out of the scaling: underflow is slow on some chips, and masks make much of
  // it.
  const Floats least = splat(-104.0f);
#if defined(__AVX512F__)
  uint16_t kept;
  Floats result;
  asm("vcmpnltps %2, %1, %0" : "=Yk"(kept) : "v"(x), "v"(least));
  asm("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(result) : "v"(power), "v"(n), "Yk"(kept));
  return result;
#else
  // 2^n in two factors, since it may itself be out of range.
  const Words biased =
      x < least ? Words{} : bit_cast<Words>(shifted) - bit_cast<uint32_t>(0x1.8p23f) + 2 * 127;
  const Floats half = bit_cast<Floats>(biased / 2 << 23),
               other = bit_cast<Floats>((biased - biased / 2) << 23);
  return (x < least ? Floats{} : power) * half * other;
#endif
}

DOCCC_INLINE Floats expm1(Floats x) {
  const Floats near =
      polynomial(x, 1.0f, 0.50000006f, 0.16666664f, 0.04166536f, 8.333579e-3f, 1.3996176e-3f, 1.984981e-4f);
  return abs(x) < 0.5f ? x * near : exp(x) - 1.0f;
}

struct Binary {
  Floats m, n;
};

// x = m 2^n, where m lies between the roots of a half and of two. Denormals are scaled up first.
DOCCC_INLINE Binary binary_form(Floats x) {
  const auto is_tiny = x < 0x1p-126f;
  const Words bits = bit_cast<Words>(is_tiny ? x * 0x1p23f : x);
  const Mask<float> exponent = bit_cast<Mask<float>>(bits - bit_cast<uint32_t>(0.70710677f)) >> 23;
  const Floats m = bit_cast<Floats>(bits - (bit_cast<Words>(exponent) << 23));
  return {m, __builtin_convertvector(is_tiny ? exponent - 23 : exponent, Floats)};
}

// `usual` where x is positive and finite, and elsewhere what any logarithm gives.
DOCCC_INLINE Floats with_edges_of_log(Floats usual, Floats x) {
  return x > 0.0f ? (x < INFINITY ? usual : x) : x == 0.0f ? splat(-INFINITY) : splat(NAN);
}

DOCCC_INLINE Floats log(Floats x) {
  const auto [m, n] = binary_form(x);
  const Floats s = (m - 1.0f) / (m + 1.0f);  // log m = 2 atanh s
  const Floats result = n * 0.6931472f + s * polynomial(s * s, 2.0f, 2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9);
  return with_edges_of_log(result, x);
}

DOCCC_INLINE Floats log1p(Floats x) {
  const Floats sum = 1.0f + x, rough = log(sum);
  return abs(rough) < INFINITY ? rough + (x - (sum - 1.0f)) / sum : rough;  // puts back what the sum lost
}

using Doubles = Vector<double, kLanes<Floats>>;

DOCCC_INLINE Doubles widened(Floats x) { return __builtin_convertvector(x, Doubles); }
DOCCC_INLINE Floats narrowed(Doubles x) { return __builtin_convertvector(x, Floats); }

// `fast`, with `exact(lane)` in the lanes that are not usual.
template <class Exact>
DOCCC_INLINE Floats mended(Floats fast, Mask<float> is_usual, Exact exact) {
  if (__builtin_expect(!reduce(is_usual, [](auto a, auto b) { return a & b; }), false)) {
    for (int lane = 0; lane < kLanes<Floats>; ++lane) fast[lane] = is_usual[lane] ? fast[lane] : exact(lane);
  }
  return fast;
}

// The logarithm of a positive, finite x, to about 35 bits. Only the series' small tail is in float32.
DOCCC_INLINE Doubles wide_log(Floats x) {
  const auto [m, n] = binary_form(x);
  const Doubles s = widened(m - 1.0f) / (widened(m) + 1.0);
  const Floats square = narrowed(s * s);
  const Floats tail = polynomial(square, 2.0f / 5, 2.0f / 7, 2.0f / 9, 2.0f / 11, 2.0f / 13);
  return widened(n) * M_LN2 + s * (2.0 + 2.0 / 3 * s * s + widened(square * square * tail));
}

// These round once, from more bits than they keep, so a power of the base gives a whole number.
DOCCC_INLINE Floats log2(Floats x) { return with_edges_of_log(narrowed(wide_log(x) * M_LOG2E), x); }
DOCCC_INLINE Floats log10(Floats x) { return with_edges_of_log(narrowed(wide_log(x) * M_LOG10E), x); }

// exp(x) for an x between -87 and 87. It too rounds once, from about 29 bits.
DOCCC_INLINE Floats narrowed_exp(Doubles x) {
  const Floats shifted = narrowed(x) * float(M_LOG2E) + 0x1.8p23f;
  const Doubles rest = x - widened(shifted - 0x1.8p23f) * M_LN2;
  const Floats tail =
      polynomial(narrowed(rest), 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040, 1.0f / 40320);
  const Floats power = narrowed(1.0 + rest * (1.0 + rest * (0.5 + rest * widened(tail))));
  return power * bit_cast<Floats>((bit_cast<Words>(shifted) + 127) << 23);
}

// exp(y log x). The product is in double precision, since its absolute error is the result's relative one.
// A power that float32 can hold, such as 10^3, comes out exactly.
DOCCC_INLINE Floats pow(Floats x, Floats y) {
  const Doubles product = widened(y) * wide_log(x);
  const auto is_zero = (bit_cast<Mask<float>>(x) == 0) & (y > 0.0f);
  const auto is_usual = (x > 0.0f) & (x < INFINITY) & (abs(narrowed(product)) < 87.0f);
  const Floats fast = is_zero ? Floats{} : narrowed_exp(product);
  return mended(fast, is_usual | is_zero, [&](int lane) { return ::powf(x[lane], y[lane]); });
}

// sin(x + pi / 2 * quarters), for an x of under a million.
DOCCC_INLINE Floats turned_sine(Floats x, int quarters) {
  // x = n pi / 2 + rest. The first part of pi / 2 is short enough for an exact product.
  const Floats shifted = x * float(M_2_PI) + 0x1.8p23f;
  const Doubles n = widened(shifted - 0x1.8p23f);
  const Floats rest = narrowed(widened(x) - n * 0x1.921fb544p0 - n * 0x1.0b4611a626331p-34), s = rest * rest;
  const Floats sine = rest * polynomial(s, 1.0f, -1.0f / 6, 1.0f / 120, -1.0f / 5040, 1.0f / 362880);
  const Floats cosine = polynomial(s, 1.0f, -0.5f, 1.0f / 24, -1.0f / 720, 1.0f / 40320, -1.0f / 3628800);
  const Words quarter = bit_cast<Words>(shifted) + quarters;
  return bit_cast<Floats>(bit_cast<Words>(quarter % 2 != 0 ? cosine : sine) ^ (quarter / 2 << 31));
}

DOCCC_INLINE Floats sin(Floats x) {
  return mended(turned_sine(x, 0), abs(x) < 1e6f, [&](int lane) { return ::sinf(x[lane]); });
}

DOCCC_INLINE Floats cos(Floats x) {
  return mended(turned_sine(x, 1), abs(x) < 1e6f, [&](int lane) { return ::cosf(x[lane]); });
}

// `value` where `x` is within the limit, and exactly 1 or -1 beyond it.
DOCCC_INLINE Floats saturated(Floats value, Floats x, float limit) {
  return x > limit ? splat(1.0f) : x < -limit ? splat(-1.0f) : value;
}

DOCCC_INLINE Floats erf(Floats x) {
  const Floats s = x * x;
  const Floats p =
      polynomial(s, 1.1283791f, 0.18876944f, 0.05257174f, 3.7055328e-3f, 2.8534123e-4f, 2.0872214e-6f);
  const Floats q = polynomial(s, 1.0f, 0.5006254f, 0.11346826f, 0.014848295f, 1.1512729e-3f, 3.8498147e-5f);
  return saturated(x * p / q, x, 3.875f);
}

DOCCC_INLINE Floats tanh(Floats x) {
  const Floats s = x * x;
  const Floats p = polynomial(s, 1.0f, 0.1339725f, 3.5149045e-3f, 2.0929627e-5f, 1.3805959e-8f);
  const Floats q = polynomial(s, 1.0f, 0.4673057f, 0.025950339f, 3.3173288e-4f, 7.959628e-7f);
  return saturated(at_most(at_least(x * p / q, splat(-1.0f)), splat(1.0f)), x, 8.75f);
}

}  // namespace doccc::simd
