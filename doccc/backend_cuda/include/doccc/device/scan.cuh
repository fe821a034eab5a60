// Scans and compaction. A long row is read once: each block takes a tile, and looks back at the tiles before.
#pragma once

#include "doccc/device/collectives.cuh"
#include "doccc/rows.h"

namespace doccc {

// A run of a row that LANES neighbouring threads hold: TURNS times a vector of kScanVector elements each.
template <class Function, int LANES, int TURNS, class T>
struct ScannedRun {
  using Total = typename Function::Total;
  static constexpr int kLength = TURNS * LANES * kScanVector;

  Value<T> values[TURNS][kScanVector];
  Total before[TURNS];  // the total of the run before each of the thread's vectors
  Total all;            // It means nothing if the row ends inside the run.
  int size;
  bool is_aligned;

  // `remaining` elements of the row lie at `x` and after it. The whole warp takes part, even with none.
  DOCCC_INLINE ScannedRun(const T* x, int64_t remaining, bool is_aligned)
      : size(larger(smaller(remaining, kLength), 0)), is_aligned(is_aligned) {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const int at = start_of(turn);
      if (is_aligned) {
        const auto lanes = load<kScanVector>(x + at, at < size, Lanes<T, kScanVector>{});
#pragma unroll
        for (int i = 0; i < kScanVector; i++) values[turn][i] = lanes[i];
      } else {
#pragma unroll
        for (int i = 0; i < kScanVector; i++) values[turn][i] = at + i < size ? widen(x[at + i]) : Value<T>{};
      }
    }
    all = Function::start();
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      Total own = Function::of(values[turn][0]);
#pragma unroll
      for (int i = 1; i < kScanVector; i++) own = Function::combine(own, Function::of(values[turn][i]));
      const Prefix<Total> prefix = scan_lanes<Function, LANES>(own);
      before[turn] = Function::combine(all, prefix.before);
      all = Function::combine(all, prefix.all);
    }
  }

  // `carry` is the total of the row before the run.
  DOCCC_INLINE void store_totals(T* y, Total carry) {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) {
      const int at = start_of(turn);
      Total total = Function::combine(carry, before[turn]);
#pragma unroll
      for (int i = 0; i < kScanVector; i++) {
        total = Function::combine(total, Function::of(values[turn][i]));
        values[turn][i] = Function::value(total);
        if (!is_aligned && at + i < size) store<1>(y + at + i, &values[turn][i]);
      }
      if (is_aligned && at < size) store<kScanVector>(y + at, values[turn]);
    }
  }

  static DOCCC_INLINE int start_of(int turn) { return (turn * LANES + thread_index() % LANES) * kScanVector; }
};

// Short rows, or very many: LANES threads of a warp go along each.
template <class Function, int THREADS, int LANES, int TURNS, class T>
DOCCC_INLINE void scan_rows(const T* x, T* y, Rows rows, int64_t block) {
  using Run = ScannedRun<Function, LANES, TURNS, T>;
  const int64_t row = block * (THREADS / LANES) + thread_index() / LANES;
  auto carry = Function::start();
  for (int64_t start = 0; start < rows.length; start += Run::kLength) {
    const int64_t at = row * rows.length + start;
    Run run(x + at, row < rows.outer ? rows.length - start : 0, rows.length % kScanVector == 0);
    run.store_totals(y + at, carry);
    carry = Function::combine(carry, run.all);
  }
}

// Long rows: a block takes one of the `tiles` of a row. Unless that is the only one, `flags` is a cleared
// ticket counter, and then what the tiles publish.
template <class Function, int THREADS, int TURNS, class T, class Room>
DOCCC_INLINE void scan_tiles(const T* x, T* y, Rows rows, int64_t block, int64_t tiles, Room room,
                             uint64_t* flags = nullptr) {
  using Run = ScannedRun<Function, 32, TURNS, T>;
  using Total = typename Function::Total;
  struct Shared {
    Total totals[THREADS / 32];
    uint32_t ticket;
  };
  Shared& shared = room.template as<Shared>();
  const uint32_t number = tiles > 1 ? take_ticket(reinterpret_cast<uint32_t*>(flags), shared.ticket) : block;
  const int64_t row = number / uint32_t(tiles), tile = number % uint32_t(tiles);
  const int64_t start = (tile * (THREADS / 32) + thread_index() / 32) * Run::kLength;

  Run run(x + row * rows.length + start, rows.length - start, rows.length % kScanVector == 0);
  const Prefix<Total> warps = scan_warps<Function>(run.all, shared.totals);
  Total carry = warps.before;
  if (tiles > 1) {
    uint64_t* const published = flags + 1 + row * tiles * Words<Total>::kCount;
    carry = Function::combine(look_back<Function>(published, tile, warps.all, shared.totals), carry);
  }
  run.store_totals(y + row * rows.length + start, carry);
}

