// The microkernel for quantized weights, which go from memory straight to registers and are unpacked there.
//
// The weights are `mma`'s operand of 16 rows, and the product's rows are its operand of 8 columns, so a few
// rows waste little. A warp takes one panel, in units of 32 along the depth. Of each unit, a lane loads eight
// neighbouring depths of four neighbouring columns, and the same depths of one row. Codes are small integers,
// and so exact in 16 bits. A block is summed from zero, and then scaled and added to the totals in float32.
#pragma once

#include "doccc/constants.h"
#include "doccc/device/lanes.cuh"
#include "doccc/packed_weights.h"

namespace doccc::packed {

// A block's first warp asks L2 for some bytes. It takes one `share`, where several blocks need them.
DOCCC_INLINE void prefetch_in_pieces(const void* start, int bytes, int share, int shares) {
  constexpr int kPiece = 4096;
  if (thread_index() >= 32) return;
#pragma unroll 1
  for (int first = (thread_index() * shares + share) * kPiece; first < bytes; first += 32 * shares * kPiece) {
    prefetch_to_l2(static_cast<const char*>(start) + first, bytes - first < kPiece ? bytes - first : kPiece);
  }
}

constexpr int kUnit = 32;
constexpr int kStrip = kPackedStrip;
constexpr int kRun = kPackedRun;
constexpr int kOwnColumns = 4;  // of a lane
constexpr int kSlab = kPackedSlab;

// A lane's run in pairs of halves, as the sum of PARTS parts, from the largest. A pair has the depths n and
// n + 2, since one mask picks those out of a word of codes.
template <class Half, int PARTS>
struct Run {
  uint32_t pairs[PARTS][kRun / 2];

  static DOCCC_INLINE int first_of(int pair) { return pair / 2 * 4 + pair % 2; }

  template <class Values>
  static DOCCC_INLINE Run of(const Values& values) {
    Run run;
#pragma unroll
    for (int pair = 0; pair < kRun / 2; pair++) {
      float low = values[first_of(pair)], high = values[first_of(pair) + 2];
      if constexpr (PARTS == 1) {
        run.pairs[0][pair] = narrow_pair(Half{}, low, high);
      } else {
        // Each part is the leading bits of what is left, so three of bfloat16 add up to a float32 exactly.
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
          const uint32_t bits = pick_bytes(reinterpret<uint32_t>(low), reinterpret<uint32_t>(high), 0x7632);
          run.pairs[part][pair] = bits;
          low -= reinterpret<float>(bits << 16);
          high -= reinterpret<float>(bits & 0xffff0000);
        }
      }
    }
    return run;
  }

  // Halves that need only be put in order.
  static DOCCC_INLINE Run of(const Lanes<Half, kRun>& halves) {
    Run run{};
#pragma unroll
    for (int pair = 0; pair < kRun / 2; pair++) {
      const uint32_t* words = halves.pairs + pair / 2 * 2;
      run.pairs[0][pair] = pick_bytes(words[0], words[1], pair % 2 ? 0x7632 : 0x5410);
    }
    return run;
  }
};

template <class Half>
constexpr bool is_f16 = false;
template <>
constexpr bool is_f16<f16> = true;

// A number that has few enough bits to be exact, in both halves of a word.
template <class Half>
DOCCC_INLINE uint32_t twice(float value) {
  const uint32_t bits = reinterpret<uint32_t>(value), sign = bits >> 16 & 0x8000;
  const uint32_t magnitude = ((bits & 0x7fffffff) >> 13) - ((127 - 15) << 10);
  return (is_f16<Half> ? sign | magnitude : bits >> 16) * 0x10001;
}

// A word of 4-bit codes, less BIAS. In the lowest bits of a power of two, a code counts in units.
template <class Half, int BIAS>
DOCCC_INLINE Run<Half, 1> unpack_nibbles(uint32_t word) {
  constexpr float kPower = is_f16<Half> ? 1024 : 128;
  Run<Half, 1> run;
#pragma unroll
  for (int pair = 0; pair < kRun / 2; pair++) {
    // Float16 has room for the high half of a byte where it lies, which saves a shift.
    const bool stays = is_f16<Half> && pair >= 2;
    const uint32_t moved = word >> (pair % 2 * 8 + (stays ? 0 : pair / 2 * 4));
    const uint32_t raised = mask_and_set(moved, stays ? 0x00f000f0 : 0x000f000f, twice<Half>(kPower));
    const float unit = stays ? 1.0f / 16 : 1;
    run.pairs[0][pair] = fma_pairs(Half{}, raised, twice<Half>(unit), twice<Half>(-kPower * unit - BIAS));
  }
  return run;
}

