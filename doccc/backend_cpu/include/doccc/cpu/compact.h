// Compaction: finding the elements that pass a test, 64 at a time, so that few branches are mispredicted.
#pragma once

#include "doccc/cpu/vector.h"
#include "doccc/rows.h"

namespace doccc {

namespace simd {

// One bit for each lane of a comparison's result.
template <class Mask>
DOCCC_INLINE uint64_t lane_bits(Mask mask) {
  constexpr int size = sizeof(mask[0]);
#if defined(__AVX512F__)
  if constexpr (size == 1) return __builtin_ia32_cvtb2mask512(bit_cast<Vector<char>>(mask));
  if constexpr (size == 4) return __builtin_ia32_cvtd2mask512(bit_cast<Vector<int>>(mask));
  if constexpr (size == 8) return __builtin_ia32_cvtq2mask512(bit_cast<Vector<long long>>(mask));
#elif defined(__AVX2__)
  if constexpr (size == 1) return uint32_t(__builtin_ia32_pmovmskb256(bit_cast<Vector<char>>(mask)));
  if constexpr (size == 4) return __builtin_ia32_movmskps256(bit_cast<Floats>(mask));
  if constexpr (size == 8) return __builtin_ia32_movmskpd256(bit_cast<Vector<double>>(mask));
#else
  // Each lane keeps the bit of its own number, and a multiplication adds up a word's bytes in the top one.
  constexpr int half = kLanes<Mask> / 2;
  constexpr uint64_t own_bits = size == 1 ? 0x8040201008040201 : size == 4 ? 0x200000001 : 1;
  const auto words = (bit_cast<Vector<uint64_t>>(mask) & own_bits);
  return words[0] * 0x0101010101010101 >> 56 | words[1] * 0x0101010101010101 >> 56 << half;
#endif
}

}  // namespace simd

// Gives `visit` each run of up to 64 positions: where it starts, and a bit for each position that passes.
// `test_lanes` tests the vector at a position, and `test` one element.
template <class TestLanes, class Test, class Visit>
DOCCC_INLINE void test_runs(RowPart part, TestLanes test_lanes, Test test, Visit visit) {
  constexpr int lanes = simd::kLanes<decltype(test_lanes(0))>;
  for (int64_t start = part.start; start < part.end; start += 64) {
    const int size = smaller(part.end - start, 64);
    uint64_t bits = 0;
    if (size == 64) {
#pragma GCC unroll 16
      for (int i = 0; i < 64; i += lanes) bits |= simd::lane_bits(test_lanes(start + i)) << i;
    } else {
      int i = 0;
      for (; i + lanes <= size; i += lanes) bits |= simd::lane_bits(test_lanes(start + i)) << i;
      for (; i < size; ++i) bits |= uint64_t(test(start + i)) << i;
    }
    visit(start, bits);
  }
}

template <class Visit>
DOCCC_INLINE void each_bit(int64_t start, uint64_t bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(start + __builtin_ctzll(bits));
}

template <class Visit>
DOCCC_INLINE void test_flags(const bool* flags, RowPart part, Visit visit) {
  const auto test_lanes = [=](int64_t at) {
    return simd::read<simd::Vector<int8_t>>(flags + at, simd::All{}) != 0;
  };
  test_runs(part, test_lanes, [=](int64_t at) { return widen(flags[at]); }, visit);
}

// The first kernel of a compaction in several parts.
inline void count_flags(const bool* flags, int64_t*, Rows rows, int64_t step, int64_t parts,
                        uint64_t* counts) {
  int64_t count = 0;
  const auto add = [&](int64_t, uint64_t bits) { count += __builtin_popcountll(bits); };
  test_flags(flags, RowPart::of(rows.length, step, parts), add);
  counts[step] = count;
}

// Stores the positions of one part after those of the parts before. The last part also stores their number.
inline void compact_flags(const bool* flags, int64_t* result, Rows rows, int64_t step, int64_t parts,
                          const uint64_t* counts = nullptr) {
  int64_t count = 0;
  for (int64_t earlier = 0; earlier < step; ++earlier) count += counts[earlier];
  test_flags(flags, RowPart::of(rows.length, step, parts), [&](int64_t start, uint64_t bits) {
    each_bit(start, bits, [&](int64_t position) { result[++count] = position; });
  });
  if (step == parts - 1) result[0] = count;
}

}  // namespace doccc
