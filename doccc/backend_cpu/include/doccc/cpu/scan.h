// Scans. Sums and products of floats go in vectors of float64, along a row or across neighbouring rows.
#pragma once

#include "doccc/cpu/narrow.h"
#include "doccc/rows.h"
#include "doccc/totals.h"

namespace doccc {

constexpr int kMostScannedColumns = 1024;  // of one step, whose totals stay in the first-level cache

namespace scanning {

using Doubles = simd::Vector<double>;
constexpr int kLanes = simd::kLanes<Doubles>;

// Whether the function's `combine` also takes vectors of float64.
template <class Function>
constexpr bool kHasVectors = false;
template <class V>
constexpr bool kHasVectors<cumsum<V>> = is_float<V>;
template <class V>
constexpr bool kHasVectors<cumprod<V>> = is_float<V>;

// A few float64 factors can overflow together, although a zero before them would have stopped that.
template <class Function>
constexpr bool kRegroups = kHasVectors<Function>;
template <>
constexpr bool kRegroups<cumprod<double>> = false;

template <class T>
DOCCC_INLINE T load(const T* from) {
  return *from;
}
DOCCC_INLINE bool load(const bool* from) { return widen(*from); }
DOCCC_INLINE float load(const f16* from) { return widen(*from); }
DOCCC_INLINE float load(const bf16* from) { return widen(*from); }

template <class T>
DOCCC_INLINE void store(T* to, T value) {
  *to = value;
}
DOCCC_INLINE void store(f16* to, float value) { *to = to_f16(value); }
DOCCC_INLINE void store(bf16* to, float value) { *to = to_bf16(value); }

template <class T>
DOCCC_INLINE Doubles load_lanes(const T* from) {
  if constexpr (sizeof(T) == sizeof(double)) {
    return simd::read<Doubles>(from, simd::All{});
  } else {
    return simd::load_as_doubles(from, simd::All{});
  }
}

template <class T>
DOCCC_INLINE void store_lanes(T* to, Doubles totals) {
  if constexpr (sizeof(T) == sizeof(double)) {
    simd::write(to, totals, simd::All{});
  } else if constexpr (sizeof(T) == sizeof(float)) {
    simd::write(to, __builtin_convertvector(totals, simd::HalfOfFloats), simd::All{});
  } else {
    simd::Floats floats{};
    simd::write(&floats, __builtin_convertvector(totals, simd::HalfOfFloats), simd::All{});
    simd::store(to, floats, simd::Range{0, kLanes});
  }
}

// The running totals of one vector, in which each lane takes in the one 1, 2 and 4 lanes before it.
template <class Function>
DOCCC_INLINE Doubles scan_lanes(Doubles totals) {
  simd::Mask<double> lane{};
#pragma GCC unroll 8
  for (int i = 0; i < kLanes; ++i) lane[i] = i;
#pragma GCC unroll 3
  for (int reach = 1; reach < kLanes; reach *= 2) {
    // A negative index counts from the end of the second vector.
    totals =
        Function::combine(__builtin_shuffle(totals, simd::splat(Function::start()), lane - reach), totals);
  }
  return totals;
}

// Carries `total` along contiguous elements, and stores each running total if STORES.
template <class Function, bool STORES, class T, class Total>
DOCCC_INLINE void along_row(const T* x, T* y, int64_t length, Total& carried) {
  Total total = carried;
  int64_t i = 0;
  if constexpr (kRegroups<Function> && STORES) {
    Doubles before = simd::splat(total);
    for (; i + kLanes <= length; i += kLanes) {
      const Doubles own = scan_lanes<Function>(load_lanes(x + i));
      store_lanes(y + i, Function::combine(before, own));
      before = Function::combine(before, simd::splat(own[kLanes - 1]));
    }
    total = before[0];
  } else if constexpr (kRegroups<Function>) {
    Doubles totals = simd::splat(Function::start());
    for (; i + kLanes <= length; i += kLanes) totals = Function::combine(totals, load_lanes(x + i));
    total = Function::combine(total, scan_lanes<Function>(totals)[kLanes - 1]);
  }
#pragma GCC unroll 4
  for (; i < length; ++i) {
    total = Function::combine(total, Function::of(load(x + i)));
    if (STORES) store(y + i, Function::value(total));
  }
  carried = total;
}

// Adds one element to each of `width` neighbouring rows.
template <class Function, bool STORES, class T, class Total>
DOCCC_INLINE void across_rows(const T* x, T* y, int64_t width, Total* totals) {
  int64_t i = 0;
  if constexpr (kHasVectors<Function>) {
    for (; i + kLanes <= width; i += kLanes) {
      const Doubles sums = Function::combine(load_lanes(totals + i), load_lanes(x + i));
      store_lanes(totals + i, sums);
      if (STORES) store_lanes(y + i, sums);
    }
  }
  for (; i < width; ++i) {
    totals[i] = Function::combine(totals[i], Function::of(load(x + i)));
    if (STORES) store(y + i, Function::value(totals[i]));
  }
}

}  // namespace scanning

// A step takes `per_step` indices of the outer axis, one of the `parts` of the rows, and `width` indices of
// the inner axis. With several parts, a first kernel that stores nothing else fills `part_totals`, which is
// [outer, parts, inner].
template <class Function, bool STORES, class T>
void scan(const T* x, T* y, Rows rows, int64_t step, int64_t per_step, int64_t parts, int64_t width,
          uint64_t* part_totals = nullptr) {
  using Total = typename Function::Total;
  const int64_t strips = (rows.inner + width - 1) / width;
  const int64_t column = step % strips * width, number = step / strips % parts, block = step / strips / parts;
  const int64_t columns = smaller(width, rows.inner - column);
  const RowPart part = RowPart::of(rows.length, number, parts);
  if (!STORES && number == parts - 1) return;  // no part follows it

  Total totals[kMostScannedColumns];
  for (int64_t outer = block * per_step; outer < smaller((block + 1) * per_step, rows.outer); ++outer) {
    const auto total_of = [&](int64_t which, int64_t i) -> Total& {
      return reinterpret_cast<Total*>(part_totals)[(outer * parts + which) * rows.inner + column + i];
    };
    for (int64_t i = 0; i < columns; ++i) totals[i] = Function::start();
    for (int64_t earlier = 0; STORES && earlier < number; ++earlier) {
      for (int64_t i = 0; i < columns; ++i) totals[i] = Function::combine(totals[i], total_of(earlier, i));
    }
    int64_t at = (outer * rows.length + part.start) * rows.inner + column;
    if (rows.inner == 1) {
      scanning::along_row<Function, STORES>(x + at, y + at, part.size(), totals[0]);
    } else {
      for (int64_t line = 0; line < part.size(); ++line, at += rows.inner) {
        scanning::across_rows<Function, STORES>(x + at, y + at, columns, totals);
      }
    }
    for (int64_t i = 0; !STORES && i < columns; ++i) total_of(number, i) = totals[i];
  }
}

}  // namespace doccc