// Two words of 8-bit codes, less BIAS. A byte fits whole into the lowest bits of a float16's 1024.
template <int BIAS>
DOCCC_INLINE Run<f16, 1> unpack_bytes(uint32_t first, uint32_t second) {
  Run<f16, 1> run;
#pragma unroll
  for (int pair = 0; pair < kRun / 2; pair++) {
    const uint32_t raised =
        pick_bytes(pair < 2 ? first : second, twice<f16>(1024), pair % 2 ? 0x5351 : 0x5250);
    run.pairs[0][pair] = fma_pairs(f16{}, raised, twice<f16>(1), twice<f16>(-1024 - BIAS));
  }
  return run;
}

// Where a column's first element lies, if a panel has `length` of them.
DOCCC_INLINE int in_strips(unsigned column, int length) {
  return column / kStrip * (length / (kPanel / kStrip)) + column % kStrip;
}

// What a lane loads of one unit of the weights.
template <class F, class W>
struct Unit {
  static constexpr int kWords = kRun / F::kInWord, kBlocks = kUnit / F::kBlock;

  // The codes lose this as they are unpacked. The rest of a zero point goes by the sum of the row's block.
  static constexpr bool kIsCentred = !W::kHasZeros && F::kCentre >= 0 && F::kCentre < 1 << F::kBits;
  static constexpr int kBias =
      kIsCentred || W::kHasLevels || is_float8<typename W::Code> ? F::kCentre : 1 << (F::kBits - 1);

  Lanes<uint32_t, kOwnColumns> words[kWords];
  float scales[kBlocks][kOwnColumns], zeros[kBlocks][kOwnColumns];

  // `column` counts from the first of `weights`. With signed offsets, the compiler sees that those of
  // neighbouring units differ by a constant.
  template <bool ONCE>
  DOCCC_INLINE void load_codes(const W& weights, int unit, int column) {
    const int lane = thread_index() % 32u, first = in_strips(column, F::kPanelBytes / 4);
#pragma unroll
    for (int word = 0; word < kWords; word++) {
      const int step = (unit * 4 + lane % 4) * kWords + word;
      const uint32_t* own = reinterpret_cast<const uint32_t*>(weights.codes) + (first + step * kStrip);
      words[word] = ONCE ? load_once<kOwnColumns>(own) : load<kOwnColumns>(own);
    }
  }

  DOCCC_INLINE void load_scales(const W& weights, int unit, int column) {
#pragma unroll
    for (int block = 0; block < kBlocks; block++) {
      const int scale = unsigned(unit * kBlocks + block) / F::kShare;
      const int first = in_strips(column, F::kScalesInPanel) + scale * kStrip;
      const auto own_scales = load<kOwnColumns>(weights.scales + first);
#pragma unroll
      for (int c = 0; c < kOwnColumns; c++) {
        scales[block][c] = own_scales[c];
        zeros[block][c] = F::kCentre - kBias;
      }
      if constexpr (W::kHasZeros) {
        const auto own_zeros = load<kOwnColumns>(weights.zeros + first);
#pragma unroll
        for (int c = 0; c < kOwnColumns; c++) zeros[block][c] += own_zeros[c];
      }
    }
  }

  // Lane n has the `level` of code n, if there is a codebook.
  template <class Half, int PARTS>
  DOCCC_INLINE Run<Half, PARTS> unpack(int column, uint32_t level) const {
    if constexpr (F::kBits == 4 && !W::kHasLevels) {
      return unpack_nibbles<Half, kBias>(words[0][column]);
    } else if constexpr (is_f16<Half> && !W::kHasLevels && !is_float8<typename W::Code>) {
      return unpack_bytes<kBias>(words[0][column], words[1][column]);
    } else {
      float levels[kRun];
#pragma unroll
      for (int k = 0; k < kRun; k++) {
        if constexpr (W::kHasLevels) {
          levels[k] = reinterpret<float>(shuffle(level, words[0][column] >> (k % 4 * 8 + k / 4 * 4) & 15));
        } else if constexpr (is_float8<typename W::Code>) {
          levels[k] = ScalarFloat8<typename W::Code>::decode(words[k / 4][column] >> k % 4 * 8);
        } else {
          const uint32_t raised =
              pick_bytes(words[k / 4][column], reinterpret<uint32_t>(0x1p23f), 0x7650 + k % 4);
          levels[k] = reinterpret<float>(raised) - (0x1p23f + kBias);
        }
      }
      return Run<Half, PARTS>::of(levels);
    }
  }
};

