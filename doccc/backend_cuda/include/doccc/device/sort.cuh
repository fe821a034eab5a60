// Sorts and top-k within one block: a bitonic network, and a radix selection that shortens long rows for it.
#pragma once

#include "doccc/device/collectives.cuh"
#include "doccc/ordering.h"
#include "doccc/rows.h"

namespace doccc {

// What a kernel sorts of one row: the row's own elements, or else a list of entries that an earlier one left.
template <class Order>
struct SortedList {
  using Entry = typename Order::Entry;

  const typename Order::Element* elements;
  const Entry* entries;
  uint32_t size;

  DOCCC_INLINE SortedList(const typename Order::Element* x, const uint64_t* lists, int64_t row, int64_t size)
      : elements(x + row * size),
        entries(lists ? reinterpret_cast<const Entry*>(lists) + row * size : nullptr),
        size(size) {}

  // The entries at `first` and at each `stride` from there, with padding past the end. All loads are started
  // before any is used.
  template <int ITEMS>
  DOCCC_INLINE void load(Entry (&own)[ITEMS], uint32_t first, int stride) const {
    if (entries) {
#pragma unroll
      for (int i = 0; i < ITEMS; i++) {
        own[i] = first + i * stride < size ? entries[first + i * stride] : Order::padding();
      }
      return;
    }
    const auto* const stored = reinterpret_cast<const typename Order::Bits*>(elements);
    typename Order::Key bits[ITEMS];
#pragma unroll
    for (int i = 0; i < ITEMS; i++) bits[i] = first + i * stride < size ? stored[first + i * stride] : 0;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      const uint32_t at = first + i * stride;
      own[i] = at < size ? Entry::of(Order::key_of(bits[i]), at) : Order::padding();
    }
  }
};

// A bitonic network over the ITEMS consecutive entries of each of PER_ROW threads. Each merge first compares
// mirrored places, so that every comparison puts the smaller entry in the lower place.
template <class Entry, int THREADS, int PER_ROW, int ITEMS>
struct Network {
  union Shared {
    Entry entries[PER_ROW > 32 ? THREADS * ITEMS : 1];
    uint32_t positions[THREADS * ITEMS * 33 / 32];
  };

  Entry own[ITEMS];

  DOCCC_INLINE void sort(Shared& shared) {
#pragma unroll
    for (int size = 2; size <= ITEMS; size *= 2) {
      within_thread(size - 1);
#pragma unroll
      for (int reach = size / 4; reach > 0; reach /= 2) within_thread(reach);
    }
#pragma unroll 1
    for (int threads = 2; threads <= PER_ROW; threads *= 2) {
      across_threads<true>(threads - 1, shared);
#pragma unroll 1
      for (int reach = threads / 4; reach > 0; reach /= 2) across_threads<false>(reach, shared);
#pragma unroll
      for (int reach = ITEMS / 2; reach > 0; reach /= 2) within_thread(reach);
    }
  }

  DOCCC_INLINE void within_thread(int mask) {
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      if (i > (i ^ mask)) continue;
      const Entry low = own[i], high = own[i ^ mask];
      const bool swaps = high < low;
      own[i] = swaps ? high : low;
      own[i ^ mask] = swaps ? low : high;
    }
  }

  template <bool MIRRORED>
  DOCCC_INLINE void across_threads(int mask, Shared& shared) {
    const int thread = thread_index(), partner = thread ^ mask;
    Entry other[ITEMS];
    if (PER_ROW <= 32 || mask < 32) {
#pragma unroll
      for (int i = 0; i < ITEMS; i++) other[i] = from_lane(own[i], partner);
    } else {
#pragma unroll
      for (int i = 0; i < ITEMS; i++) shared.entries[i * THREADS + thread] = own[i];
      sync_block();
#pragma unroll
      for (int i = 0; i < ITEMS; i++) other[i] = shared.entries[i * THREADS + partner];
      sync_block();
    }
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      const Entry facing = other[MIRRORED ? ITEMS - 1 - i : i];
      if ((facing < own[i]) == (thread < partner)) own[i] = facing;
    }
  }
};

