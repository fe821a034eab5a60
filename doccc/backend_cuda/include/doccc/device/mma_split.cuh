// The microkernel for float32 on `mma.sync`: splits each factor into two tf32 parts, for three products.
#pragma once

#include "doccc/device/mma.cuh"

namespace doccc {

// A float32 fragment as two that add up to it, to 22 bits.
struct SplitFragment {
  uint32_t high[4], low[4];

  // An infinity in the high part would meet the other factor's low part, which may be zero or of either sign.
  // So the high part stays finite, and leaves the infinity to the low one.
  DOCCC_INLINE explicit SplitFragment(const uint32_t (&whole)[4]) {
    constexpr float kLargestTf32 = 0x1.ffcp127f;
    constexpr uint32_t kDroppedBits = 0x1fff;
#pragma unroll
    for (int n = 0; n < 4; n++) {
      const float value = reinterpret<float>(whole[n]);
      const float finite = ::fmaxf(::fminf(value, kLargestTf32), -kLargestTf32);
      high[n] = (reinterpret<uint32_t>(finite) + kDroppedBits / 2) & ~kDroppedBits;
      low[n] = reinterpret<uint32_t>(value - reinterpret<float>(high[n]));
    }
  }
};

// Adds the product of 16 rows and the eight columns in `half` of `b`. Tensor cores truncate as they add, so
// the terms start from zero, smallest first, and only their total is added to the running sums.
DOCCC_INLINE void add_split_product(float* top, float* bottom, const SplitFragment& a, const SplitFragment& b,
                                    int half) {
  float terms[4] = {};
  mma(tf32{}, terms, terms + 2, a.low, b.high[2 * half], b.high[2 * half + 1]);
  mma(tf32{}, terms, terms + 2, a.high, b.low[2 * half], b.low[2 * half + 1]);
  mma(tf32{}, terms, terms + 2, a.high, b.high[2 * half], b.high[2 * half + 1]);
  top[0] += terms[0];
  top[1] += terms[1];
  bottom[0] += terms[2];
  bottom[1] += terms[3];
}

// `right` is [column][depth] if DEPTH_LAST, and otherwise [depth][column].
template <class Multiply, bool DEPTH_LAST, int R, int C, class Left, class Right>
DOCCC_INLINE void multiply_mma_split(float (&accumulator)[R][C], const Left& left, Right right) {
  constexpr int kSteps = (DEPTH_LAST ? Right::kColumns : Right::kRows) / 8;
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
      for (int n = 0; n < R; n++) {
        const int slab = n / 2, half = n % 2;
        float *top = &accumulator[2 * slab][c + 2 * half], *bottom = &accumulator[2 * slab + 1][c + 2 * half];
        add_split_product(top, bottom, SplitFragment(a[slab]), SplitFragment(b), half);
      }
    }
  }
}

}  // namespace doccc
