// Stable sorts and top-k, which give positions. Short lists are ranked by counting, in vectors, and long ones
// take a radix sort from the lowest byte up.
#pragma once

#include "doccc/cpu/compact.h"
#include "doccc/ordering.h"

namespace doccc {

// Up to here, comparing all pairs in vectors is faster than the passes of a radix sort.
constexpr int kLongestRanked = 48 + simd::kBytes;

// An entry's place is the number of smaller keys, and of equal keys before it.
template <class Key>
void rank_entries(const Entry<Key>* entries, int count, Entry<Key>* sorted) {
  using Keys = simd::Vector<Key>;
  constexpr int lanes = simd::kLanes<Keys>;
  Key keys[kLongestRanked + lanes];
  simd::write(keys + count, Keys{}, simd::All{});
  for (int i = 0; i < count; ++i) keys[i] = entries[i].key();
  for (int first = 0; first < count; first += lanes) {
    const Keys own = simd::read<Keys>(keys + first, simd::All{});
    const int end = smaller(first + lanes, count);
    Keys ranks{}, positions;
#pragma GCC unroll 16
    for (int lane = 0; lane < lanes; ++lane) positions[lane] = first + lane;
    for (int i = 0; i < first; ++i) ranks = keys[i] <= own ? ranks + 1 : ranks;
    for (int i = first; i < end; ++i) {
      ranks = keys[i] < own ? ranks + 1 : ranks;
      ranks = (keys[i] == own ? positions : Keys{}) > Key(i) ? ranks + 1 : ranks;
    }
    for (int i = end; i < count; ++i) ranks = keys[i] < own ? ranks + 1 : ranks;
    for (int i = first; i < end; ++i) sorted[ranks[i - first]] = entries[i];
  }
}

// Sorts by key, stably. The result is in whichever of the two lists it returns.
template <int PASSES, class Key>
Entry<Key>* sort_entries(Entry<Key>* entries, int64_t count, Entry<Key>* spare) {
  if (count <= kLongestRanked) {
    rank_entries(entries, count, spare);
    return spare;
  }
  uint32_t counts[PASSES][kDigitValues] = {};
  for (int64_t i = 0; i < count; ++i) {
    const Key key = entries[i].key();
#pragma GCC unroll 8
    for (int pass = 0; pass < PASSES; ++pass) ++counts[pass][digit_of(key, pass)];
  }
  for (int pass = 0; pass < PASSES; ++pass) {
    if (counts[pass][digit_of(entries[0].key(), pass)] == count) continue;  // all have one digit here
    uint32_t places[kDigitValues];
    for (uint32_t digit = 0, place = 0; digit < kDigitValues; place += counts[pass][digit++]) {
      places[digit] = place;
    }
#pragma GCC unroll 4
    for (int64_t i = 0; i < count; ++i) {
      const Entry<Key> entry = entries[i];
      spare[places[digit_of(entry.key(), pass)]++] = entry;
    }
    Entry<Key>* const sorted = spare;
    spare = entries;
    entries = sorted;
  }
  return entries;
}

template <class Order>
DOCCC_INLINE auto keys_at(const typename Order::Element* row, int64_t position) {
  using Keys = simd::Vector<typename Order::Key>;
  using Bits = simd::Vector<typename Order::Bits, simd::kLanes<Keys>>;
  return Order::key_of(__builtin_convertvector(simd::read<Bits>(row + position, simd::All{}), Keys));
}

// A key that at least `wanted` elements of the part do not exceed, and seldom many more. The elements are
// dealt out to `groups` in turn, and the best `wanted` of those groups' leaders are such elements.
template <class Order, class Entry>
auto threshold_of(const typename Order::Element* row, RowPart part, int64_t wanted, int64_t groups,
                  Entry* entries, Entry* spare) {
  using Key = typename Order::Key;
  using Keys = simd::Vector<Key>;
  constexpr int lanes = simd::kLanes<Keys>;
  Key* const leaders = reinterpret_cast<Key*>(spare);
  for (int64_t group = 0; group < groups; group += lanes) {
    simd::write(leaders + group, keys_at<Order>(row, part.start + group), simd::All{});
  }
  for (int64_t start = part.start + groups; start + groups <= part.end; start += groups) {
    for (int64_t group = 0; group < groups; group += lanes) {
      const Keys keys = keys_at<Order>(row, start + group),
                 best = simd::read<Keys>(leaders + group, simd::All{});
      simd::write(leaders + group, keys < best ? keys : best, simd::All{});
    }
  }
  for (int64_t group = 0; group < groups; ++group) entries[group] = Entry::of(leaders[group], 0);
  return sort_entries<Order::kPasses>(entries, groups, spare)[wanted - 1].key();
}

// At least the first `wanted` entries of a part of a row, in order. `room` holds two entries for each
// element.
template <class Order, class Entry = typename Order::Entry>
const Entry* leading_entries(const typename Order::Element* row, RowPart part, int64_t wanted,
                             uint64_t* room) {
  constexpr int lanes = simd::kLanes<simd::Vector<typename Order::Key>>;
  Entry *const entries = reinterpret_cast<Entry*>(room), *const spare = entries + part.size();
  // With twice as many groups as are wanted, about 1.4 times as many elements pass. A long part takes several
  // vectors of groups in any case, so that one comparison does not wait for the last.
  const int64_t groups = (larger(2 * wanted, smaller(part.size() / 64, 128)) + lanes - 1) / lanes * lanes;
  int64_t count = 0;
  const auto keep = [&](int64_t position) { entries[count++] = Order::entry_at(row, position); };
  if (wanted > 0 && 2 * groups <= part.size()) {
    const auto threshold = threshold_of<Order>(row, part, wanted, groups, entries, spare);
    auto limit = threshold;
    const auto test_lanes = [&](int64_t at) { return keys_at<Order>(row, at) <= limit; };
    const auto test = [&](int64_t at) { return Order::key_at(row, at) <= limit; };
    test_runs(part, test_lanes, test, [&](int64_t start, uint64_t bits) {
      each_bit(start, bits, keep);
      if (count >= wanted && threshold > 0) limit = threshold - 1;  // later ties would come after those
    });
  } else {
    int64_t position = part.start;
    for (; position + lanes <= part.end; position += lanes) {
      const auto keys = keys_at<Order>(row, position);  // one at a time, their signs would be branches
      for (int lane = 0; lane < lanes; ++lane) entries[count++] = Entry::of(keys[lane], position + lane);
    }
    for (; position < part.end; ++position) keep(position);
  }
  return sort_entries<Order::kPasses>(entries, count, spare);
}

template <class Entry>
DOCCC_INLINE void store_positions(const Entry* entries, int64_t count, int64_t* positions) {
  for (int64_t i = 0; i < count; ++i) positions[i] = entries[i].position();
}

// Each step sorts `per_step` whole rows.
template <class Order, class T>
void sort_rows(const T* x, int64_t* result, Rows rows, int64_t step, int64_t per_step, uint64_t* room) {
  for (int64_t row = step * per_step; row < smaller((step + 1) * per_step, rows.outer); ++row) {
    const auto* sorted = leading_entries<Order>(x + row * rows.length, {0, rows.length}, rows.count, room);
    store_positions(sorted, rows.count, result + row * rows.count);
  }
}

// Top-k of long rows, first kernel: the leading entries of one part, which is no shorter than the result.
template <class Order, class T>
void select_in_part(const T* x, int64_t*, Rows rows, int64_t step, int64_t parts, uint64_t* candidates,
                    uint64_t* room) {
  using Entry = typename Order::Entry;
  const RowPart part = RowPart::of(rows.length, step % parts, parts);
  const Entry* leading = leading_entries<Order>(x + step / parts * rows.length, part, rows.count, room);
  __builtin_memcpy(reinterpret_cast<Entry*>(candidates) + step * rows.count, leading,
                   rows.count * sizeof(Entry));
}

// The second kernel: the leading entries among those of all of a row's parts.
template <class Order, class T>
void sort_candidates(const T*, int64_t* result, Rows rows, int64_t row, int64_t parts, uint64_t* candidates,
                     uint64_t* room) {
  using Entry = typename Order::Entry;
  Entry* const own = reinterpret_cast<Entry*>(candidates) + row * parts * rows.count;
  const Entry* sorted = sort_entries<Order::kPasses>(own, parts * rows.count, reinterpret_cast<Entry*>(room));
  store_positions(sorted, rows.count, result + row * rows.count);
}

// A long row is sorted by all threads. A first kernel finds the range of each part's keys.
template <class Order, class T>
void find_range(const T* x, int64_t*, Rows rows, int64_t step, int64_t parts, uint64_t* ranges) {
  using Keys = simd::Vector<typename Order::Key>;
  constexpr int lanes = simd::kLanes<Keys>;
  const RowPart part = RowPart::of(rows.length, step % parts, parts);
  x += step / parts * rows.length;
  Keys least = ~Keys{}, most{};
  const auto add = [&](Keys keys) {
    least = keys < least ? keys : least;
    most = keys > most ? keys : most;
  };
  int64_t i = part.start;
  for (; i + lanes <= part.end; i += lanes) add(keys_at<Order>(x, i));
  for (; i < part.end; ++i) add(Keys{} + Order::key_at(x, i));
  for (int lane = 1; lane < lanes; ++lane) {
    if (least[lane] < least[0]) least[0] = least[lane];
    if (most[lane] > most[0]) most[0] = most[lane];
  }
  ranges[2 * step] = least[0];
  ranges[2 * step + 1] = most[0];
}

// Each pass is then two kernels. Keys count from the row's least, so small integers need only the first few
// passes. `lists` holds two lists of entries for each row, which the passes write in turn. The first pass
// reads the elements themselves, and the last stores only positions.
template <class Order>
struct RadixPass {
  using Entry = typename Order::Entry;
  using Key = typename Order::Key;

