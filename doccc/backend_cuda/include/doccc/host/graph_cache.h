// A function's recent graphs.
//
// To patch a graph costs far less than to build one, and to find one that needs no patch costs nothing. So new
// sizes take over a graph that runs the same kernels, and those that then come back get one of their own.
#pragma once

#include "doccc/host/graph.h"

namespace doccc {

class GraphCache {
 public:
  // A graph for this run, up to date. `stream` is one that nothing else uses.
  int find(const Run& run, const Workspace& workspace, CUstream stream, const Graph*& result) {
    const uint64_t key = key_of(run);
    int found = kNone;
    for (int at = 0; at < count_ && found == kNone; ++at) {
      if (entries_[at].key == key) DOCCC_TRY(try_entry(at, run, workspace, found));
    }
    const bool takes_over = found == kNone && (count_ == kCapacity || !was_displaced(key));
    for (int at = count_ - 1; takes_over && at >= 0 && found == kNone; --at) {
      if (entries_[at].key != key) DOCCC_TRY(try_entry(at, run, workspace, found));
    }
    if (found == kNone) DOCCC_TRY(add_entry(run, workspace, stream, found));

    Entry entry = entries_[found];
    if (takes_over && entry.key != key) displaced_[displaced_count_++ % kCapacity] = entry.key;
    entry.key = key;
    memmove(entries_ + 1, entries_, found * sizeof(Entry));
    entries_[0] = entry;
    result = &entries_[0].graph;
    return DOCCC_OK;
  }

  void clear() {
    while (count_ > 0) close(entries_[--count_].graph);
  }

 private:
  static constexpr int kCapacity = 32;
  static constexpr int kNone = -1;

  struct Entry {
    uint64_t key;
    Graph graph;
  };

  // A hash of the state and of the sizes that the caller chooses. Two that collide only cost patches.
  static uint64_t key_of(const Run& run) {
    constexpr uint64_t kOddMultiplier = 0x9E3779B97F4A7C15;
    uint64_t key = reinterpret_cast<uintptr_t>(run.call.state) + 1;
    for (int i = 0; i < run.plan.counts.dims; ++i) {
      if (!run.plan.counts.is_length[i]) key = key * kOddMultiplier + run.dims[i];
    }
    return key;
  }

  bool was_displaced(uint64_t key) const {
    return std::find(displaced_, displaced_ + kCapacity, key) != displaced_ + kCapacity;
  }

  int try_entry(int at, const Run& run, const Workspace& workspace, int& found) {
    bool fits;
    DOCCC_TRY(update(entries_[at].graph, run, workspace, fits));
    if (fits) found = at;
    return DOCCC_OK;
  }

  int add_entry(const Run& run, const Workspace& workspace, CUstream stream, int& found) {
    if (count_ == kCapacity) close(entries_[--count_].graph);
    Entry& entry = entries_[count_] = {key_of(run), {}};
    if (const int status = build(entry.graph, run, workspace, stream)) {
      close(entry.graph);
      return status;
    }
    found = count_++;
    return DOCCC_OK;
  }

  Entry entries_[kCapacity];  // the most recently used first
  int count_;
  uint64_t displaced_[kCapacity];  // the latest keys to lose their graphs
  unsigned displaced_count_;
};

}  // namespace doccc
