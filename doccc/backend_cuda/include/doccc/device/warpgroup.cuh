// The leaf for `wgmma`, the ring of stages that feeds it, and the sum over a cluster that splits the depth.
#pragma once

#include "doccc/device/hopper.cuh"
#include "doccc/device/shared_tile.cuh"
#include "doccc/device/wgmma.cuh"

namespace doccc {

// One thread's place in a ring of STAGES buffers. One thread fills them through the copy engine, and the
// warpgroups drain them. `barriers` has room for 2 * STAGES.
template <int STAGES>
struct Ring {
  Barrier* barriers;
  int stage = 0;
  int parity = 0;

  DOCCC_INLINE void create(int warpgroups) const {
    for (int s = 0; s < STAGES; s++) {
      initialize(barriers + s, 1);
      initialize(barriers + STAGES + s, warpgroups);
    }
  }

  DOCCC_INLINE Barrier* full() const { return barriers + stage; }

  DOCCC_INLINE void begin_filling(int bytes) const {
    wait(barriers + STAGES + stage, parity ^ 1);
    arrive_expecting(full(), bytes);
  }

  DOCCC_INLINE void wait_until_full() const { wait(full(), parity); }

  // Once a warpgroup's products from the stage before this one are done.
  DOCCC_INLINE void release_previous() const {
    if (thread_index() % 128 == 0) arrive(barriers + STAGES + (stage == 0 ? STAGES : stage) - 1);
  }

  DOCCC_INLINE void advance() {
    if (++stage == STAGES) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// Start address, the distance between groups of eight rows, and the width of the swizzle.
template <class Tile>
DOCCC_INLINE uint64_t describe(Tile tile, int row) {
  static_assert(Tile::kRowBytes == Tile::kPanelBytes);
  constexpr uint64_t kSwizzle = Tile::kRowBytes == 128 ? 1 : Tile::kRowBytes == 64 ? 2 : 3;
  constexpr uint64_t kGroupDistance = 8 * Tile::kRowBytes / 16;
  const uint32_t start = (shared_address(tile.data) + row * Tile::kRowBytes) % 0x40000 / 16;
  return start | uint64_t(1) << 16 | kGroupDistance << 32 | kSwizzle << 62;
}

// Starts to add the product of two tiles to the sums. `group` is this thread's warpgroup.
template <class Multiply, int R, int C, class Left, class Right>
DOCCC_INLINE void multiply_wgmma(float (&sums)[R][C], Left left, Right right, int group) {
  const uint64_t b = describe(right, 0);
  begin_products();
#pragma unroll
  for (unsigned step = 0; step < Left::kRowBytes / 32; step++) {
#pragma unroll
    for (int slab = 0; slab < R / 2; slab++) {
      const uint64_t a = describe(left, slab * (Left::kRows / (R / 2)) + group * 64);
      wgmma(Multiply{}, sums[2 * slab], sums[2 * slab + 1], a + 2 * step, b + 2 * step);
    }
  }
  commit_products();
}

template <int R, int C>
DOCCC_INLINE void finish_products(float (&sums)[R][C]) {
  wait_for_products<0>();
#pragma unroll
  for (int n = 0; n < R * C; n++) pin(sums[n / C][n % C]);
}

// Adds up the sums of a cluster's SPLIT blocks in a fixed order. The tile's rows are dealt out among the first
// OWNERS blocks, so all of an owner's threads have a part in the epilogue of its few rows.
template <int SPLIT, int OWNERS, int ROWS, int COLUMNS>
struct ClusterSum {
  static constexpr int kShare = ROWS / OWNERS;
  static constexpr int kPitch = COLUMNS + 16;  // keeps neighbouring rows out of each other's banks

  float* slots;  // [SPLIT][kShare][kPitch]
  Barrier* arrived;
  int rank;

  DOCCC_INLINE void create() const {
    initialize(arrived, 1);
    if (rank < OWNERS) arrive_expecting(arrived, SPLIT * kShare * COLUMNS * sizeof(float));
  }

  // The weights are packed so that each four of a lane's sums are neighbouring columns.
  DOCCC_INLINE void scatter(const float (&sums)[2][COLUMNS / 4]) const {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const unsigned row = first_row_of_warp<ROWS, 2>(0) + 8 * r + thread_index() % 32 / 4;
      float* slot = slots + (rank * kShare + row % kShare) * kPitch + thread_index() % 4 * 4;
#pragma unroll
      for (int c = 0; c < COLUMNS / 4; c += 4) send(slot + 4 * c, arrived, row / kShare, &sums[r][c]);
    }
  }

  // Neighbouring threads share a row, and take turns at VECTOR columns.
  template <int VECTOR, int C>
  DOCCC_INLINE void gather(float (&totals)[1][C]) const {
    constexpr int kPerRow = COLUMNS / C;
    const float* slot = slots + thread_index() / kPerRow * kPitch + thread_index() % kPerRow * VECTOR;
    wait(arrived, 0);
#pragma unroll
    for (int source = 0; source < SPLIT; source++) {
#pragma unroll
      for (int c = 0; c < C; c += VECTOR) {
        const auto part = load<VECTOR>(slot + source * kShare * kPitch + c * kPerRow);
#pragma unroll
        for (int v = 0; v < VECTOR; v++) totals[0][c + v] = source ? totals[0][c + v] + part[v] : part[v];
      }
    }
  }
};

}  // namespace doccc
