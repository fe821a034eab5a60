// A matrix in shared memory, laid out as TMA writes it and the tensor cores read it.
#pragma once

#include "doccc/device/lanes.cuh"

namespace doccc {

// Columns are cut into panels of up to 128 bytes. Within a panel, the 16-byte chunks of each row are
// swizzled, so that the same chunk of eight consecutive rows falls in eight different banks. `data` is
// aligned to kSharedTileAlignment.
template <class T, int ROWS, int COLUMNS>
struct SharedTile {
  static constexpr int kRows = ROWS;
  static constexpr int kColumns = COLUMNS;
  static constexpr unsigned kRowBytes = COLUMNS * sizeof(T);
  static constexpr unsigned kPanelBytes = kRowBytes % 128 == 0 ? 128 : kRowBytes % 64 == 0 ? 64 : 32;
  static_assert(kRowBytes % 32 == 0 && ROWS % 8 == 0);

  char* data;

  DOCCC_INLINE T* at(unsigned row, unsigned column) const {
    const unsigned byte = column * sizeof(T), swizzle = row % 8 * kPanelBytes / 128 * 16;
    const unsigned start = (byte / kPanelBytes * ROWS + row) * kPanelBytes;
    return reinterpret_cast<T*>(data + start + (byte % kPanelBytes ^ swizzle));
  }

  // N neighbouring elements. Only those of one chunk lie together.
  template <int N>
  DOCCC_INLINE Lanes<T, N> lanes(unsigned row, unsigned column) const {
    constexpr int kChunk = N * sizeof(T) < 16 ? N : 16 / sizeof(T);
    struct {
      Lanes<T, kChunk> chunks[N / kChunk];
    } all;
#pragma unroll
    for (int n = 0; n < N / kChunk; n++) all.chunks[n] = load<kChunk>(at(row, column + n * kChunk));
    return reinterpret<Lanes<T, N>>(all);
  }

  // The tile from row `first` on, a multiple of eight. A constant here becomes an instruction's own offset,
  // where in `at` it would take a register for each address.
  DOCCC_INLINE SharedTile from_row(unsigned first) const { return {data + first * kPanelBytes}; }
};

// The OWN rows of a tile that belong to one warp, where each warp multiplies by a right operand of its own.
template <int OWN, class Tile>
struct RowsOfWarp : Tile {
  static constexpr int kRows = OWN;

  DOCCC_INLINE RowsOfWarp from_row(unsigned first) const { return {Tile::from_row(first)}; }
};

template <int OWN, class Tile>
DOCCC_INLINE RowsOfWarp<OWN, Tile> rows_of_warp(Tile tile) {
  return {tile.from_row(thread_index() / 32 * OWN)};
}

// All microkernels keep a tile's sums in `accumulator[R][C]`, the same way. Each warp has 16 rows of each
// slab, and a lane has two of those: lane / 4, and the row eight further down. Of each eight rows of the
// right operand, a lane has the sums for 2 * (lane % 4) and the one after it. A left operand of only 16 rows
// serves every warp.
template <int ROWS, int R>
DOCCC_INLINE int first_row_of_warp(int slab) {
  return ROWS == 16 ? 0 : slab * (ROWS / (R / 2)) + thread_index() / 32 * 16;
}

}  // namespace doccc
