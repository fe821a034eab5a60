// Where a call's intermediate buffers lie in the arena, which is only as large as that call's sizes need.
//
// The compiler packs the buffers at their largest sizes, and records which lie directly below which while both
// are alive. Stacking them in that order keeps them apart at any sizes.
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

namespace doccc {

constexpr size_t kSlotAlignment = 256;

// The room for one buffer. It starts above the ends of its supports, which are earlier slots.
struct Slot {
  int size;  // which of the arena's formulas gives its bytes
  size_t most_bytes;
  int first_support;
  int support_count;
};

struct ArenaPlan {
  const Slot* slots;
  int slot_count;
  const int* supports;
  int64_t (*bytes)(int size, const int64_t* dims);
  size_t most_bytes;
  bool is_fixed;  // no slot's size follows the dimensions
};

// A zeroed one is closed.
struct ArenaLayout {
  size_t* starts;  // of each slot
  size_t* ends;
  size_t bytes;

  bool open(const ArenaPlan& plan) {
    starts = static_cast<size_t*>(calloc(2 * plan.slot_count + 1, sizeof(size_t)));
    if (!starts) return false;
    ends = starts + plan.slot_count;
    if (plan.is_fixed) stack(plan, [&](int i) { return bytes_of(plan.slots[i], plan, nullptr); });
    return true;
  }

  void close() { free(starts); }

  void follow(const ArenaPlan& plan, const int64_t* dims) {
    if (!plan.is_fixed) stack(plan, [&](int i) { return bytes_of(plan.slots[i], plan, dims); });
  }

  // Keeps every slot in its place if all are large enough, and says whether they moved. None shrinks.
  // One that must grow gets `ahead(needed)` bytes, or as many of them as it can ever need.
  template <class Ahead>
  bool cover(const ArenaPlan& plan, const int64_t* dims, Ahead ahead) {
    const auto is_small = [&](int i) { return ends[i] - starts[i] < bytes_of(plan.slots[i], plan, dims); };
    int first = 0;
    while (!plan.is_fixed && first < plan.slot_count && !is_small(first)) ++first;
    if (plan.is_fixed || first == plan.slot_count) return false;
    stack(plan, [&](int i) {
      if (!is_small(i)) return ends[i] - starts[i];
      const size_t wanted = ahead(bytes_of(plan.slots[i], plan, dims)), most = plan.slots[i].most_bytes;
      return wanted < most ? wanted : most;
    });
    return true;
  }

 private:
  // A buffer of a variant for other sizes is not used, and its formula may give anything.
  static size_t bytes_of(const Slot& slot, const ArenaPlan& plan, const int64_t* dims) {
    const int64_t wanted = plan.bytes(slot.size, dims);
    if (wanted <= 0) return 0;
    const size_t aligned = (size_t(wanted) + kSlotAlignment - 1) / kSlotAlignment * kSlotAlignment;
    return aligned < slot.most_bytes ? aligned : slot.most_bytes;
  }

  template <class Size>
  void stack(const ArenaPlan& plan, Size size_of) {
    bytes = 0;
    for (int i = 0; i < plan.slot_count; ++i) {
      const Slot& slot = plan.slots[i];
      const size_t size = size_of(i);
      starts[i] = 0;
      for (int j = 0; j < slot.support_count; ++j) {
        const size_t end = ends[plan.supports[slot.first_support + j]];
        if (end > starts[i]) starts[i] = end;
      }
      ends[i] = starts[i] + size;
      if (ends[i] > bytes) bytes = ends[i];
    }
  }
};

// How much to allocate for `needed` bytes in place of `held`. Sizes that creep up, as a cache's length does,
// then seldom allocate.
inline size_t grown_bytes(size_t held, size_t needed, size_t most) {
  const size_t ahead = held + held / 2 < most ? held + held / 2 : most;
  return needed > ahead ? needed : ahead;
}

}  // namespace doccc
