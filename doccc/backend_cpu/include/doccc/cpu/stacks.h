// Brings one channel's bytes from three rows of a window into each 32-bit lane, where one dot product sums them.
//
// That takes as many shuffles as widening the rows would, and a third of the multiplications.
#pragma once

#include "doccc/cpu/integers.h"

#if defined(DOCCC_VNNI)

namespace doccc::simd {

// A byte for each 32-bit lane, as `stacked` takes them: at the vector's start, or with AVX2 all along it.
template <class T, class Lanes>
DOCCC_INLINE Vector<T> load_row(const T* from, Lanes lanes) {
  const auto bytes = read<Narrow<T>>(from, lanes);
  Vector<T> row;
  if constexpr (kBytes == 64) asm("vmovups %1, %x0" : "=v"(row) : "vm"(bytes));
  if constexpr (kBytes == 32) asm("vpbroadcastq %1, %0" : "=v"(row) : "vm"(bytes));
  return row;
}

// Lane i has byte i of each row, and then a zero.
template <class V>
DOCCC_INLINE Ints stacked(V first, V second, V third) {
  // Bytes move only within 16 of them, so each such part first gets the four of each row that it needs.
  const Ints a = bit_cast<Ints>(first), b = bit_cast<Ints>(second), c = bit_cast<Ints>(third);
#if defined(__AVX512F__)
  const Ints two = shuffle(a, b, Ints{0, 16, 0, 0, 1, 17, 0, 0, 2, 18, 0, 0, 3, 19, 0, 0});
  const Ints three = shuffle(two, c, Ints{0, 1, 16, 0, 4, 5, 17, 0, 8, 9, 18, 0, 12, 13, 19, 0});
  constexpr int kPlaces[][3] = {{0, 1, 2}, {0, 1, 2}, {0, 1, 2}, {0, 1, 2}};
#else
  const Ints two = shuffle(a, b, Ints{0, 8, 1, 9, 4, 12, 5, 13});
  const Ints three = shuffle(two, c, Ints{0, 1, 10, 3, 4, 13, 6, 7});
  constexpr int kPlaces[][3] = {{0, 1, 2}, {2, 3, 1}};
#endif
  Vector<int8_t> picks{};
#pragma GCC unroll 64
  for (int i = 0; i < kBytes; ++i) picks[i] = i % 4 < 3 ? 4 * kPlaces[i / 16][i % 4] + i / 4 % 4 : -1;
  Ints lanes;
  asm("vpshufb %2, %1, %0" : "=v"(lanes) : "v"(three), "vm"(picks));
  return lanes;
}

}  // namespace doccc::simd

#endif
