// How the threads of a block, and the blocks of a kernel, pass running totals to each other.
#pragma once

#include "doccc/device/lanes.cuh"
#include "doccc/totals.h"

namespace doccc {

// The shared memory that a recipe has set aside for a microkernel.
template <int BYTES>
struct SharedRoom {
  template <class T>
  DOCCC_INLINE T& as() const {
    static_assert(sizeof(T) <= BYTES, "the recipe has set aside too little shared memory");
    return *reinterpret_cast<T*>(shared_memory());
  }
};

DOCCC_INLINE int lane_index() { return thread_index() % 32; }

// Any value as 32-bit words.
template <class T>
struct Words {
  static constexpr int kCount = (sizeof(T) + 3) / 4;
  uint32_t words[kCount];

  static DOCCC_INLINE Words of(T value) {
    Words result{};
    __builtin_memcpy(result.words, &value, sizeof value);
    return result;
  }

  DOCCC_INLINE T value() const {
    T result;
    __builtin_memcpy(&result, words, sizeof result);
    return result;
  }
};

// The value that `lane` passes, modulo 32. The whole warp takes part.
template <class T>
DOCCC_INLINE T from_lane(T value, int lane) {
  Words<T> parts = Words<T>::of(value);
#pragma unroll
  for (uint32_t& word : parts.words) word = shuffle(word, lane & 31);
  return parts.value();
}

// What the threads before this one add up to, and what all of them do.
template <class Total>
struct Prefix {
  Total before, all;
};

// Over each LANES neighbouring threads of a warp.
template <class Function, int LANES, class Total>
DOCCC_INLINE Prefix<Total> scan_lanes(Total total) {
  const int lane = lane_index();
#pragma unroll
  for (int reach = 1; reach < LANES; reach *= 2) {
    const Total earlier = from_lane(total, lane - reach);
    if (lane % LANES >= reach) total = Function::combine(earlier, total);
  }
  const Total before = from_lane(total, lane - 1);
  return {lane % LANES ? before : Function::start(), from_lane(total, lane | (LANES - 1))};
}

// Over the warps of a block, each of which passes one total in all its threads. `room` is free again after
// it.
template <class Function, int WARPS, class Total>
DOCCC_INLINE Prefix<Total> scan_warps(Total total, Total (&room)[WARPS]) {
  if (lane_index() == 0) room[thread_index() / 32] = total;
  sync_block();
  const Prefix<Total> prefix = scan_lanes<Function, WARPS>(room[lane_index() % WARPS]);
  sync_block();
  return {from_lane(prefix.before, thread_index() / 32), prefix.all};
}

template <class Function, int WARPS, class Total>
DOCCC_INLINE Prefix<Total> scan_threads(Total total, Total (&room)[WARPS]) {
  const Prefix<Total> lanes = scan_lanes<Function, 32>(total);
  const Prefix<Total> warps = scan_warps<Function>(lanes.all, room);
  return {Function::combine(warps.before, lanes.before), warps.all};
}

// Blocks may start in any order, and one that has not started cannot be waited for. So a block that waits for
// earlier tiles takes its tile's number from a counter. Every lower number then belongs to a running block.
DOCCC_INLINE uint32_t take_ticket(uint32_t* counter, uint32_t& room) {
  if (thread_index() == 0) room = add_to_counter(counter, 1);
  sync_block();
  return room;
}

// Waits until other blocks have published `count` words, `stride` apart. An earlier kernel has cleared them,
// and no published word is zero, so each word is its own flag and needs no fence. The others come out as 1.
template <int MOST, class Word>
DOCCC_INLINE void wait_for_words(Word (&words)[MOST], const Word* first, int stride, int count) {
  while (true) {
    bool are_published = true;
#pragma unroll
    for (int i = 0; i < MOST; i++) words[i] = i < count ? load_published(first + i * stride) : 1;
#pragma unroll
    for (int i = 0; i < MOST; i++) are_published &= words[i] != 0;
    if (are_published) return;
    await_other_blocks();
  }
}

// A look-back with a fixed order of additions. Tiles come in groups. The last of a group publishes the total
// of the whole row so far, and every other tile just its own. A tile therefore combines what the tiles from
// `first_source` up to itself have published, whenever they did so.
template <int GROUP>
struct LookBack {
  int tile;

  DOCCC_INLINE bool ends_group() const { return tile % GROUP == GROUP - 1; }
  DOCCC_INLINE int first_source() const { return larger(tile / GROUP * GROUP - 1, 0); }
};

// The total of a row's tiles before `tile`, whose own total is `own`. All of the block's threads call it.
// `published` has a 64-bit word for each 32 bits of each tile's total.
template <class Function, int WARPS, class Total>
DOCCC_INLINE Total look_back(uint64_t* published, int tile, Total own, Total (&room)[WARPS]) {
  constexpr int kCount = Words<Total>::kCount;
  const LookBack<32 * WARPS> order{tile};
  const auto publish_total = [&](Total total) {
    const Words<Total> parts = Words<Total>::of(total);
#pragma unroll
    for (int i = 0; i < kCount; i++)
      publish(published + int64_t(tile) * kCount + i, 1ull << 32 | parts.words[i]);
  };
  if (thread_index() == 0 && !order.ends_group()) publish_total(own);
  if (tile == 0) return Function::start();

  Total earlier = Function::start();
  if (const int source = order.first_source() + thread_index(); source < tile) {
    uint64_t words[kCount];
    wait_for_words(words, published + int64_t(source) * kCount, 1, kCount);
    Words<Total> parts;
#pragma unroll
    for (int i = 0; i < kCount; i++) parts.words[i] = uint32_t(words[i]);
    earlier = parts.value();
  }
  const Total before = scan_threads<Function>(earlier, room).all;
  if (thread_index() == 0 && order.ends_group()) publish_total(Function::combine(before, own));
  return before;
}

}  // namespace doccc
