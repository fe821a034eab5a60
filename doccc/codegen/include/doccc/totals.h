// The running totals of scans on both targets, each under its function's name in the IR.
//
// Each has a Total type, a `start` that changes nothing, and an associative `combine` of an earlier total
// with a later one. `of` and `value` convert from and to the type V of the elements' values.
#pragma once

#include "doccc/scalar.h"

namespace doccc {

// Floats are summed and multiplied in float64, so that a long row does not drift. Integers wrap.
template <class V, bool = is_float<V>>
struct ArithmeticTotal {
  using Total = double;
};
template <class V>
struct ArithmeticTotal<V, false> {
  using Total = wrapping<V>;
};

template <class V, class T>
struct PlainTotal {
  using Total = T;
  static DOCCC_INLINE Total of(V x) { return Total(x); }
  static DOCCC_INLINE V value(Total total) { return V(total); }
};

template <class V>
struct cumsum : PlainTotal<V, typename ArithmeticTotal<V>::Total> {
  static DOCCC_INLINE typename cumsum::Total start() { return 0; }

  template <class Totals>
  static DOCCC_INLINE Totals combine(Totals a, Totals b) {
    return a + b;
  }
};

template <class V>
struct cumprod : PlainTotal<V, typename ArithmeticTotal<V>::Total> {
  static DOCCC_INLINE typename cumprod::Total start() { return 1; }

  template <class Totals>
  static DOCCC_INLINE Totals combine(Totals a, Totals b) {
    return a * b;
  }
};

template <class V>
DOCCC_INLINE V lowest() {
  if constexpr (is_float<V>) {
    return -V(INFINITY);
  } else {
    return is_signed<V> ? V(uint64_t(1) << (8 * sizeof(V) - 1)) : V(0);
  }
}

template <class V>
DOCCC_INLINE V highest() {
  if constexpr (is_float<V>) {
    return V(INFINITY);
  } else {
    return invert(lowest<V>());
  }
}

// Of two equal elements the later one stands, as in PyTorch. That shows only in the sign of a zero.
template <class V>
struct cummax : PlainTotal<V, V> {
  static DOCCC_INLINE V start() { return lowest<V>(); }

  template <class Totals>
  static DOCCC_INLINE Totals combine(Totals a, Totals b) {
    const Totals number = a > b ? a : b;
    return a == a ? number : a;
  }
};

template <class V>
struct cummin : PlainTotal<V, V> {
  static DOCCC_INLINE V start() { return highest<V>(); }

  template <class Totals>
  static DOCCC_INLINE Totals combine(Totals a, Totals b) {
    const Totals number = a < b ? a : b;
    return a == a ? number : a;
  }
};

// The sum of exponentials is exp(largest) * (1 + rest). The rest is kept apart from the 1, beside which small
// terms would vanish.
template <class V>
struct logcumsumexp {
  struct Total {
    double largest, rest;
  };

  static DOCCC_INLINE Total start() { return {-double(INFINITY), 0}; }
  static DOCCC_INLINE Total of(V x) { return {x, 0}; }
  static DOCCC_INLINE V value(Total total) { return V(total.largest + log1p(total.rest)); }

  static DOCCC_INLINE Total combine(Total a, Total b) {
    const bool rises = b.largest > a.largest;
    const Total high = rises ? b : a, low = rises ? a : b;
    // Two equal infinities have no difference. A NaN on either side makes the rest a NaN.
    const double scale = low.largest == high.largest ? 1 : exp(low.largest - high.largest);
    return {high.largest, high.rest + (1 + low.rest) * scale};
  }
};

}  // namespace doccc