// Adds the products of two of each lane's columns and a slab of rows. Small terms come first, since the
// tensor cores truncate as they add.
template <class Half, int WEIGHT_PARTS, int PARTS>
DOCCC_INLINE void add_products(float (&first_accumulator)[2], float (&second_accumulator)[2],
                               const Run<Half, WEIGHT_PARTS>& first, const Run<Half, WEIGHT_PARTS>& second,
                               const Run<Half, PARTS>& row) {
#pragma unroll
  for (int rank = PARTS - 1; rank >= 0; rank--) {
#pragma unroll
    for (int part = 0; part <= rank && part < WEIGHT_PARTS; part++) {
      const uint32_t *top = first.pairs[part], *bottom = second.pairs[part], *b = row.pairs[rank - part];
#pragma unroll
      for (int pair = 0; pair < kRun / 2; pair += 2) {
        const uint32_t a[4] = {top[pair], bottom[pair], top[pair + 1], bottom[pair + 1]};
        mma(Half{}, first_accumulator, second_accumulator, a, b[pair], b[pair + 1]);
      }
    }
  }
}

// A lane's totals of one slab are of its four columns, in the rows 2 * (lane % 4) and the one after it.
template <class Half, int PARTS, class F, class W, int SLABS, class Values>
DOCCC_INLINE void add_unit(float (&totals)[SLABS][kOwnColumns][2], const Unit<F, W>& unit,
                           const Values (&rows)[SLABS], uint32_t level) {
  constexpr int kWeightParts = W::kHasLevels ? PARTS : 1;
  Run<Half, kWeightParts> columns[kOwnColumns];
#pragma unroll
  for (int c = 0; c < kOwnColumns; c++) columns[c] = unit.template unpack<Half, kWeightParts>(c, level);
  const uint32_t one = twice<Half>(1);
  const Run<Half, 1> ones{{{one, one, one, one}}};
#pragma unroll
  for (int n = 0; n < SLABS * Unit<F, W>::kBlocks; n++) {
    const int slab = n % SLABS, block = n / SLABS;
    // A block that is shorter than a unit is in the runs of only some lanes.
    const bool is_in_block = thread_index() % 4u * kRun / F::kBlock == unsigned(block);
    const auto row = is_in_block ? Run<Half, PARTS>::of(rows[slab]) : Run<Half, PARTS>{};
    float accumulator[kOwnColumns][2] = {}, row_sums[2][2] = {};
    add_products(accumulator[0], accumulator[1], columns[0], columns[1], row);
    add_products(accumulator[2], accumulator[3], columns[2], columns[3], row);
    if constexpr (!Unit<F, W>::kIsCentred) add_products(row_sums[0], row_sums[1], ones, ones, row);
#pragma unroll
    for (int c = 0; c < kOwnColumns; c++) {
#pragma unroll
      for (int r = 0; r < 2; r++) {
        if constexpr (!Unit<F, W>::kIsCentred) accumulator[c][r] -= unit.zeros[block][c] * row_sums[0][r];
        totals[slab][c][r] += accumulator[c][r] * unit.scales[block][c];
      }
    }
  }
}

// A block multiplies ROWS rows by PANELS panels. SPLIT warps share out the depth of each panel.
//
// With SLICES above one, the block has one row and a slice of one panel's columns. A warp then takes SLICES
// units at once: the lanes that lack columns take later units, whose runs stand in the missing rows.
template <class F, int ROWS, int PANELS, int SPLIT, int SLICES>
struct Block {
  static_assert(SLICES == 1 || (ROWS == 1 && PANELS == 1));
  static constexpr int kWidth = kPanel / SLICES;
  static constexpr int kSlabs = (ROWS + kSlab - 1) / kSlab;
  static constexpr int kUnits = F::kDepth / kUnit / SLICES, kUnitsEach = (kUnits + SPLIT - 1) / SPLIT;
  static constexpr int kPitch = PANELS * kPanel + kPackedRowPadding;

  // Starts to bring the weights of the first `panels` panels into L2, while earlier kernels still run. A
  // panel's slices take turns at its pieces.
  template <class W>
  static DOCCC_INLINE void prefetch(const W& weights, int panels, int slice) {
    const int count = panels < PANELS ? panels : PANELS;
    auto in_pieces = [slice](const auto* own, int length) {
      prefetch_in_pieces(own - slice * (length / SLICES), length * sizeof(*own), slice, SLICES);
    };
    in_pieces(weights.scales, count * F::kScalesInPanel);
    if constexpr (W::kHasZeros) in_pieces(weights.zeros, count * F::kScalesInPanel);
    in_pieces(reinterpret_cast<const uint32_t*>(weights.codes), count * F::kPanelBytes / 4);
  }