// PER_ROW threads sort the `size` elements of a row, or as many `candidates`.
template <class Order, int THREADS, int PER_ROW, int ITEMS, class T, class Room>
DOCCC_INLINE void sort_rows(const T* x, int64_t* result, Rows rows, int64_t block, int64_t size, Room room,
                            const uint64_t* candidates = nullptr) {
  using Sorter = Network<typename Order::Entry, THREADS, PER_ROW, ITEMS>;
  auto& shared = room.template as<typename Sorter::Shared>();
  const int64_t row = block * (THREADS / PER_ROW) + thread_index() / PER_ROW;
  const int member = thread_index() % PER_ROW;
  Sorter sorter;
  SortedList<Order>(x, candidates, row, row < rows.outer ? size : 0).load(sorter.own, member, PER_ROW);
  sorter.sort(shared);

  // The positions go through shared memory, so that neighbouring threads store neighbouring ones. A word of
  // padding after every 32 keeps the threads in different banks.
  const auto position = [&](int place) -> uint32_t& { return shared.positions[place + place / 32]; };
#pragma unroll
  for (int i = 0; i < ITEMS; i++) position(thread_index() * ITEMS + i) = sorter.own[i].position();
  sync_block();
  if (row >= rows.outer) return;
  for (int i = member; i < rows.count; i += PER_ROW) {
    result[row * rows.count + i] = position((thread_index() - member) * ITEMS + i);
  }
}

// Radix selection: stores the `rows.count` smallest entries of a tile in `chosen`, unsorted and padded. Each
// round counts the next digit of the entries that are still undecided, from the key's highest digit to the
// position's lowest. Only ties come as far as the position.
template <class Order, int THREADS, int ITEMS, class T, class Room>
DOCCC_INLINE void select_in_tiles(const T* x, int64_t*, Rows rows, int64_t block, int64_t size, int64_t tiles,
                                  Room room, uint64_t* chosen, const uint64_t* candidates = nullptr) {
  static_assert(THREADS >= kDigitValues && ITEMS <= 32);
  using Entry = typename Order::Entry;
  using Count = cumsum<uint32_t>;
  constexpr int kPositionDigits = 4;
  struct Shared {
    uint32_t counts[kDigitValues], totals[THREADS / 32];
    uint32_t digit, smaller, equal;  // the digit at which the wanted entries end, and the counts up to it
  };
  Shared& shared = room.template as<Shared>();
  const int thread = thread_index();
  const uint32_t row = uint32_t(block) / uint32_t(tiles), tile = uint32_t(block) % uint32_t(tiles);
  Entry own[ITEMS];
  SortedList<Order>(x, candidates, row, size).load(own, tile * THREADS * ITEMS + thread, THREADS);

  uint32_t undecided = 0, taken = 0;  // a bit for each of the thread's entries
#pragma unroll
  for (int i = 0; i < ITEMS; i++) undecided |= uint32_t(own[i].position() != kNoPosition) << i;
  uint32_t wanted = rows.count;
#pragma unroll 1
  for (int round = Order::kPasses + kPositionDigits - 1; wanted > 0; round--) {
    const auto digit_at = [&](int i) -> uint32_t {
      if (round < kPositionDigits) return digit_of(own[i].position(), round);
      return digit_of(own[i].key(), round - kPositionDigits);
    };
    if (thread < kDigitValues) shared.counts[thread] = 0;
    sync_block();
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      if (undecided >> i & 1) add_to_counter(&shared.counts[digit_at(i)], 1);
    }
    sync_block();
    const uint32_t count = thread < kDigitValues ? shared.counts[thread] : 0;
    const Prefix<uint32_t> prefix = scan_threads<Count>(count, shared.totals);
    if (prefix.all <= wanted) {  // The tile is no longer than the result.
      taken |= undecided;
      break;
    }
    if (prefix.before < wanted && wanted <= prefix.before + count) {
      shared.digit = thread;
      shared.smaller = prefix.before;
      shared.equal = count;
    }
    sync_block();
    const bool takes_equal = shared.smaller + shared.equal == wanted;
    const uint32_t last = shared.digit;
    wanted = takes_equal ? 0 : wanted - shared.smaller;
#pragma unroll
    for (int i = 0; i < ITEMS; i++) {
      if (digit_at(i) < last + takes_equal) taken |= undecided & 1u << i;
      if (digit_at(i) != last) undecided &= ~(1u << i);
    }
  }

  Entry* const to = reinterpret_cast<Entry*>(chosen) + block * rows.count;
  const Prefix<uint32_t> prefix = scan_threads<Count>(uint32_t(count_bits(taken)), shared.totals);
  uint32_t place = prefix.before;
#pragma unroll
  for (int i = 0; i < ITEMS; i++) {
    if (taken >> i & 1) to[place++] = own[i];
  }
  for (int i = prefix.all + thread; i < rows.count; i += THREADS) to[i] = Order::padding();
}

}  // namespace doccc
