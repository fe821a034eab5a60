// The host's version of the back end's header of this name, which says what each function does.
#pragma once

#include "doccc/device/primitives.cuh"

namespace doccc {

inline void begin_products() { emulator::begin_products(); }
inline void commit_products() { emulator::commit_products(); }

template <int PENDING>
void wait_for_products() {
  emulator::wait_for_products(PENDING);
}

inline void pin(float&) {}
inline void pin(int32_t&) {}
inline void pin(uint32_t&) {}
inline void publish_tiles() {}

template <bool M_MAJOR = false, bool N_MAJOR = false, bool OVERWRITES = false, class T, int COUNT>
void wgmma(T type, SumOf<T> (&top)[COUNT], SumOf<T> (&bottom)[COUNT], uint64_t a, uint64_t b) {
  static_assert(COUNT % 2 == 0 && COUNT <= 64);
  static_assert(sizeof(T) == 2 || !(M_MAJOR || N_MAJOR), "only halves can be transposed");
  for (int n = 0; OVERWRITES && n < COUNT; n++) top[n] = bottom[n] = 0;
  emulator::wgmma(factor_of(type), 4 * COUNT, top, bottom, a, b, M_MAJOR, N_MAJOR);
}

template <class T, int COUNT>
void wgmma(T type, float (&top)[COUNT], float (&bottom)[COUNT], uint32_t (&a)[4], uint64_t b) {
  static_assert(sizeof(T) == 2 && COUNT % 8 == 0 && COUNT <= 64);
  emulator::wgmma_from_registers(factor_of(type), 4 * COUNT, top, bottom, a, b);
}

}  // namespace doccc
