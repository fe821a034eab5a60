// Scans, in vectors of running totals that lie along a row or across neighbouring rows.
#pragma once

#include "doccc/cpu/narrow.h"
#include "doccc/rows.h"
#include "doccc/totals.h"

namespace doccc {

constexpr int kMostScannedColumns = 1024;  // of one step, whose totals stay in the first-level cache

namespace scanning {

template <class Function>
using Totals = simd::Vector<typename Function::Total>;

// Whether vectors of the function's totals can be loaded from elements of the type T, and combined.
template <class Function, class T, class Total = typename Function::Total>
constexpr bool kHasVectors =
    (sizeof(Total) >= 4 && sizeof(T) == sizeof(Total)) || (is_float<Total> && sizeof(Total) == 8);
template <class V, class T, class Total>
constexpr bool kHasVectors<logcumsumexp<V>, T, Total> = false;

// A few float64 factors can overflow together, although a zero before them would have stopped that.
template <class Function, class T>
constexpr bool kRegroups = kHasVectors<Function, T>;
template <>
inline constexpr bool kRegroups<cumprod<double>, double> = false;

template <class T>
DOCCC_INLINE T load(const T* from) {
  return *from;
}
DOCCC_INLINE float load(const f16* from) { return widen(*from); }
DOCCC_INLINE float load(const bf16* from) { return widen(*from); }

template <class T>
DOCCC_INLINE void store(T* to, T value) {
  *to = value;
}
DOCCC_INLINE void store(f16* to, float value) { *to = to_f16(value); }
DOCCC_INLINE void store(bf16* to, float value) { *to = to_bf16(value); }

template <class Lanes, class T>
DOCCC_INLINE Lanes load_lanes(const T* from) {
  if constexpr (sizeof(T) == sizeof(Lanes{}[0])) {
    return simd::read<Lanes>(from, simd::All{});
  } else {
    return simd::load_as_doubles(from, simd::All{});
  }
}

template <class T, class Lanes>
DOCCC_INLINE void store_lanes(T* to, Lanes totals) {
  if constexpr (sizeof(T) == sizeof(totals[0])) {
    simd::write(to, totals, simd::All{});
  } else if constexpr (sizeof(T) == sizeof(float)) {
    simd::write(to, __builtin_convertvector(totals, simd::HalfOfFloats), simd::All{});
  } else {
    simd::Floats floats{};
    simd::write(&floats, __builtin_convertvector(totals, simd::HalfOfFloats), simd::All{});
    simd::store(to, floats, simd::Range{0, simd::kLanes<Lanes>});
  }
}

// The running totals of one vector, in which each lane takes in the one 1, 2, 4 and 8 lanes before it.
template <class Function, class Lanes>
DOCCC_INLINE Lanes scan_lanes(Lanes totals) {
  decltype(totals < totals) lane{};
#pragma GCC unroll 16
  for (int i = 0; i < simd::kLanes<Lanes>; ++i) lane[i] = i;
#pragma GCC unroll 4
  for (int reach = 1; reach < simd::kLanes<Lanes>; reach *= 2) {
    // A negative index counts from the end of the second vector.
    const Lanes earlier = simd::shuffle(totals, simd::splat(Function::start()), lane - reach);
    totals = Function::combine(earlier, totals);
  }
  return totals;
}

constexpr int kEarlyElements = 128;  // of a row. They set records too often for a branch to be predicted.

template <class Mask>
DOCCC_INLINE bool all_of(Mask mask) {
  return simd::reduce(mask, [](auto a, auto b) { return a & b; });
}

// Whether the elements leave a running extreme as it is, as most of a long row's do. A NaN never does.
template <class Function, class Lanes>
DOCCC_INLINE bool sets_no_record(Function, Lanes, Lanes) {
  return false;
}
template <class V, class Lanes>
DOCCC_INLINE bool sets_no_record(cummax<V>, Lanes before, Lanes elements) {
  return all_of(elements < before);
}
template <class V, class Lanes>
DOCCC_INLINE bool sets_no_record(cummin<V>, Lanes before, Lanes elements) {
  return all_of(elements > before);
}

// Carries `total` along contiguous elements, and stores each running total if STORES.
template <class Function, bool STORES, class T, class Total>
DOCCC_INLINE void along_row(const T* x, T* y, int64_t length, Total& carried) {
  Total total = carried;
  int64_t i = 0;
  if constexpr (kRegroups<Function, T>) {
    using Lanes = Totals<Function>;
    constexpr int lanes = simd::kLanes<Lanes>;
    Lanes before = simd::splat(total);
    for (; i + lanes <= length; i += lanes) {
      const Lanes elements = load_lanes<Lanes>(x + i);
      if (i >= kEarlyElements && sets_no_record(Function{}, before, elements)) {
        if (STORES) store_lanes(y + i, before);
        continue;
      }
      const Lanes own = scan_lanes<Function>(elements);
      if (STORES) store_lanes(y + i, Function::combine(before, own));
      before = Function::combine(before, simd::splat(own[lanes - 1]));
    }
    total = before[0];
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
  if constexpr (kHasVectors<Function, T>) {
    using Lanes = Totals<Function>;
    for (; i + simd::kLanes<Lanes> <= width; i += simd::kLanes<Lanes>) {
      const Lanes sums = Function::combine(load_lanes<Lanes>(totals + i), load_lanes<Lanes>(x + i));
      store_lanes(totals + i, sums);
      if (STORES) store_lanes(y + i, sums);
    }
  }
  for (; i < width; ++i) {
    totals[i] = Function::combine(totals[i], Function::of(load(x + i)));
    if (STORES) store(y + i, Function::value(totals[i]));
  }
}

constexpr int kFewColumns = 7;  // They fill no vector, so their totals are better kept in registers.

template <class Function, bool STORES, class T, class Total>
DOCCC_INLINE void down_columns(const T* x, T* y, int64_t lines, int64_t pitch, int64_t width,
                               Total* carried) {
  Total totals[kFewColumns];
#pragma GCC unroll kFewColumns
  for (int i = 0; i < kFewColumns; ++i) totals[i] = i < width ? carried[i] : Function::start();
  for (int64_t at = 0; at < lines * pitch; at += pitch) {
#pragma GCC unroll kFewColumns
    for (int i = 0; i < kFewColumns; ++i) {
      if (i >= width) continue;
      totals[i] = Function::combine(totals[i], Function::of(load(x + at + i)));
      if (STORES) store(y + at + i, Function::value(totals[i]));
    }
  }
#pragma GCC unroll kFewColumns
  for (int i = 0; i < kFewColumns; ++i) {
    if (i < width) carried[i] = totals[i];
  }
}

}  // namespace scanning

// A step takes `per_step` indices of the outer axis, one of the `parts` of the rows, and `width` indices of
// the inner axis. With several parts, a first kernel that stores nothing else fills `part_totals`, which is
// [outer, parts, inner]. It is inlined, so that the compiler knows the sizes of short loops.
template <class Function, bool STORES, class T>
DOCCC_INLINE void scan(const T* x, T* y, Rows rows, int64_t step, int64_t per_step, int64_t parts,
                       int64_t width, uint64_t* part_totals = nullptr) {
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
    } else if (columns <= scanning::kFewColumns) {
      scanning::down_columns<Function, STORES>(x + at, y + at, part.size(), rows.inner, columns, totals);
    } else {
      for (int64_t line = 0; line < part.size(); ++line, at += rows.inner) {
        scanning::across_rows<Function, STORES>(x + at, y + at, columns, totals);
      }
    }
    for (int64_t i = 0; !STORES && i < columns; ++i) total_of(number, i) = totals[i];
  }
}

}  // namespace doccc
