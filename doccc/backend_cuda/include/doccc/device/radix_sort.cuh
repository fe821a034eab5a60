// A radix sort of long rows, from the lowest byte up. One kernel counts all the digits, and each pass then
// reads and writes the entries once: a tile learns where its entries go by looking back at the tiles before.
#pragma once

#include "doccc/device/sort.cuh"

namespace doccc {

// The words that an earlier kernel clears. Each pass has a ticket counter, and for each row the counts of the
// digits in the whole row, followed by what each of its tiles publishes.
template <int PASSES>
struct RadixFlags {
  uint32_t* words;
  int64_t tiles;

  DOCCC_INLINE uint32_t* ticket(int pass) const { return words + pass; }

  DOCCC_INLINE uint32_t* row_counts(int64_t row, int pass) const {
    return words + kDigitValues * (1 + (row * PASSES + pass) * (1 + tiles));
  }

  DOCCC_INLINE uint32_t* published(int64_t row, int pass, int64_t tile) const {
    return row_counts(row, pass) + kDigitValues * (1 + tile);
  }
};

template <class Order, int THREADS, int ITEMS, class T, class Room>
DOCCC_INLINE void count_digits(const T* x, int64_t*, Rows rows, int64_t block, int64_t tiles, Room room,
                               uint32_t* words) {
  constexpr int kCounts = Order::kPasses * kDigitValues;
  auto& counts = room.template as<uint32_t[kCounts]>();
  const uint32_t row = uint32_t(block) / uint32_t(tiles), tile = uint32_t(block) % uint32_t(tiles);
  typename Order::Entry own[ITEMS];
  SortedList<Order>(x, nullptr, row, rows.length).load(own, tile * THREADS * ITEMS + thread_index(), THREADS);
  for (int i = thread_index(); i < kCounts; i += THREADS) counts[i] = 0;
  sync_block();
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    if (own[i].position() == kNoPosition) continue;
#pragma unroll
    for (int pass = 0; pass < Order::kPasses; pass++) {
      add_to_counter(&counts[pass * kDigitValues + digit_of(own[i].key(), pass)], 1);
    }
  }
  sync_block();
  const RadixFlags<Order::kPasses> flags{words, tiles};
  for (int i = thread_index(); i < kCounts; i += THREADS) {
    if (counts[i]) add_to_counter(flags.row_counts(row, i / kDigitValues) + i % kDigitValues, counts[i]);
  }
}

// How many of the warp's entries before this one have its digit: those of earlier calls, which `counts`
// holds, and those of lower lanes. The whole warp takes part.
DOCCC_INLINE uint32_t rank_in_warp(int digit, uint32_t* counts) {
  uint32_t peers = ~0u;
#pragma unroll
  for (int bit = 0; bit < kDigitBits; bit++) {
    const bool is_set = digit >> bit & 1;
    peers &= ballot(is_set) ^ (is_set ? 0 : ~0u);
  }
  const int lower = count_bits(peers & ((1u << lane_index()) - 1));
  const uint32_t earlier = lower == 0 ? add_to_counter(counts + digit, count_bits(peers)) : 0;
  const int leader = count_bits(~peers & (peers - 1));  // the lowest of the peers
  return shuffle(earlier, leader) + lower;
}

// How many entries with one digit the row has before this tile. `published` is that digit's word of tile 0.
// A word is a count plus one, so that it is never zero.
template <int GROUP>
DOCCC_INLINE uint32_t count_before(const uint32_t* published, LookBack<GROUP> order) {
  constexpr int kLoadsInFlight = 16;
  uint32_t total = 0;
  // The nearest go first, since the farthest may itself be waiting for the group before.
  for (int end = order.tile; end > order.first_source(); end -= kLoadsInFlight) {
    uint32_t words[kLoadsInFlight];
    wait_for_words(words, published + int64_t(end - 1) * kDigitValues, -kDigitValues,
                   end - order.first_source());
#pragma unroll
    for (const uint32_t word : words) total += word - 1;
  }
  return total;
}

