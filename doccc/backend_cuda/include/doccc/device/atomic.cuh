// Atomic updates whose final result has the same bits in whatever order the threads make them.
#pragma once

#include "doccc/device/lanes.cuh"

namespace doccc::atomic {

template <int BYTES>
struct Words {
  using Signed = int32_t;
  using Unsigned = uint32_t;
};

template <>
struct Words<8> {
  using Signed = int64_t;
  using Unsigned = uint64_t;
};

template <class T>
constexpr bool is_float = T(0.5) != T(0);

// For integers, which wrap around.
template <class T>
DOCCC_INLINE void add(T* to, T value) {
  using Unsigned = typename Words<sizeof(T)>::Unsigned;
  reduce_add(reinterpret_cast<Unsigned*>(to), Unsigned(value));
}

// Floats whose sign is clear are ordered as their bits are, taken as signed integers. The others are in the
// reverse order of their bits, taken as unsigned ones. A NaN is written as the bits that win from then on.
// One that was there from the start may have any bits, so every thread looks first, and leaves it alone.
template <class T>
DOCCC_INLINE void maximum(T* to, T value) {
  if constexpr (is_float<T>) {
    using Signed = typename Words<sizeof(T)>::Signed;
    using Unsigned = typename Words<sizeof(T)>::Unsigned;
    const T old = *const_cast<const volatile T*>(to);
    if (old != old || old > value) return;
    const Signed bits = value != value ? Signed(~Unsigned(0) >> 1) : reinterpret<Signed>(value);
    if (bits >= 0) {
      reduce_max(reinterpret_cast<Signed*>(to), bits);
    } else {
      reduce_min(reinterpret_cast<Unsigned*>(to), Unsigned(bits));
    }
  } else {
    reduce_max(to, value);
  }
}

template <class T>
DOCCC_INLINE void minimum(T* to, T value) {
  if constexpr (is_float<T>) {
    using Signed = typename Words<sizeof(T)>::Signed;
    using Unsigned = typename Words<sizeof(T)>::Unsigned;
    const T old = *const_cast<const volatile T*>(to);
    if (old != old || old < value) return;
    const Signed bits = value != value ? Signed(-1) : reinterpret<Signed>(value);
    if (bits >= 0) {
      reduce_min(reinterpret_cast<Signed*>(to), bits);
    } else {
      reduce_max(reinterpret_cast<Unsigned*>(to), Unsigned(bits));
    }
  } else {
    reduce_min(to, value);
  }
}

}  // namespace doccc::atomic
