// Vectors as wide as the target's registers, and how they move to and from memory.
//
// The few instructions that GCC's vector types cannot express are written as assembly, because
// <immintrin.h> takes longer to read than a small model takes to compile.
#pragma once

#include "doccc/scalar.h"

namespace doccc {

// Brings `count` elements into the second-level cache. They may lie outside their buffer.
// g++ drops a call of a function that only prefetches, so a lambda around this must be always_inline too.
template <class T>
DOCCC_INLINE void prefetch(const T* buffer, int64_t offset, int count) {
  const uintptr_t start = uintptr_t(buffer) + offset * sizeof(T);
#pragma GCC unroll 16
  for (uintptr_t byte = 0; byte < count * sizeof(T); byte += 64) {
    __builtin_prefetch(reinterpret_cast<void*>(start + byte), 0, 2);
  }
}

}  // namespace doccc

namespace doccc::simd {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T, int Lanes = kBytes / sizeof(T)>
using Vector = typename VectorOf<T, Lanes>::type;

// The result of comparing two Vector<T>: all ones in each lane where it holds.
template <class T>
using Mask = decltype(Vector<T>{} < Vector<T>{});

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(V{}[0]);

using Floats = Vector<float>;
using Ints = Vector<int32_t>;
using Words = Vector<uint32_t>;
using Halves = Vector<uint16_t, kLanes<Floats>>;

template <class To, class From>
DOCCC_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
DOCCC_INLINE Vector<T> splat(T value) {
  return value - Vector<T>{};  // unlike adding zero, this keeps the sign of -0.0
}

template <class T>
DOCCC_INLINE Mask<T> splat_mask(bool value) {
  return Mask<T>{} - int8_t(value);  // GCC 12 can crash on a choice between two constant vectors
}

// Lane i of the result is lane `picks[i]` of `from`. Only the low bits of a pick count.
template <class V, class Picks>
DOCCC_INLINE V shuffle(V from, Picks picks) {
#if defined(__clang__)
  return __builtin_shufflevector(from, picks);
#else
  return __builtin_shuffle(from, picks);
#endif
}

// Likewise from the lanes of `low` and then those of `high`.
template <class V, class Picks>
DOCCC_INLINE V shuffle(V low, V high, Picks picks) {
#if defined(__clang__)
  return (picks & kLanes<V>) == 0 ? shuffle(low, picks) : shuffle(high, picks);
#else
  return __builtin_shuffle(low, high, picks);
#endif
}

// The lanes that an access may touch: all of them, or those from `first` up to `last`. Either bound may
// lie outside the vector.
struct All {};
struct Range {
  int64_t first, last;
};

DOCCC_INLINE int clamped(int64_t lane, int lanes) { return smaller(larger(lane, 0), lanes); }

template <class T>
DOCCC_INLINE Mask<T> mask_of(Range range) {
  constexpr int lanes = kLanes<Mask<T>>;
  Mask<T> lane{};
#pragma GCC unroll 64
  for (int i = 0; i < lanes; ++i) lane[i] = i;
  return lane >= int8_t(clamped(range.first, lanes)) && lane < int8_t(clamped(range.last, lanes));
}

template <class V>
DOCCC_INLINE V read(const void* from, All) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
DOCCC_INLINE void write(void* to, V value, All) {
  __builtin_memcpy(to, &value, sizeof value);
}

#if defined(__AVX512F__)

template <int Lanes>
DOCCC_INLINE auto bits_of(Range range) {
  const int first = clamped(range.first, Lanes), last = clamped(range.last, Lanes);
  if constexpr (Lanes <= 16) {
    return uint16_t(((1u << last) - 1) & (~0u << first));
  } else {
    return __builtin_ia32_bzhi_di(~0ull, last) & ~__builtin_ia32_bzhi_di(~0ull, first);
  }
}

// Lanes outside the range read as zero.
template <class V>
DOCCC_INLINE V read(const void* from, Range range) {
  const auto bits = bits_of<kLanes<V>>(range);
  const auto& memory = *static_cast<const char (*)[sizeof(V)]>(from);
  Vector<char, sizeof(V) < 16 ? 16 : sizeof(V)> bytes;
  asm("vmovdqu%c3 %1, %0%{%2%}%{z%}" : "=v"(bytes) : "m"(memory), "Yk"(bits), "n"(8 * sizeof(V{}[0])));
  return read<V>(&bytes, All{});
}

template <class V>
DOCCC_INLINE void write(void* to, V value, Range range) {
  const auto bits = bits_of<kLanes<V>>(range);
  auto& memory = *static_cast<char (*)[sizeof(V)]>(to);
  Vector<char, sizeof(V) < 16 ? 16 : sizeof(V)> bytes{};
  __builtin_memcpy(&bytes, &value, sizeof value);
  asm("vmovdqu%c3 %1, %0%{%2%}" : "+m"(memory) : "v"(bytes), "Yk"(bits), "n"(8 * sizeof(V{}[0])));
}

#else

// Lanes outside the range read as zero.
template <class V>
DOCCC_INLINE V read(const void* from, Range range) {
  if (range.first <= 0 && range.last >= kLanes<V>) return read<V>(from, All{});
  V value{};
#if defined(__AVX2__)
  if constexpr (sizeof(V) == kBytes && sizeof(value[0]) == sizeof(double)) {
    const Mask<double> lane{0, 1, 2, 3}, mask = lane >= range.first && lane < range.last;
    const auto& memory = *static_cast<const char (*)[sizeof(V)]>(from);
    asm("vmaskmovpd %1, %2, %0" : "=x"(value) : "m"(memory), "x"(mask));
    return value;
  }
#endif
  for (int lane = clamped(range.first, kLanes<V>); lane < clamped(range.last, kLanes<V>); ++lane) {
    auto element = value[0];
    __builtin_memcpy(&element, static_cast<const char*>(from) + lane * sizeof element, sizeof element);
    value[lane] = element;
  }
  return value;
}

template <class V>
DOCCC_INLINE void write(void* to, V value, Range range) {
  if (range.first <= 0 && range.last >= kLanes<V>) return write(to, value, All{});
  if constexpr (sizeof(value[0]) == sizeof(double)) {  // so few lanes can stay in their register
#pragma GCC unroll 4
    for (int lane = 0; lane < kLanes<V>; ++lane) {
      const auto element = value[lane];
      char* const place = static_cast<char*>(to) + lane * sizeof element;
      if (lane >= range.first && lane < range.last) __builtin_memcpy(place, &element, sizeof element);
    }
    return;
  }
  for (int lane = clamped(range.first, kLanes<V>); lane < clamped(range.last, kLanes<V>); ++lane) {
    const auto element = value[lane];
    __builtin_memcpy(static_cast<char*>(to) + lane * sizeof element, &element, sizeof element);
  }
}

#endif

template <class Lanes>
DOCCC_INLINE Floats load(const float* from, Lanes lanes) {
  return read<Floats>(from, lanes);
}

template <class Lanes>
DOCCC_INLINE Vector<double> load(const double* from, Lanes lanes) {
  return read<Vector<double>>(from, lanes);
}

// The lanes of a read that starts `shift` elements on, for those of a vector of every other element.
DOCCC_INLINE All spread(All lanes, int) { return lanes; }
DOCCC_INLINE Range spread(Range lanes, int shift) { return {2 * lanes.first - shift, 2 * lanes.last - 1 - shift}; }

// The two reads overlap by one element, so that the second ends at the last one that is wanted.
template <class T, class Lanes>
DOCCC_INLINE Vector<T> load_every_other(const T* from, Lanes lanes) {
  constexpr int count = kLanes<Vector<T>>;
  Mask<T> picks{};
#pragma GCC unroll 16
  for (int i = 0; i < count; ++i) picks[i] = 2 * i + (2 * i >= count);
  const auto low = read<Vector<T>>(from, spread(lanes, 0));
  const auto high = read<Vector<T>>(from + count - 1, spread(lanes, count - 1));
  return shuffle(low, high, picks);
}

// One part of each of a vector's worth of pairs, such as complex numbers. Both parts share their reads.
template <int Part, class T>
DOCCC_INLINE Vector<T> load_part(const T* pairs) {
  constexpr int count = kLanes<Vector<T>>;
  // AVX2's shuffles are fast only within 16 bytes, so there the halves first change places.
  constexpr int group = kBytes == 32 ? count / 2 : count;
  auto low = read<Vector<T>>(pairs, All{}), high = read<Vector<T>>(pairs + count, All{});
  Mask<T> firsts{}, picks{};
#pragma GCC unroll 16
  for (int i = 0; i < count; ++i) {
    const int place = 2 * (i % group) + Part;
    firsts[i] = i / group * count + i % group;
    picks[i] = i / group * group + place / group * count + place % group;
  }
  if constexpr (group == count) return shuffle(low, high, picks);
  return shuffle(shuffle(low, high, firsts), shuffle(low, high, firsts + group), picks);
}

// The lanes that a read has, for those of a vector that goes backwards from its last element.
DOCCC_INLINE All mirrored(All lanes, int) { return lanes; }
DOCCC_INLINE Range mirrored(Range lanes, int count) { return {count - lanes.last, count - lanes.first}; }

template <class T, class Lanes>
DOCCC_INLINE Vector<T> load_backwards(const T* from, Lanes lanes) {
  constexpr int count = kLanes<Vector<T>>;
  Mask<T> picks{};
#pragma GCC unroll 16
  for (int i = 0; i < count; ++i) picks[i] = count - 1 - i;
  return shuffle(read<Vector<T>>(from - (count - 1), mirrored(lanes, count)), picks);
}

template <class T, class Lanes>
DOCCC_INLINE Mask<T> load_mask(const bool* from, Lanes lanes) {
  return __builtin_convertvector(read<Vector<int8_t, kLanes<Mask<T>>>>(from, lanes), Mask<T>) != 0;
}

// Where lanes are as wide as the elements.
#define DOCCC_STORE(T)                                           \
  template <class Lanes>                                         \
  DOCCC_INLINE void store(T* to, Vector<T> value, Lanes lanes) { \
    write(to, value, lanes);                                     \
  }

DOCCC_STORE(float)
DOCCC_STORE(double)
DOCCC_STORE(int64_t)
DOCCC_STORE(uint64_t)
DOCCC_STORE(int32_t)
DOCCC_STORE(uint32_t)
DOCCC_STORE(int16_t)
DOCCC_STORE(int8_t)
DOCCC_STORE(uint8_t)

#undef DOCCC_STORE

// Combines the lanes, always in the same order.
template <class V, class Combine>
DOCCC_INLINE auto reduce(V value, Combine combine) {
  decltype(value < value) lane{};
#pragma GCC unroll 64
  for (int i = 0; i < kLanes<V>; ++i) lane[i] = i;
  if constexpr (kLanes<V> > 32) value = combine(value, shuffle(value, lane ^ 32));
  if constexpr (kLanes<V> > 16) value = combine(value, shuffle(value, lane ^ 16));
  if constexpr (kLanes<V> > 8) value = combine(value, shuffle(value, lane ^ 8));
  if constexpr (kLanes<V> > 4) value = combine(value, shuffle(value, lane ^ 4));
  if constexpr (kLanes<V> > 2) value = combine(value, shuffle(value, lane ^ 2));
  return combine(value, shuffle(value, lane ^ 1))[0];
}

}  // namespace doccc::simd