  // `left(row, run)` gives a run of a row. Only the first `panels` panels exist. `accumulator` ends up with a
  // row for each warp in turn, and VECTOR neighbouring columns for each lane in turn.
  template <class Half, int PARTS, int VECTOR, int R, int C, class W, class Left>
  static DOCCC_INLINE void multiply(float (&accumulator)[R][C], const W& weights, int panels, Left left,
                                    char* shared) {
    const unsigned warp = warp_uniform(thread_index() / 32), lane = thread_index() % 32;
    const int panel = warp % PANELS, part = warp / PANELS;
    float totals[kSlabs][kOwnColumns][2] = {};
    if (panel < panels) {
      // The loads of a batch of units are in flight together, as many as the registers hold.
      constexpr int kLoaded = kSlabs * sizeof(left(0, 0)) + sizeof(Unit<F, W>::words);
      constexpr int kBatch = kLoaded <= 32 ? 4 : kLoaded <= 64 ? 2 : 1;
      constexpr bool kIsEven = kUnits % SPLIT == 0;
      int unit = part * kUnitsEach;
      const int end = kIsEven || unit + kUnitsEach < kUnits ? unit + kUnitsEach : kUnits;
#pragma unroll 1
      for (; unit + kBatch <= end; unit += kBatch)
        add_units<Half, PARTS, kBatch>(totals, weights, panel, unit, left);
      if constexpr (!kIsEven || kUnitsEach % kBatch != 0) {
#pragma unroll 1
        for (; unit < end; unit++) add_units<Half, PARTS, 1>(totals, weights, panel, unit, left);
      }
    }

    const auto partial = reinterpret_cast<float (*)[ROWS][kPitch]>(shared);
#pragma unroll
    for (int n = 0; n < 2 * kSlabs; n++) {
      const unsigned row = n / 2 * kSlab + lane % 4 * 2 + n % 2;
      float own[kOwnColumns];
#pragma unroll
      for (int c = 0; c < kOwnColumns; c++) own[c] = totals[n / 2][c][n % 2];
      if constexpr (SLICES > 1) {
        if (int(row) == own_unit()) store<kOwnColumns>(&partial[part * SLICES + row][0][own_column()], own);
      } else {
        if (row < ROWS) store<kOwnColumns>(&partial[part][row][panel * kPanel + own_column()], own);
      }
    }
    sync_block();
#pragma unroll
    for (int n = 0; n < R * C; n++) {
      const unsigned r = n / C, c = n % C;
      const unsigned row = r * PANELS * SPLIT + warp, column = (c / VECTOR * 32 + lane) * VECTOR + c % VECTOR;
      accumulator[r][c] = 0;
      if (row >= ROWS || column >= PANELS * kWidth) continue;
#pragma unroll
      for (int other = 0; other < SPLIT * SLICES; other++) accumulator[r][c] += partial[other][row][column];
    }
  }

 private:
  // A lane's first column, and which it takes of the SLICES units that its warp takes at once.
  static DOCCC_INLINE int own_column() { return thread_index() % 32u / 4 * kOwnColumns % kWidth; }
  static DOCCC_INLINE int own_unit() { return thread_index() % 32u / 4 * kOwnColumns / kWidth; }

  template <class Half, int PARTS, int COUNT, class W, class Left>
  static DOCCC_INLINE void add_units(float (&totals)[kSlabs][kOwnColumns][2], const W& weights, int panel,
                                     int first, Left left) {
    const int lane = thread_index() % 32u;
    uint32_t level = 0;
    if constexpr (W::kHasLevels) level = reinterpret<uint32_t>(weights.levels[lane % 16]);
    Unit<F, W> units[COUNT];
    decltype(left(0, 0)) rows[COUNT][kSlabs];
#pragma unroll
    for (int n = 0; n < COUNT; n++) {
      const int unit = (first + n) * SLICES;
      units[n].template load_codes<ROWS == 1>(weights, unit + own_unit(), panel * kPanel + own_column());
      units[n].load_scales(weights, unit + own_unit(), panel * kPanel + own_column());
#pragma unroll
      for (int slab = 0; slab < kSlabs; slab++) {
        const int row = SLICES > 1 ? 0 : slab * kSlab + lane / 4;
        rows[n][slab] = left(row, (unit + lane / 4 % SLICES) * (kUnit / kRun) + lane % 4);
      }
    }
#pragma unroll
    for (int n = 0; n < COUNT; n++) add_unit<Half, PARTS>(totals, units[n], rows[n], level);
  }
};

}  // namespace doccc::packed