// Rows that lie side by side: a thread goes along one of the `parts` of a row. With several parts, a first
// kernel that stores nothing else fills `part_totals`, which is [outer, parts, inner].
template <class Function, int THREADS, bool STORES, class T>
DOCCC_INLINE void scan_columns(const T* x, T* y, Rows rows, int64_t block, int64_t parts,
                               uint64_t* part_totals = nullptr) {
  using Total = typename Function::Total;
  constexpr int kLoadsInFlight = 16;
  const int64_t worker = block * THREADS + thread_index();
  if (worker >= rows.outer * parts * rows.inner) return;
  const int64_t column = worker % rows.inner, number = worker / rows.inner % parts;
  const int64_t first = worker / rows.inner / parts * rows.length * rows.inner + column;
  const RowPart part = RowPart::of(rows.length, number, parts);
  Total* const totals = reinterpret_cast<Total*>(part_totals);

  Total total = Function::start();
#pragma unroll kLoadsInFlight
  for (int64_t back = STORES ? number : 0; back > 0; back--) {
    total = Function::combine(total, totals[worker - back * rows.inner]);
  }
  for (int64_t start = part.start; start < part.end; start += kLoadsInFlight) {
    const int size = smaller(part.end - start, kLoadsInFlight);
    const int64_t at = first + start * rows.inner;
    Value<T> values[kLoadsInFlight];
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; i++)
      values[i] = i < size ? widen(x[at + i * rows.inner]) : Value<T>{};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; i++) {
      if (i >= size) break;
      total = Function::combine(total, Function::of(values[i]));
      values[i] = Function::value(total);
      if (STORES) store<1>(y + at + i * rows.inner, &values[i]);
    }
  }
  if (!STORES) totals[worker] = total;
}

// Each thread tests one vector of flags, and the block then stores its positions side by side. `tiles` and
// `flags` are as in scan_tiles.
template <int THREADS, class Room>
DOCCC_INLINE void compact_tiles(const bool* mask, int64_t* result, Rows rows, int64_t, int64_t tiles,
                                Room room, uint64_t* flags = nullptr) {
  using Count = cumsum<uint64_t>;
  constexpr int kTile = THREADS * kCompactionVector;
  struct Shared {
    uint64_t totals[THREADS / 32];
    uint32_t counts[THREADS / 32], ticket;
    uint16_t offsets[kTile];
  };
  Shared& shared = room.template as<Shared>();
  const int tile = tiles > 1 ? take_ticket(reinterpret_cast<uint32_t*>(flags), shared.ticket) : 0;
  const int offset = thread_index() * kCompactionVector;
  const int64_t start = int64_t(tile) * kTile;

  uint32_t bits = 0;
  if (start + offset + kCompactionVector <= rows.length) {
    const auto lanes = load<kCompactionVector / 4>(reinterpret_cast<const uint32_t*>(mask + start + offset));
#pragma unroll
    for (int i = 0; i < kCompactionVector; i++)
      bits |= uint32_t((lanes[i / 4] & 0xFFu << i % 4 * 8) != 0) << i;
  } else {
    for (int i = 0; start + offset + i < rows.length; i++)
      bits |= uint32_t(widen(mask[start + offset + i])) << i;
  }
  const Prefix<uint32_t> prefix = scan_threads<cumsum<uint32_t>>(uint32_t(count_bits(bits)), shared.counts);
  uint32_t place = prefix.before;
#pragma unroll
  for (int i = 0; i < kCompactionVector; i++) {
    if (bits >> i & 1) shared.offsets[place++] = offset + i;
  }
  const int64_t before =
      tiles > 1 ? look_back<Count>(flags + 1, tile, uint64_t(prefix.all), shared.totals) : 0;
  sync_block();
  for (uint32_t i = thread_index(); i < prefix.all; i += THREADS)
    result[1 + before + i] = start + shared.offsets[i];
  if (tile == tiles - 1 && thread_index() == 0) result[0] = before + prefix.all;
}

}  // namespace doccc
