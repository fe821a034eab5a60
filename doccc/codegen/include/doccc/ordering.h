// What sorts compare on both targets: unsigned keys that are in the order wanted, joined with positions.
#pragma once

#include "doccc/scalar.h"

namespace doccc {

template <int BYTES>
struct Integers;
template <>
struct Integers<1> {
  using Unsigned = uint8_t;
};
template <>
struct Integers<2> {
  using Unsigned = uint16_t;
};
template <>
struct Integers<4> {
  using Unsigned = uint32_t;
};
template <>
struct Integers<8> {
  using Unsigned = uint64_t;
};

// The bits of a type's infinity. They are zero for a type that is no float.
template <class T>
constexpr uint64_t kInfinityBits = 0;
template <>
inline constexpr uint64_t kInfinityBits<f16> = 0x7C00;
template <>
inline constexpr uint64_t kInfinityBits<bf16> = 0x7F80;
template <>
inline constexpr uint64_t kInfinityBits<float> = 0x7F800000;
template <>
inline constexpr uint64_t kInfinityBits<double> = 0x7FF0000000000000;

constexpr int kDigitBits = 8, kDigitValues = 1 << kDigitBits;  // of a radix sort
constexpr uint32_t kNoPosition = ~0u;

// A key, and the position of its element. No two in a row are equal, so any sort of entries is stable.
template <class Key>
struct Entry;

template <>
struct Entry<uint32_t> {
  uint64_t bits;

  static DOCCC_INLINE Entry of(uint32_t key, uint32_t position) { return {uint64_t(key) << 32 | position}; }
  DOCCC_INLINE uint32_t key() const { return bits >> 32; }
  DOCCC_INLINE uint32_t position() const { return uint32_t(bits); }
  DOCCC_INLINE bool operator<(Entry other) const { return bits < other.bits; }
};

template <>
struct alignas(16) Entry<uint64_t> {
  uint64_t high, low;

  static DOCCC_INLINE Entry of(uint64_t key, uint32_t position) { return {key, position}; }
  DOCCC_INLINE uint64_t key() const { return high; }
  DOCCC_INLINE uint32_t position() const { return uint32_t(low); }
  DOCCC_INLINE bool operator<(Entry other) const {
    return (high < other.high) | ((high == other.high) & (position() < other.position()));
  }
};

template <class Key>
DOCCC_INLINE int digit_of(Key key, int pass) {
  return key >> pass * kDigitBits & (kDigitValues - 1);
}

// One order of the type T. A key fills as many low bytes as T has, so a radix sort takes that many passes.
template <class T, bool DESCENDING>
struct Order {
  using Element = T;
  using Bits = typename Integers<sizeof(T)>::Unsigned;
  using Key = typename Integers<sizeof(T) == 8 ? 8 : 4>::Unsigned;
  using Entry = doccc::Entry<Key>;

  static constexpr int kPasses = sizeof(T);
  static constexpr Key kLastKey = Bits(~Bits(0)), kSign = kLastKey / 2 + 1;

  // For one element's bits, widened to a Key, or for a vector of them.
  template <class Keys>
  static DOCCC_INLINE Keys key_of(Keys bits) {
    Keys key = bits;
    if constexpr (kInfinityBits<T> != 0) {
      // Both zeros come to one key, and so do all NaNs.
      const Keys magnitude = bits & (kSign - 1);
      key = bits >= kSign ? kSign - magnitude : kSign + magnitude;
      key = magnitude > Key(kInfinityBits<T>) ? key | kLastKey : key;
    } else if constexpr (T(2) == T(1)) {
      key = (bits + kLastKey) >> kDigitBits;  // a caller's bool may be any byte
    } else if constexpr (is_signed<T>) {
      key = bits ^ kSign;
    }
    return DESCENDING ? key ^ kLastKey : key;
  }

  static DOCCC_INLINE Key key_at(const T* row, int64_t position) {
    return key_of(Key(reinterpret_cast<const Bits*>(row)[position]));
  }

  static DOCCC_INLINE Entry entry_at(const T* row, uint32_t position) {
    return Entry::of(key_at(row, position), position);
  }

  // It goes after the entry of every element.
  static DOCCC_INLINE Entry padding() { return Entry::of(kLastKey, kNoPosition); }
};

template <class T>
using argsort = Order<T, false>;
template <class T>
using argsort_descending = Order<T, true>;

}  // namespace doccc
