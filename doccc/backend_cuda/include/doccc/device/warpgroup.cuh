// The microkernel for `wgmma`, the ring of stages that feeds it, and split-K over a cluster.
#pragma once

#include "doccc/constants.h"
#include "doccc/device/hopper.cuh"
#include "doccc/device/mma.cuh"
#include "doccc/device/wgmma.cuh"

namespace doccc {

static_assert(sizeof(Barrier) == kBarrierBytes);

// One thread's place in a ring of STAGES buffers. One thread fills them through TMA, and the
// warpgroups drain them. `barriers` has room for 2 * STAGES.
template <int STAGES>
struct Ring {
  Barrier* barriers;
  int stage = 0;
  int parity = 0;

  // `readers` counts the warpgroups, or else the warps, that release each stage.
  DOCCC_INLINE void create(int readers) const {
    for (int s = 0; s < STAGES; s++) {
      initialize(barriers + s, 1);
      initialize(barriers + STAGES + s, readers);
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

  // Once a warp has used all that it loaded from this stage.
  DOCCC_INLINE void release_by_warp() const {
    if (elect_one()) arrive(barriers + STAGES + stage);
  }

  DOCCC_INLINE void advance() {
    if (++stage == STAGES) {
      stage = 0;
      parity ^= 1;
    }
  }
};

// A persistent block's tile in a round. Every other round is dealt backwards, so blocks get about equal work
// where tiles become shorter and shorter.
template <class Index>
DOCCC_INLINE Index tile_of_round(Index round) {
  return round * block_count() + (round % 2 ? block_count() - 1 - block_index() : block_index());
}

// Lets GROUPS warpgroups do something one after the other, round and round. `barriers` has one for each.
template <int GROUPS>
struct Turns {
  Barrier* barriers;
  int group;
  int parity = group == 0;  // the first turn waits for no one

  // Every warp arrives, so that none can sleep through its turn while the others go round.
  DOCCC_INLINE void create() const {
    for (int g = 0; g < GROUPS; g++) initialize(barriers + g, 4);
  }

  DOCCC_INLINE void take() {
    wait(barriers + group, parity);
    parity ^= 1;
  }

  DOCCC_INLINE void pass() const {
    if (elect_one()) arrive(barriers + (group + 1 == GROUPS ? 0 : group + 1));
  }
};

// ptxas moves a wait for products above the arithmetic that was to overlap them, but not above a branch.
// Waiting for a barrier is a branch, and this one is always open.
struct SchedulingFence {
  Barrier* barrier;

  DOCCC_INLINE void create() const { initialize(barrier, 1); }
  DOCCC_INLINE void hold() const { wait(barrier, 1); }
};

template <class Sum, int R, int C>
DOCCC_INLINE void pin_all(Sum (&accumulator)[R][C]) {
#pragma unroll
  for (int n = 0; n < R * C; n++) pin(accumulator[n / C][n % C]);
}

// A tile from `row` on: its address, the distances between its panels and between its groups of eight rows,
// and the width of its swizzle. Addresses and distances count in 16 bytes.
template <class Tile>
DOCCC_INLINE uint64_t describe(Tile tile, int row) {
  constexpr uint64_t kSwizzle = Tile::kPanelBytes == 128 ? 1 : Tile::kPanelBytes == 64 ? 2 : 3;
  constexpr uint64_t kPanelDistance = Tile::kRows * Tile::kPanelBytes / 16;
  constexpr uint64_t kGroupDistance = 8 * Tile::kPanelBytes / 16;
  const uint32_t start = (shared_address(tile.data) + row * Tile::kPanelBytes) % 0x40000 / 16;
  return start | kPanelDistance << 16 | kGroupDistance << 32 | kSwizzle << 62;
}

// What a descriptor gains from the start of a row to its byte `offset`.
template <class Tile>
DOCCC_INLINE unsigned along_row(unsigned offset) {
  return (offset / Tile::kPanelBytes * Tile::kRows * Tile::kPanelBytes + offset % Tile::kPanelBytes) / 16;
}

// An operand from its row or column `first` on, over the 32 bytes of depth of `step`. A K-major tile is
// [row or column][depth]. An MN-major one is [depth][row or column], and `first` then starts a panel.
template <bool MN_MAJOR, class T, int ROWS, int COLUMNS>
DOCCC_INLINE uint64_t describe_step(SharedTile<T, ROWS, COLUMNS> tile, int first, int step) {
  using Tile = decltype(tile);
  if constexpr (MN_MAJOR) {
    constexpr unsigned kStepBytes = 32 / sizeof(T) * Tile::kPanelBytes;
    return describe(tile, 0) + along_row<Tile>(first * sizeof(T)) + step * kStepBytes / 16;
  } else {
    return describe(tile, first) + along_row<Tile>(32 * step);
  }
}

// Starts to add the product of two tiles to the sums, or else it OVERWRITES them. `group` is this thread's
// warpgroup.
template <class Multiply, bool M_MAJOR = false, bool N_MAJOR = false, bool OVERWRITES = false, class Sum,
          int R, int C, class T, int ROWS, int COLUMNS, class Right>
DOCCC_INLINE void multiply_wgmma(Sum (&accumulator)[R][C], SharedTile<T, ROWS, COLUMNS> left, Right right,
                                 int group) {
  constexpr int kSteps = (M_MAJOR ? ROWS : COLUMNS) * sizeof(T) / 32;
  constexpr int kSlabRows = (M_MAJOR ? COLUMNS : ROWS) / (R / 2);
  begin_products();
#pragma unroll
  for (int step = 0; step < kSteps; step++) {
#pragma unroll
    for (int slab = 0; slab < R / 2; slab++) {
      const uint64_t a = describe_step<M_MAJOR>(left, slab * kSlabRows + group * 64, step);
      const uint64_t b = describe_step<N_MAJOR>(right, 0, step);
      if constexpr (OVERWRITES) {
        if (step == 0) {
          wgmma<M_MAJOR, N_MAJOR, true>(Multiply{}, accumulator[2 * slab], accumulator[2 * slab + 1], a, b);
          continue;
        }
      }
      if constexpr (M_MAJOR || N_MAJOR) {
        wgmma<M_MAJOR, N_MAJOR>(Multiply{}, accumulator[2 * slab], accumulator[2 * slab + 1], a, b);
      } else {
        wgmma(Multiply{}, accumulator[2 * slab], accumulator[2 * slab + 1], a, b);
      }
    }
  }
  commit_products();
}

// The left operand of a convolution over ROWS results. `pixels` holds its first tap, and each further one
// starts DILATION rows on. A swizzle follows the address, so tensor cores can start at any row.
template <int ROWS, int DILATION, class Tile>
struct Taps {
  Tile pixels;
};

template <int ROWS, int DILATION, class Tile>
DOCCC_INLINE Taps<ROWS, DILATION, Tile> taps_of(Tile pixels) {
  return {pixels};
}

// Starts to add the products of all taps, whose weights lie side by side in `right`.
template <class Multiply, class Sum, int R, int C, int ROWS, int DILATION, class Left, class Right>
DOCCC_INLINE void multiply_wgmma(Sum (&accumulator)[R][C], Taps<ROWS, DILATION, Left> left, Right right,
                                 int group) {
  constexpr int kStepsOfATap = Left::kRowBytes / 32;
  const uint64_t first = describe(left.pixels, group * 64);
  begin_products();
#pragma unroll
  for (int step = 0; step < int(Right::kRowBytes / 32); step++) {
#pragma unroll
    for (int slab = 0; slab < R / 2; slab++) {
      const int row = slab * ROWS / (R / 2) + step / kStepsOfATap * DILATION;
      const uint64_t a = first + (row * Left::kRowBytes + step % kStepsOfATap * 32) / 16;
      const uint64_t b = describe_step<false>(right, 0, step);
      wgmma(Multiply{}, accumulator[2 * slab], accumulator[2 * slab + 1], a, b);
    }
  }
  commit_products();
}

// Another product's sums, rounded to halves and laid out as the left operand of a product over DEPTH.
template <class T, int DEPTH, int SLABS = 1>
struct LeftFragments {
  uint32_t words[DEPTH / 16 * SLABS][4];

  DOCCC_INLINE void set(const float (&accumulator)[2 * SLABS][DEPTH / 4]) {
#pragma unroll
    for (int n = 0; n < DEPTH / 16 * SLABS; n++) {
      left_fragment<T, 2 * SLABS>(words[n], accumulator, n % SLABS, n / SLABS);
    }
    pin_all(words);
  }
};

// Starts to add the product of such an operand and `right`, which is [depth][column].
template <class Multiply, int R, int C, int DEPTH, int SLABS, class Right>
DOCCC_INLINE void multiply_wgmma(float (&accumulator)[R][C], LeftFragments<Multiply, DEPTH, SLABS>& left,
                                 Right right, int) {
  pin_all(accumulator);
  begin_products();
#pragma unroll
  for (int n = 0; n < DEPTH / 16 * SLABS; n++) {
    const int slab = n % SLABS;
    wgmma(Multiply{}, accumulator[2 * slab], accumulator[2 * slab + 1], left.words[n],
          describe(right, n / SLABS * 16));
  }
  commit_products();
}

template <class Multiply, int R, int C, int LEFT_C, class Right>
DOCCC_INLINE void multiply_wgmma(float (&accumulator)[R][C], const float (&left)[R][LEFT_C], Right right,
                                 int group) {
  LeftFragments<Multiply, 4 * LEFT_C, R / 2> fragments;
  fragments.set(left);
  multiply_wgmma<Multiply>(accumulator, fragments, right, group);
}

template <class Sum, int R, int C>
DOCCC_INLINE void finish_products(Sum (&accumulator)[R][C]) {
  wait_for_products<0>();
  pin_all(accumulator);
}

// Gives each lane eight neighbouring columns, where the tensor cores gave it two in every eight. The four
// lanes of a row transpose each 4 by 4 block of pairs, in two rounds of exchanges.
template <class T, int R, int C>
DOCCC_INLINE void regroup_columns(T (&accumulator)[R][C]) {
#pragma unroll
  for (int mask = 1; mask <= 2; mask++) {
    const bool is_upper = thread_index() & mask;
#pragma unroll
    for (int n = 0; n < R * C; n++) {
      if (n / 2 & mask) continue;
      T &low = accumulator[n / C][n % C], &high = accumulator[n / C][n % C + 2 * mask];
      const T taken = exchange(is_upper ? low : high, mask);
      low = is_upper ? taken : low;
      high = is_upper ? high : taken;
    }
  }
}

// Adds up the sums of a cluster's SPLIT blocks in a fixed order. The tile's rows are dealt out among the
// first OWNERS blocks, so all of an owner's threads have a part in the epilogue of its few rows.
template <class Sum, int SPLIT, int OWNERS, int ROWS, int COLUMNS>
struct ClusterSum {
  static constexpr int kShare = ROWS / OWNERS;
  static constexpr int kPitch = COLUMNS + kClusterRowPadding;

  Sum* slots;  // [SPLIT][kShare][kPitch]
  Barrier* arrived;
  int rank;

  DOCCC_INLINE void create() const {
    initialize(arrived, 1);
    if (rank < OWNERS) arrive_expecting(arrived, SPLIT * kShare * COLUMNS * sizeof(Sum));
  }

  // Each RUN of a lane's sums are neighbouring columns.
  template <int RUN>
  DOCCC_INLINE void scatter(const Sum (&accumulator)[2][COLUMNS / 4]) const {
#pragma unroll
    for (int r = 0; r < 2; r++) {
      const unsigned row = first_row_of_warp<ROWS, 2>(0) + 8 * r + thread_index() % 32 / 4;
      Sum* slot = slots + (rank * kShare + row % kShare) * kPitch + thread_index() % 4 * RUN;
#pragma unroll
      for (int c = 0; c < COLUMNS / 4; c += 4) {
        float words[4];
#pragma unroll
        for (int n = 0; n < 4; n++) words[n] = reinterpret<float>(accumulator[r][c + n]);
        send(slot + c / RUN * 4 * RUN + c % RUN, arrived, row / kShare, words);
      }
    }
  }

  // Neighbouring threads share a row, and take turns at VECTOR columns.
  template <int VECTOR, int C>
  DOCCC_INLINE void gather(Sum (&totals)[1][C]) const {
    constexpr int kPerRow = COLUMNS / C;
    const Sum* slot = slots + thread_index() / kPerRow * kPitch + thread_index() % kPerRow * VECTOR;
    wait(arrived, 0);
#pragma unroll
    for (int source = 0; source < SPLIT; source++) {
#pragma unroll
      for (int c = 0; c < C; c += VECTOR) {
        const auto part = load<VECTOR>(slot + source * kShare * kPitch + c * kPerRow);
#pragma unroll
        for (int v = 0; v < VECTOR; v++) totals[0][c + v] = source ? add(totals[0][c + v], part[v]) : part[v];
      }
    }
  }
};

}  // namespace doccc
