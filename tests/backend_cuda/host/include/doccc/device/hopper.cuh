// The host's version of the back end's header of this name, which says what each function does.
#pragma once

#include "doccc/device/primitives.cuh"

namespace doccc {

struct alignas(128) TensorMap {
  uint64_t opaque[16];
};

struct Barrier {
  uint64_t state;
};

inline bool elect_one() { return thread_index() % 32 == warp_uniform(0); }  // the whole warp must come
inline void initialize(Barrier* barrier, int arrivals) { emulator::initialize(barrier, arrivals); }
inline void publish_barriers() { emulator::publish_barriers(); }
inline void arrive(Barrier* barrier) { emulator::arrive(barrier, 0); }
inline void arrive_expecting(Barrier* barrier, int bytes) { emulator::arrive(barrier, bytes); }
inline void wait(Barrier* barrier, int parity) { emulator::wait(barrier, parity); }
inline void prefetch(const TensorMap&) {}

inline void copy_once(const void* to, const void* from, int bytes, Barrier* barrier) {
  emulator::copy_bytes(to, from, bytes, barrier);
}

template <int RANK>
void copy_box(void* to, const TensorMap& map, Barrier* barrier, const int (&c)[RANK]) {
  emulator::copy_box(to, &map, barrier, c, RANK);
}

inline void copy_windows(void* to, const TensorMap& map, Barrier* barrier, const int (&c)[6]) {
  emulator::copy_windows(to, &map, barrier, c);
}

inline void sync_cluster() { emulator::sync_cluster(); }

inline void send(void* to, Barrier* barrier, int rank, const float* values) {
  emulator::send(to, barrier, rank, values);
}

template <int COUNT>
void shrink_registers() {
  static_assert(COUNT % 8 == 0 && COUNT >= 24 && COUNT <= 256);
}

template <int COUNT>
void grow_registers() {
  static_assert(COUNT % 8 == 0 && COUNT >= 24 && COUNT <= 256);
}

}  // namespace doccc
