// Functions of vectors of float64, which err by at most two units in the last place.
//
// Each reduces its argument to a short interval and sums a Taylor series there. A lane that is too large, too
// small or not finite for that is left to the C library.
#pragma once

#include "doccc/cpu/functions.h"

namespace doccc::simd {

namespace doubles {

using Values = Vector<double>;
using Bits = Vector<uint64_t>;

constexpr double kRounder = 0x1.8p52;  // Adding it rounds to an integer, which the low bits then hold.
constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;

constexpr double factorial(int n) { return n > 1 ? n * factorial(n - 1) : 1; }

// The sum of coefficient(k) x^k for k below Terms. Its even and its odd terms are two chains, which overlap.
template <int Terms, class Coefficient>
DOCCC_INLINE Values series(Values x, Coefficient coefficient) {
  static_assert(Terms % 2 == 0);
  struct Table {
    double of[Terms];
  };
  constexpr Table table = [](Coefficient own) {
    Table all{};
    for (int k = 0; k < Terms; ++k) all.of[k] = own(k);
    return all;
  }(coefficient);
  Values even = splat(table.of[Terms - 2]), odd = splat(table.of[Terms - 1]);
#pragma GCC unroll 16
  for (int k = Terms - 4; k >= 0; k -= 2) {
    even = even * (x * x) + table.of[k];
    odd = odd * (x * x) + table.of[k + 1];
  }
  return odd * x + even;
}

// `fast`, with `exact(lane)` in the lanes that are not usual.
template <class Exact>
DOCCC_INLINE Values mended(Values fast, Mask<double> is_usual, Exact exact) {
  if (__builtin_expect(!reduce(is_usual, [](auto a, auto b) { return a & b; }), false)) {
    for (int lane = 0; lane < kLanes<Values>; ++lane) fast[lane] = is_usual[lane] ? fast[lane] : exact(lane);
  }
  return fast;
}

// sin(x + pi / 2 * quarters), for an x of under a million.
DOCCC_INLINE Values turned_sine(Values x, int quarters) {
  // x = n pi / 2 + rest. The first two parts of pi / 2 are short enough for exact products.
  const Values shifted = x * M_2_PI + kRounder, n = shifted - kRounder;
  const Values rest = x - n * 0x1.921fb544p0 - n * 0x1.0b4611a6p-34 - n * 0x1.3198a2e037073p-69;
  const Values s = rest * rest;
  const Values sine = rest - rest * s * series<8>(-s, [](int k) { return 1 / factorial(2 * k + 3); });
  const Values cosine = 1.0 - s * series<8>(-s, [](int k) { return 1 / factorial(2 * k + 2); });
  const Bits quarter = bit_cast<Bits>(shifted) + quarters;
  return bit_cast<Values>(bit_cast<Bits>((quarter & 1) != 0 ? cosine : sine) ^ (quarter >> 1 << 63));
}

}  // namespace doubles

DOCCC_INLINE Vector<double> exp(Vector<double> x) {
  using namespace doubles;
  const Values shifted = x * M_LOG2E + kRounder, n = shifted - kRounder;
  const Values rest = x - n * kLn2High - n * kLn2Low;
  const Values tail = series<12>(rest, [](int k) { return 1 / factorial(k + 2); });
  const Values power = (1.0 + (rest + rest * rest * tail)) * bit_cast<Values>((bit_cast<Bits>(shifted) + 1023) << 52);
  const auto vanishes = x < -746.0;
  const auto exact = [&](int lane) { return ::exp(x[lane]); };
  return doubles::mended(vanishes ? Values{} : power, (abs(x) < 700.0) | vanishes, exact);
}

DOCCC_INLINE Vector<double> log(Vector<double> x) {
  using namespace doubles;
  // x = (1 + f) 2^n, where 1 + f lies between the roots of a half and of two.
  const Bits biased = (bit_cast<Bits>(x) + (bit_cast<uint64_t>(1.0) - bit_cast<uint64_t>(M_SQRT1_2))) >> 52;
  const Values f = bit_cast<Values>(bit_cast<Bits>(x) - ((biased - 1023) << 52)) - 1.0;
  const Values n = bit_cast<Values>(biased + bit_cast<uint64_t>(kRounder)) - (kRounder + 1023);
  const Values s = f / (2.0 + f);  // log(1 + f) = 2 atanh s, and 2 s = f - s f
  const Values tail = s * s * series<10>(s * s, [](int k) { return 2.0 / (2 * k + 3); });
  const Values result = n * kLn2High + (f - (s * (f - tail) - n * kLn2Low));
  return doubles::mended(result, (x >= 0x1p-1022) & (x < INFINITY), [&](int lane) { return ::log(x[lane]); });
}

DOCCC_INLINE Vector<double> sin(Vector<double> x) {
  const auto fast = x == 0.0 ? x : doubles::turned_sine(x, 0);  // keeps the sign of a zero
  return doubles::mended(fast, abs(x) < 1e6, [&](int lane) { return ::sin(x[lane]); });
}

DOCCC_INLINE Vector<double> cos(Vector<double> x) {
  return doubles::mended(doubles::turned_sine(x, 1), abs(x) < 1e6, [&](int lane) { return ::cos(x[lane]); });
}

DOCCC_INLINE Vector<double> atan2(Vector<double> y, Vector<double> x) {
  using namespace doubles;
  // The angle from the nearest multiple of pi / 4, in the first octant.
  const auto is_steep = abs(y) > abs(x);
  const Values low = is_steep ? abs(x) : abs(y), high = is_steep ? abs(y) : abs(x);
  const auto is_diagonal = low > high * (M_SQRT2 - 1);
  const Values t = (is_diagonal ? low - high : low) / (is_diagonal ? low + high : high);
  const Values near = t - t * t * t * series<20>(-t * t, [](int k) { return 1.0 / (2 * k + 3); });
  const Values octant = is_diagonal ? M_PI_4 + (near + 0x1.1a62633145c07p-55) : near;
  const Values quadrant = is_steep ? M_PI_2 - octant : octant, half = x < 0.0 ? M_PI - quadrant : quadrant;
  const Values angle = bit_cast<Values>(bit_cast<Bits>(half) | (bit_cast<Bits>(y) >> 63 << 63));
  const auto is_usual = (high > 1e-290) & (high < 1e290) & (low == low);
  return doubles::mended(angle, is_usual, [&](int lane) { return ::atan2(y[lane], x[lane]); });
}

}  // namespace doccc::simd
