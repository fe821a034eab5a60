// The microkernel for `mma.sync` in float64, which rounds no factor.
//
// Of each eight depths a lane takes 2t and 2t + 1, where the instruction expects t and t + 4. Both operands
// agree on that, and it is how another product's sums lie.
#pragma once

#include "doccc/device/shared_tile.cuh"

namespace doccc {

using DepthPair = Lanes<double, 2>;

template <int R, int ROWS, int DEPTH>
DOCCC_INLINE DepthPair left_pair(SharedTile<double, ROWS, DEPTH> left, int r, int step) {
  const int lane = thread_index() % 32;
  const auto rows = left.from_row(first_row_of_warp<ROWS, R>(r / 2) + r % 2 * 8);
  return load<2>(rows.at(lane / 4, 8 * step + lane % 4 * 2));
}

template <int R, int C>
DOCCC_INLINE DepthPair left_pair(const double (&left)[R][C], int r, int step) {
  return {{left[r][2 * step], left[r][2 * step + 1]}};
}

// For the eight columns from `column` on.
template <bool DEPTH_LAST, class Right>
DOCCC_INLINE DepthPair right_pair(Right right, int column, int step) {
  const int own = thread_index() % 32 / 4, depth = thread_index() % 4 * 2;
  if constexpr (DEPTH_LAST) {
    return load<2>(right.from_row(column).at(own, 8 * step + depth));
  } else {
    const Right rows = right.from_row(8 * step);
    return {{*rows.at(depth, column + own), *rows.at(depth + 1, column + own)}};
  }
}

// `right` is [column][depth] if DEPTH_LAST, and otherwise [depth][column].
template <class Multiply, bool DEPTH_LAST, int R, int C, class Left, class Right>
DOCCC_INLINE void multiply_mma(double (&accumulator)[R][C], const Left& left, Right right) {
  constexpr int kSteps = (DEPTH_LAST ? Right::kColumns : Right::kRows) / 8;
#pragma unroll
  for (int step = 0; step < kSteps; step++) {
    double a[R / 2][4];
#pragma unroll
    for (int r = 0; r < R; r++) {
      const DepthPair pair = left_pair<R>(left, r, step);
      a[r / 2][r % 2] = pair[0];
      a[r / 2][r % 2 + 2] = pair[1];
    }
#pragma unroll
    for (int c = 0; c < C; c += 2) {
      const DepthPair b = right_pair<DEPTH_LAST>(right, 4 * c, step);
#pragma unroll
      for (int r = 0; r < R; r += 2) mma(&accumulator[r][c], &accumulator[r + 1][c], a[r / 2], b[0], b[1]);
    }
  }
}

}  // namespace doccc
