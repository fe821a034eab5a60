// The microkernel for one row times quantized weights, which wait for that row in shared memory.
//
// A block copies all of its weights there while earlier kernels still run. The copies go around L1, whose
// loads end in order: behind the weights, every load of those kernels would take as long as one from memory.
//
// The weights are unpacked as in packed.cuh. `mma` has eight columns for the one row, so a warp takes a group
// of eight units at a time, and gives each a column that is zero in the other units' steps. One accumulator
// then has the sums of all eight, and each is scaled once, by one lane.
#pragma once

#include "doccc/device/hopper.cuh"
#include "doccc/device/packed.cuh"

namespace doccc::packed {

// A block has PANELS panels, or else one of the SLICES of a panel. SPLIT warps share out the depth of each.
// In a slice, the lanes that lack columns take later units.
template <class F, int PANELS, int SPLIT, int SLICES>
struct Row {
  static_assert(F::kBlock == kUnit && (PANELS == 1 || SLICES == 1));
  static constexpr int kWidth = kPanel / SLICES, kUnits = F::kDepth / kUnit;
  static constexpr int kGroup = kSlab, kSteps = kGroup / SLICES;

  // What lies in shared memory ahead of the codes, the scales and the zero points.
  struct Head {
    alignas(kPackedBarrierBytes) Barrier landed;
    alignas(kPackedBarrierBytes) float partial[SPLIT][PANELS * kWidth];
  };

  // Only the first `panels` panels exist, and a block may have none. A barrier must follow.
  template <class W>
  static DOCCC_INLINE void start_copies(const W& weights, int panels, char* shared) {
    if (thread_index() != 0) return;
    const int count = panels < 0 ? 0 : panels < PANELS ? panels : PANELS;
    const int codes = count * F::kPanelBytes / SLICES, blocks = count * F::kScalesInPanel / SLICES;
    const int scales = blocks * sizeof(*weights.scales);
    int zeros = 0;
    if constexpr (W::kHasZeros) zeros = blocks * sizeof(*weights.zeros);

    Barrier* const landed = &head_in(shared).landed;
    initialize(landed, 1);
    publish_barriers();
    arrive_expecting(landed, codes + scales + zeros);
    if (count == 0) return;
    const W copies = copies_in(shared, weights);
    copy_once(copies.codes, weights.codes, codes, landed);
    copy_once(copies.scales, weights.scales, scales, landed);
    if constexpr (W::kHasZeros) copy_once(copies.zeros, weights.zeros, zeros, landed);
  }

  // Comes before a second product's copies, which would otherwise take half of the bandwidth from the
  // first's.
  static DOCCC_INLINE void hold_back_copies(char* shared) {
    if (thread_index() == 0) wait(&head_in(shared).landed, 0);
  }

  // As `Block::multiply`. Only the first warp's accumulators have the row's results.
  template <class Half, int PARTS, int VECTOR, int C, class W, class Left>
  static DOCCC_INLINE void multiply(float (&accumulator)[1][C], const W& weights, int panels, Left left,
                                    char* shared) {
    const unsigned warp = warp_uniform(thread_index() / 32), lane = thread_index() % 32;
    const int panel = warp % PANELS, part = warp / PANELS;
    const int column = panel * kPanel + lane / 4 * kOwnColumns % kWidth;
    Head& head = head_in(shared);

    float totals[kOwnColumns] = {};
    const W copies = copies_in(shared, weights);
    auto runs = runs_of(left, part * kGroup);
    wait(&head.landed, 0);
#pragma unroll 1
    for (int first = part * kGroup; first < kUnits && panel < panels; first += SPLIT * kGroup) {
      const auto row = first + int(lane / 4) < kUnits ? Run<Half, PARTS>::of(runs) : Run<Half, PARTS>{};
      if constexpr (kUnits > SPLIT * kGroup) runs = runs_of(left, first + SPLIT * kGroup);
      add_group(totals, copies, first, column, row);
    }
#pragma unroll
    for (float& total : totals) {
      total = reduce_row<4>(total, [](float a, float b) { return a + b; });
#pragma unroll
      for (int mask = 32 / SLICES; mask < 32; mask *= 2) total += exchange(total, mask);
    }
    if (lane % 4 == 0 && lane < 32 / SLICES) store<kOwnColumns>(&head.partial[part][column], totals);
    sync_block();

#pragma unroll
    for (int c = 0; c < C; c++) {
      const unsigned own = (c / VECTOR * 32 + lane) * VECTOR + c % VECTOR;
      accumulator[0][c] = 0;
      if (warp > 0 || own >= PANELS * kWidth) continue;
#pragma unroll
      for (int other = 0; other < SPLIT; other++) accumulator[0][c] += head.partial[other][own];
    }
  }

