// How both targets' microkernels find quantized weights, which doccc/schedule/packed_weights.py lays out.
//
// A panel has 32 columns, in one strip on a CPU and in several on a GPU. For each step of the depth, a strip
// holds one 32-bit word of each column's codes: four bytes, or eight 4-bit values, of which the first four
// are the bytes' low halves.
#pragma once

#include "doccc/float8.h"
#include "doccc/scalar.h"

namespace doccc::packed {

constexpr int kPanel = 32;

// The depth is summed in `Blocks` blocks, of which `Share` neighbours have one scale. The code `Centre`
// stands for zero, if there is no zero point.
template <int Bits, int Centre, int Block, int Blocks, int Share>
struct Format {
  static constexpr int kBits = Bits, kCentre = Centre, kBlock = Block, kBlocks = Blocks, kShare = Share;
  static constexpr int kDepth = Block * Blocks;
  static constexpr int kInWord = 32 / Bits;
  static constexpr int kStepBytes = 4 * kPanel;
  static constexpr int kPanelBytes = kDepth / kInWord * kStepBytes;
  static constexpr int kScalesInPanel = (Blocks + Share - 1) / Share * kPanel;
};

struct None {};

template <class T>
constexpr bool is_given = true;
template <>
inline constexpr bool is_given<None> = false;

// An integer code counts from the lowest one, and an 8-bit float is its own level.
template <class Code>
constexpr bool is_float8 = true;
template <>
inline constexpr bool is_float8<uint8_t> = false;

// Each pointer leads to the first column that is wanted. `levels` is a codebook of 16 floats.
template <class Stored, class Scale, class Zeros, class Levels>
struct Weights {
  using Code = Stored;
  static constexpr bool kHasZeros = is_given<Zeros>, kHasLevels = is_given<Levels>;

  const uint8_t* codes;
  const Scale* scales;
  Zeros zeros;
  Levels levels;
};

template <class Code, class Scale, class Zeros, class Levels>
DOCCC_INLINE Weights<Code, Scale, Zeros, Levels> weights(const Code* codes, const Scale* scales, Zeros zeros,
                                                         Levels levels) {
  return {reinterpret_cast<const uint8_t*>(codes), scales, zeros, levels};
}

}  // namespace doccc::packed
