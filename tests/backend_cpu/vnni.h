// The two instructions of AVX-VNNI that kernels use, as Intel's manual defines them, for a CPU that lacks them.
#pragma once

#include <stdint.h>

namespace emulated {

typedef int32_t Lanes __attribute__((vector_size(32)));

// Adds to each lane the products of the Left and Right numbers that lie in it. The sum wraps around.
template <class Left, class Right>
__attribute__((noinline)) Lanes dot_products(Lanes sum, Lanes a, Lanes b) {
  constexpr int kInLane = sizeof(int32_t) / sizeof(Left);
  Left left[8 * kInLane];
  Right right[8 * kInLane];
  __builtin_memcpy(left, &a, sizeof a);
  __builtin_memcpy(right, &b, sizeof b);
  for (int i = 0; i < 8 * kInLane; ++i) sum[i / kInLane] = uint32_t(sum[i / kInLane]) + left[i] * right[i];
  return sum;
}

}  // namespace emulated

#define __AVXVNNI__ 1
#define __builtin_ia32_vpdpbusd_v8si emulated::dot_products<uint8_t, int8_t>
#define __builtin_ia32_vpdpwssd_v8si emulated::dot_products<int16_t, int16_t>
#define __builtin_ia32_vpdpbusd256 __builtin_ia32_vpdpbusd_v8si
#define __builtin_ia32_vpdpwssd256 __builtin_ia32_vpdpwssd_v8si
