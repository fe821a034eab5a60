// The microkernels that move elements from lane to lane.
#pragma once

#include "doccc/cpu/integers.h"
#include "doccc/cpu/narrow.h"

namespace doccc {

// Interleaving the two halves of the rows rotates the bits of an element's position by one.
template <class T>
DOCCC_INLINE void transpose_square(simd::Vector<T>* rows) {
  constexpr int lanes = simd::kLanes<simd::Vector<T>>;
  simd::Mask<T> low{};
#pragma GCC unroll 16
  for (int i = 0; i < lanes; ++i) low[i] = i / 2 + i % 2 * lanes;
#pragma GCC unroll 4
  for (int round = 1; round < lanes; round *= 2) {
    simd::Vector<T> mixed[lanes];
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) {
      mixed[i] = __builtin_shuffle(rows[i / 2], rows[(i + lanes) / 2], low + i % 2 * lanes / 2);
    }
#pragma GCC unroll 16
    for (int i = 0; i < lanes; ++i) rows[i] = mixed[i];
  }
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
        if (i + k < height) simd::store(target(i + k, j), square[k], simd::Range{0, width - j});
      }
    }
  }
}

// Rounds two rows of whole vectors to bfloat16, and stores their elements in turn, as dot products read them.
DOCCC_INLINE void interleave(const float* even, const float* odd, int64_t width, bf16* pairs) {
  for (int64_t j = 0; j < width; j += simd::kLanes<simd::Floats>) {
    const simd::Words low = simd::zero_extended(simd::to_bf16(simd::load(even + j, simd::All{})));
    const simd::Words high = simd::zero_extended(simd::to_bf16(simd::load(odd + j, simd::All{})));
    simd::write(pairs + 2 * j, low | high << 16, simd::All{});
  }
}

}  // namespace doccc