 private:
  static DOCCC_INLINE Head& head_in(char* shared) { return *reinterpret_cast<Head*>(shared); }

  template <class W>
  static DOCCC_INLINE W copies_in(char* shared, W weights) {
    constexpr int kBlocks = PANELS * F::kScalesInPanel / SLICES;
    weights.codes = reinterpret_cast<const uint8_t*>(shared + sizeof(Head));
    weights.scales = reinterpret_cast<decltype(W::scales)>(weights.codes + PANELS * F::kPanelBytes / SLICES);
    if constexpr (W::kHasZeros)
      weights.zeros = reinterpret_cast<decltype(W::zeros)>(weights.scales + kBlocks);
    return weights;
  }

  // The last unit stands for those past the end, whose part of the row is zero.
  static DOCCC_INLINE int existing(int unit) {
    return kUnits % kGroup == 0 || unit < kUnits ? unit : kUnits - 1;
  }

  // A lane's run of the row, in the group that starts at the unit `first`.
  template <class Left>
  static DOCCC_INLINE auto runs_of(Left left, int first) {
    constexpr int kRuns = F::kDepth / kRun;
    const int run = first * (kUnit / kRun) + thread_index() % 32u;
    return left(0, run < kRuns ? run : kRuns - 1);
  }

  template <class Half, int PARTS, class W>
  static DOCCC_INLINE void add_group(float (&totals)[kOwnColumns], const W& weights, int first, int column,
                                     const Run<Half, PARTS>& row) {
    constexpr int kWeightParts = W::kHasLevels ? PARTS : 1;
    const unsigned lane = thread_index() % 32;
    const int own_unit = lane / (32 / SLICES);  // of those that the warp takes in one step
    uint32_t level = 0;
    if constexpr (W::kHasLevels) level = reinterpret<uint32_t>(weights.levels[lane % 16]);

    Unit<F, W> unit;
    float accumulator[kOwnColumns][2] = {}, row_sums[2][2] = {};
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
      unit.template load_codes<false>(weights, existing(first + step * SLICES + own_unit), column);
      Run<Half, kWeightParts> columns[kOwnColumns];
#pragma unroll
      for (int c = 0; c < kOwnColumns; c++) columns[c] = unit.template unpack<Half, kWeightParts>(c, level);
      const auto part_of_row = int(lane / 4 / SLICES) == step ? row : Run<Half, PARTS>{};
      add_products(accumulator[0], accumulator[1], columns[0], columns[1], part_of_row);
      add_products(accumulator[2], accumulator[3], columns[2], columns[3], part_of_row);
    }
    if constexpr (!Unit<F, W>::kIsCentred) {
      const uint32_t one = twice<Half>(1);
      const Run<Half, 1> ones{{{one, one, one, one}}};
      add_products(row_sums[0], row_sums[1], ones, ones, row);
    }

    // A lane has the sums of two neighbouring units. In a slice, at most one goes with its own weights.
#pragma unroll
    for (int turn = 0; turn < (SLICES == 1 ? 2 : 1); turn++) {
      const bool is_second = SLICES == 1 ? turn : own_unit % 2;
      const int number = lane % 4 * 2 + is_second;
      if (number % SLICES != own_unit) continue;
      unit.load_scales(weights, existing(first + number), column);
#pragma unroll
      for (int c = 0; c < kOwnColumns; c++) {
        float sum = is_second ? accumulator[c][1] : accumulator[c][0];
        if constexpr (!Unit<F, W>::kIsCentred)
          sum -= unit.zeros[0][c] * (is_second ? row_sums[0][1] : row_sums[0][0]);
        totals[c] += sum * unit.scales[0][c];
      }
    }
  }
};

}  // namespace doccc::packed
