// Vectors of the 8-bit floats, which are widened when loaded and rounded when stored.
#pragma once

#include "doccc/cpu/integers.h"
#include "doccc/float8.h"

namespace doccc::simd {

#define DOCCC_FLOAT8(T)                                                                   \
  template <class Lanes>                                                                  \
  DOCCC_INLINE Floats load(const T* from, Lanes lanes) {                                  \
    return Float8<T, Floats, Words>::decode(bit_cast<Words>(load(&from->bits, lanes)));   \
  }                                                                                       \
  template <class Lanes>                                                                  \
  DOCCC_INLINE void store(T* to, Floats value, Lanes lanes) {                             \
    store(&to->bits, bit_cast<Ints>(Float8<T, Floats, Words>::encode(value)), lanes);     \
  }                                                                                       \
  DOCCC_INLINE Floats round_##T(Floats value) {                                           \
    return Float8<T, Floats, Words>::decode(Float8<T, Floats, Words>::encode(value));     \
  }

DOCCC_FLOAT8(e4m3)
DOCCC_FLOAT8(e5m2)

#undef DOCCC_FLOAT8

}  // namespace doccc::simd