// One pass over one tile. `lists` holds two lists of entries for each row, which the passes write in turn.
// The first pass reads the elements themselves, and the last stores only positions.
template <class Order, int THREADS, int ITEMS, int PASS, class T, class Room>
DOCCC_INLINE void scatter_digits(const T* x, int64_t* result, Rows rows, int64_t, int64_t tiles, Room room,
                                 uint32_t* words, uint64_t* lists) {
  static_assert(THREADS >= kDigitValues);
  using Entry = typename Order::Entry;
  constexpr int kWarps = THREADS / 32, kTile = THREADS * ITEMS, kGroup = 32;
  struct Shared {
    Entry entries[kTile];
    uint32_t counts[kWarps][kDigitValues];
    uint32_t shifts[kDigitValues];  // from a place in the sorted tile to the place in the row
    uint64_t totals[kWarps];
    uint32_t ticket;
  };
  Shared& shared = room.template as<Shared>();
  const RadixFlags<Order::kPasses> flags{words, tiles};
  const int thread = thread_index(), warp = thread / 32;
  const bool has_digit = thread < kDigitValues;  // Such a thread keeps the counts of the digit `thread`.
  const auto list_of = [&](int pass) {
    return lists + pass % 2 * rows.outer * rows.length * (sizeof(Entry) / 8);
  };

  for (int digit = lane_index(); digit < kDigitValues; digit += 32) shared.counts[warp][digit] = 0;
  const uint32_t number = take_ticket(flags.ticket(PASS), shared.ticket);
  const uint32_t row = number / uint32_t(tiles), tile = number % uint32_t(tiles);

  // A warp takes consecutive entries. Padding has the highest digit, and so stays at the end of the last
  // tile.
  Entry own[ITEMS];
  const SortedList<Order> list(x, PASS > 0 ? list_of(PASS + 1) : nullptr, row, rows.length);
  list.load(own, tile * kTile + warp * 32 * ITEMS + lane_index(), 32);
  const uint32_t in_row = has_digit ? flags.row_counts(row, PASS)[thread] : 0;
  uint32_t ranks[ITEMS];
#pragma unroll
  for (int i = 0; i < ITEMS; i++) ranks[i] = rank_in_warp(digit_of(own[i].key(), PASS), shared.counts[warp]);
  sync_block();

  const LookBack<kGroup> order{int(tile)};
  uint32_t in_tile = 0;
  if (has_digit) {
#pragma unroll
    for (int other = 0; other < kWarps; other++) in_tile += shared.counts[other][thread];
    if (!order.ends_group()) publish(flags.published(row, PASS, tile) + thread, in_tile + 1);
  }
  // One scan finds where each digit starts in the row and in the tile.
  const uint64_t starts =
      scan_threads<cumsum<uint64_t>>(uint64_t(in_row) << 32 | in_tile, shared.totals).before;
  const uint32_t start_in_row = starts >> 32, start_in_tile = uint32_t(starts);
  if (has_digit) {
    uint32_t place = start_in_tile;
#pragma unroll
    for (int other = 0; other < kWarps; other++) {
      const uint32_t count = shared.counts[other][thread];
      shared.counts[other][thread] = place;
      place += count;
    }
  }
  sync_block();
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    shared.entries[shared.counts[warp][digit_of(own[i].key(), PASS)] + ranks[i]] = own[i];
  }
  if (has_digit) {
    const uint32_t before = count_before(flags.published(row, PASS, 0) + thread, order);
    if (order.ends_group()) publish(flags.published(row, PASS, tile) + thread, before + in_tile + 1);
    shared.shifts[thread] = start_in_row + before - start_in_tile;
  }
  sync_block();

  const int size = smaller(rows.length - int64_t(tile) * kTile, kTile);
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    const int at = i * THREADS + thread;
    if (at >= size) break;
    const Entry entry = shared.entries[at];
    const uint32_t place = shared.shifts[digit_of(entry.key(), PASS)] + at;
    if (PASS + 1 < Order::kPasses) {
      reinterpret_cast<Entry*>(list_of(PASS))[row * rows.length + place] = entry;
    } else if (place < rows.count) {
      result[row * rows.count + place] = entry.position();
    }
  }
}

}  // namespace doccc
