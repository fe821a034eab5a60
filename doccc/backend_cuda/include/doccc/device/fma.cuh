// The microkernel for strict float32: adds the product of two tiles to the sums with plain multiply-adds.
#pragma once

#include "doccc/device/shared_tile.cuh"

namespace doccc {

// Adds one depth's products, where `right` is [depth][column].
template <class T, int R, int C, class Right>
DOCCC_INLINE void add_outer_product(T (&accumulator)[R][C], const T (&left)[R], Right right, int depth) {
#pragma unroll
  for (int c = 0; c < C; c += 2) {
    const auto pair = load<2>(right.at(depth, 4 * c + thread_index() % 4 * 2));
#pragma unroll
    for (int r = 0; r < R; r++) {
      accumulator[r][c] += left[r] * pair[0];
      accumulator[r][c + 1] += left[r] * pair[1];
    }
  }
}

// `right` is [column][depth] if DEPTH_LAST, and otherwise [depth][column].
template <class T, bool DEPTH_LAST, int R, int C, int ROWS, int DEPTH, class Right>
DOCCC_INLINE void multiply_fma(T (&accumulator)[R][C], SharedTile<T, ROWS, DEPTH> left, Right right) {
  constexpr int kChunk = 16 / sizeof(T);
  const int lane = thread_index() % 32;
#pragma unroll 2
  for (int depth = 0; depth < DEPTH; depth += kChunk) {
    Lanes<T, kChunk> rows[R];
#pragma unroll
    for (int r = 0; r < R; r++) {
      rows[r] =
          load<kChunk>(left.from_row(first_row_of_warp<ROWS, R>(r / 2) + r % 2 * 8).at(lane / 4, depth));
    }
    if constexpr (DEPTH_LAST) {
#pragma unroll
      for (int c = 0; c < C; c++) {
        const auto column = load<kChunk>(right.from_row(c / 2 * 8).at(lane % 4 * 2 + c % 2, depth));
#pragma unroll
        for (int n = 0; n < R * kChunk; n++) accumulator[n % R][c] += rows[n % R][n / R] * column[n / R];
      }
    } else {
#pragma unroll
      for (int d = 0; d < kChunk; d++) {
        T values[R];
#pragma unroll
        for (int r = 0; r < R; r++) values[r] = rows[r][d];
        add_outer_product(accumulator, values, right, depth + d);
      }
    }
  }
}

// The same, where the left operand is another product's sums. The four lanes of a row pass theirs around.
template <class T, bool DEPTH_LAST, int R, int C, int LEFT_C, class Right>
DOCCC_INLINE void multiply_fma(T (&accumulator)[R][C], const T (&left)[R][LEFT_C], Right right) {
  static_assert(!DEPTH_LAST);
#pragma unroll 1
  for (int mask = 0; mask < 4; mask++) {
#pragma unroll
    for (int c = 0; c < LEFT_C; c++) {
      T values[R];
#pragma unroll
      for (int r = 0; r < R; r++) values[r] = exchange(left[r][c], mask);
      add_outer_product(accumulator, values, right, c / 2 * 8 + (thread_index() % 4 ^ mask) * 2 + c % 2);
    }
  }
}

}  // namespace doccc
