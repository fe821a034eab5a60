// The microkernel for `mma.sync`: adds the product of two tiles to the accumulators, on sm_80 and later.
#pragma once

#include "doccc/device/shared_tile.cuh"

namespace doccc {

// Only float32 that is multiplied as tf32 is rounded here. Other types already were when they were stored.
template <class Stored, class Multiply>
DOCCC_INLINE void round_fragment(uint32_t (&)[4], Stored, Multiply) {}

DOCCC_INLINE void round_fragment(uint32_t (&fragment)[4], float, tf32) {
#pragma unroll
  for (uint32_t& bits : fragment) bits = round_to_tf32(reinterpret<float>(bits));
}

// One slab's part of the left operand, over the 32 bytes of depth of `step`.
template <class Multiply, int R, class T, int ROWS, int DEPTH>
DOCCC_INLINE void left_fragment(uint32_t (&fragment)[4], SharedTile<T, ROWS, DEPTH> left, int slab,
                                int step) {
  const int lane = thread_index() % 32;
  const auto rows = left.from_row(first_row_of_warp<ROWS, R>(slab));
  load_matrices<false>(fragment, rows.at(lane % 16, (2 * step + lane / 16) * (16 / sizeof(T))));
  round_fragment(fragment, T{}, Multiply{});
}

// The same, where the left operand is another product's sums. For tf32 a lane holds depths 2t and 2t + 1
// where the instruction expects t and t + 4, so the right operand is read in that order too.
template <class Multiply, int R, int C>
DOCCC_INLINE void left_fragment(uint32_t (&fragment)[4], const float (&left)[R][C], int slab, int step) {
#pragma unroll
  for (int part = 0; part < 4; part++) {
    const float* row = left[2 * slab + part % 2];
    if constexpr (is_half<Multiply>) {
      const int first = 4 * step + part / 2 * 2;
      fragment[part] = narrow_pair(Multiply{}, row[first], row[first + 1]);
    } else {
      fragment[part] = reinterpret<uint32_t>(row[2 * step + part / 2]);
    }
  }
  round_fragment(fragment, float{}, Multiply{});
}

// Sixteen columns of the right operand, from `column` on.
template <class Multiply, bool DEPTH_LAST, bool PAIRED_DEPTH, class T, int ROWS, int COLUMNS>
DOCCC_INLINE void right_fragment(uint32_t (&fragment)[4], SharedTile<T, ROWS, COLUMNS> right, int column,
                                 int step) {
  const int lane = thread_index() % 32;
  if constexpr (DEPTH_LAST) {
    const int row = lane / 16 * 8 + lane % 8, depth = (2 * step + lane / 8 % 2) * (16 / sizeof(T));
    load_matrices<false>(fragment, right.from_row(column).at(row, depth));
  } else if constexpr (is_half<T>) {
    load_matrices<true>(fragment, right.from_row(16 * step).at(lane % 16, column + lane / 16 * 8));
  } else {
    static_assert(sizeof(T) == 4, "bytes lie along the depth");
#pragma unroll
    for (int part = 0; part < 4; part++) {
      const int depth = PAIRED_DEPTH ? lane % 4 * 2 + part % 2 : lane % 4 + part % 2 * 4;
      fragment[part] =
          reinterpret<uint32_t>(*right.from_row(8 * step).at(depth, column + part / 2 * 8 + lane / 4));
    }
  }
  round_fragment(fragment, T{}, Multiply{});
}

template <class T>
constexpr bool is_in_registers = false;
template <class T, size_t R, size_t C>
constexpr bool is_in_registers<T[R][C]> = true;

// `right` is [column][depth] if DEPTH_LAST, and otherwise [depth][column].
template <class Multiply, bool DEPTH_LAST, class Sum, int R, int C, class Left, class Right>
DOCCC_INLINE void multiply_mma(Sum (&accumulator)[R][C], const Left& left, Right right) {
  constexpr int kSteps = (DEPTH_LAST ? Right::kColumns : Right::kRows) * sizeof(Multiply) / 32;
#pragma unroll
  for (int step = 0; step < kSteps; step++) {
    uint32_t a[R / 2][4];
#pragma unroll
    for (int slab = 0; slab < R / 2; slab++) left_fragment<Multiply, R>(a[slab], left, slab, step);
#pragma unroll
    for (int c = 0; c < C; c += 4) {
      uint32_t b[4];
      right_fragment<Multiply, DEPTH_LAST, is_in_registers<Left>>(b, right, 4 * c, step);
#pragma unroll
      for (int slab = 0; slab < R / 2; slab++) {
        mma(Multiply{}, &accumulator[2 * slab][c], &accumulator[2 * slab + 1][c], a[slab], b[0], b[1]);
        mma(Multiply{}, &accumulator[2 * slab][c + 2], &accumulator[2 * slab + 1][c + 2], a[slab], b[2],
            b[3]);
      }
    }
  }
}

}  // namespace doccc