  int64_t length, row, pass, passes = 1;
  RowPart part;
  Key least = ~Key(0);
  Entry* lists;

  RadixPass(Rows rows, int64_t step, int64_t parts, int64_t pass, const uint64_t* ranges, uint64_t* all_lists)
      : length(rows.length),
        row(step / parts),
        pass(pass),
        part(RowPart::of(length, step % parts, parts)),
        lists(reinterpret_cast<Entry*>(all_lists) + 2 * row * length) {
    Key most = 0;
    for (int64_t other = row * parts; other < (row + 1) * parts; ++other) {
      if (ranges[2 * other] < least) least = ranges[2 * other];
      if (ranges[2 * other + 1] > most) most = ranges[2 * other + 1];
    }
    while (passes < Order::kPasses && (most - least) >> passes * kDigitBits) ++passes;
  }

  Entry* list_of(int64_t writer) const { return lists + writer % 2 * length; }

  template <class Visit>
  DOCCC_INLINE void each_entry(const typename Order::Element* x, Visit visit) const {
    constexpr int lanes = simd::kLanes<simd::Vector<Key>>;
    int64_t i = part.start;
    if (pass > 0) {
      const Entry* const entries = list_of(pass - 1);
#pragma GCC unroll 4
      for (; i < part.end; ++i) visit(entries[i]);
      return;
    }
    x += row * length;
    for (; i + lanes <= part.end; i += lanes) {
      const auto keys = keys_at<Order>(x, i) - least;
      for (int lane = 0; lane < lanes; ++lane) visit(Entry::of(keys[lane], i + lane));
    }
    for (; i < part.end; ++i) visit(Entry::of(Order::key_at(x, i) - least, i));
  }
};

template <class Order, class T>
void count_digits(const T* x, int64_t*, Rows rows, int64_t step, int64_t parts, int64_t pass,
                  const uint64_t* ranges, uint64_t* lists, uint32_t* counts) {
  const RadixPass<Order> radix(rows, step, parts, pass, ranges, lists);
  if (pass >= radix.passes) return;
  uint32_t own[kDigitValues] = {};
  radix.each_entry(x, [&](auto entry) { ++own[digit_of(entry.key(), pass)]; });
  __builtin_memcpy(counts + step * kDigitValues, own, sizeof own);
}

template <class Order, class T>
void scatter_digits(const T* x, int64_t* result, Rows rows, int64_t step, int64_t parts, int64_t pass,
                    const uint64_t* ranges, uint64_t* lists, const uint32_t* counts) {
  const RadixPass<Order> radix(rows, step, parts, pass, ranges, lists);
  if (pass >= radix.passes) return;
  // Before a part's entries come all with smaller digits, and those with the same digit in earlier parts.
  uint32_t places[kDigitValues] = {}, totals[kDigitValues] = {};
  for (int64_t other = radix.row * parts; other < (radix.row + 1) * parts; ++other) {
    if (other == step) __builtin_memcpy(places, totals, sizeof places);
    for (int digit = 0; digit < kDigitValues; ++digit) totals[digit] += counts[other * kDigitValues + digit];
  }
  for (uint32_t digit = 0, place = 0; digit < kDigitValues; place += totals[digit++]) places[digit] += place;

  if (pass + 1 < radix.passes) {
    auto* const sorted = radix.list_of(pass);
    radix.each_entry(x, [&](auto entry) { sorted[places[digit_of(entry.key(), pass)]++] = entry; });
    return;
  }
  int64_t* const positions = result + radix.row * rows.count;
  radix.each_entry(x, [&](auto entry) {
    const uint32_t place = places[digit_of(entry.key(), pass)]++;
    if (place < rows.count) positions[place] = entry.position();
  });
}

}  // namespace doccc
