// The microkernels that move elements from lane to lane.
#pragma once

#include "doccc/cpu/integers.h"
#include "doccc/cpu/narrow.h"

namespace doccc {

// Interleaves two rows within each of their groups of `Group` elements, in runs of `Run`. It takes the first
// halves of the groups, or with `second` the second.
template <class T, int Run, int Group>
DOCCC_INLINE simd::Vector<T> zipped(simd::Vector<T> a, simd::Vector<T> b, bool second) {
  constexpr int lanes = simd::kLanes<simd::Vector<T>>;
  simd::Mask<T> picks{};
#pragma GCC unroll 16
  for (int i = 0; i < lanes; ++i) {
    const int run = i % Group / Run;
    picks[i] = i / Group * Group + second * Group / 2 + run / 2 * Run + i % Run + run % 2 * lanes;
  }
  return simd::shuffle(a, b, picks);
}

// Transposes each square of Group / Run rows, which lie `Run` apart, and as many runs. Interleaving the two
// halves of its rows rotates the bits of a run's position by one.
template <class T, int Run, int Group>
DOCCC_INLINE void transpose_runs(simd::Vector<T>* rows) {
  constexpr int lanes = simd::kLanes<simd::Vector<T>>, side = Group / Run;
#pragma GCC unroll 4
  for (int round = 1; round < side; round *= 2) {
    simd::Vector<T> mixed[lanes];
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) {
      const int place = i % Group / Run, first = i - place * Run + place / 2 * Run;
      mixed[i] = zipped<T, Run, Group>(rows[first], rows[first + Group / 2], place % 2);
    }
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) rows[i] = mixed[i];
  }
}

// Shuffles within 16 bytes are the cheap ones, so squares of that width go first, and then move as wholes.
template <class T>
DOCCC_INLINE void transpose_square(simd::Vector<T>* rows) {
  constexpr int quad = 16 / sizeof(T);
  transpose_runs<T, 1, quad>(rows);
  transpose_runs<T, quad, simd::kLanes<simd::Vector<T>>>(rows);
}

// Copies the elements (i, j) of a tile. `source` is contiguous in i, and `target` in j.
template <class T, class Source, class Target>
DOCCC_INLINE void transpose(int64_t height, int64_t width, Source source, Target target) {
  constexpr int lanes = simd::kLanes<simd::Vector<T>>;
  for (int64_t i = 0; i < height; i += lanes) {
    for (int64_t j = 0; j < width; j += lanes) {
      simd::Vector<T> square[lanes];
#pragma GCC unroll 16
      for (int k = 0; k < lanes; ++k) {
        square[k] = simd::load(source(i, smaller(j + k, width - 1)), simd::Range{0, height - i});
      }
      transpose_square<T>(square);
#pragma GCC unroll 16
      for (int k = 0; k < lanes; ++k) {
#if defined(__AVX512F__)
        // If g++ 12 saw through the shuffles, it would fetch each byte from its row, one at a time.
        if constexpr (sizeof(*target(i, j)) < sizeof(T)) asm("" : "+v"(square[k]));
#endif
        if (i + k < height) simd::store(target(i + k, j), square[k], simd::Range{0, width - j});
      }
    }
  }
}

// Stores the elements of `Rows` rows in turn, as dot products read them. The rows are whole vectors, and
// follow each other. Floats are rounded to bfloat16.
template <int Rows, class From, class To>
DOCCC_INLINE void interleave(const From* rows, int64_t width, To* packed) {
  auto bits_at = [](const From* from) {
    if constexpr (sizeof(To) == 2) return simd::zero_extended(simd::to_bf16(simd::load(from, simd::All{})));
    if constexpr (sizeof(To) == 1) return simd::Words(simd::load((const uint8_t*)from, simd::All{}));
  };
  for (int64_t j = 0; j < width; j += simd::kLanes<simd::Words>) {
    simd::Words lanes{};
#pragma GCC unroll 4
    for (int i = 0; i < Rows; ++i) lanes |= bits_at(rows + i * width + j) << 8 * sizeof(To) * i;
    if constexpr (Rows * sizeof(To) == 4) simd::write(packed + Rows * j, lanes, simd::All{});
    if constexpr (Rows * sizeof(To) == 2) simd::store((uint16_t*)packed + j, simd::Ints(lanes), simd::All{});
  }
}

// The same for two rows whose elements fill their lanes, such as the parts of complex numbers.
template <class T>
DOCCC_INLINE void interleave_pair(const T* rows, int64_t width, T* pairs) {
  constexpr int lanes = simd::kLanes<simd::Vector<T>>;
  for (int64_t j = 0; j < width; j += lanes) {
    const auto first = simd::load(rows + j, simd::All{}), second = simd::load(rows + width + j, simd::All{});
    simd::store(pairs + 2 * j, zipped<T, 1, lanes>(first, second, false), simd::All{});
    simd::store(pairs + 2 * j + lanes, zipped<T, 1, lanes>(first, second, true), simd::All{});
  }
}

}  // namespace doccc
