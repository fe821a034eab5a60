// The GEMM microkernels for quantized weights, which stay packed in memory and are unpacked in registers.
//
// A vector of a panel's words is just what a dot-product instruction takes, so no sum is added across lanes.
// The depth goes in blocks. A block is summed from zero, and then scaled and added to the totals.
#pragma once

#include "doccc/cpu/dot.h"
#include "doccc/cpu/narrow.h"
#include "doccc/packed_weights.h"

namespace doccc::packed {

using simd::Floats;
using simd::Ints;
using simd::Words;

constexpr int kLanes = simd::kLanes<Floats>;

DOCCC_INLINE Floats as_floats(Floats x) { return x; }
DOCCC_INLINE Floats as_floats(Ints x) { return simd::integer::to_float(x); }

// The scales or the zero points of one vector of columns.
template <class F, class T>
DOCCC_INLINE Floats of_block(const T* first, int block, int vector) {
  return as_floats(simd::load(first + block / F::kShare * kPanel + vector * kLanes, simd::All{}));
}

template <class F>
DOCCC_INLINE Words words_at(const uint8_t* codes, int step, int vector) {
  return simd::read<Words>(codes + step * F::kStepBytes + vector * simd::kBytes, simd::All{});
}

// Float rows. The weights' levels are exact in float32, so this is as accurate as any float product.
struct FloatRows {
  struct Rows {
    const float* values;

    template <class F>
    DOCCC_INLINE Rows from(int64_t row) const {
      return {values + row * F::kDepth};
    }
  };

  // The level of the code in each lane's lowest bits.
  template <class F, class W>
  static DOCCC_INLINE Floats level(Words bits, const W& weights) {
    const Ints codes = simd::bit_cast<Ints>(bits);
    if constexpr (is_float8<typename W::Code>) {
      return Float8<typename W::Code, Floats, Words>::decode(bits);
    } else if constexpr (W::kHasLevels) {
      auto part = [&](int n) { return simd::load(weights.levels + n * kLanes, simd::All{}); };
      if constexpr (kLanes == 16) return simd::shuffle(part(0), codes);
      const Floats first = simd::shuffle(part(0), part(1), codes);
      if constexpr (kLanes == 8) return first;
      return (codes & 8) == 0 ? first : simd::shuffle(part(2), part(3), codes);
    } else if constexpr (F::kBits == 4 && kLanes == 16) {
      // One permutation does the masking, the conversion and the subtraction.
      Floats table{};
#pragma GCC unroll 16
      for (int code = 0; code < kLanes; ++code) table[code] = code - F::kCentre;
      return simd::shuffle(table, codes);
    } else {
      return as_floats((codes & ((1 << F::kBits) - 1)) - F::kCentre);
    }
  }

  template <class F, int Count, int Vectors, class W>
  static DOCCC_INLINE void add_block(Floats (&totals)[Count][Vectors], Rows rows, const W& weights,
                                     int block) {
    // Few rows need several sums each, or every addition would wait for the one before.
    constexpr int kChains = Count * Vectors <= 2 ? 4 : Count * Vectors <= 4 ? 2 : 1;
    constexpr int kSteps = F::kBlock / F::kInWord;
    Floats accumulator[kChains][Count][Vectors] = {};
    [[maybe_unused]] Floats zeros[Vectors];
    if constexpr (W::kHasZeros) {
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) zeros[j] = of_block<F>(weights.zeros, block, j);
    }
#pragma GCC unroll 1
    for (int step = block * kSteps; step < (block + 1) * kSteps; ++step) {
#pragma GCC unroll 8
      for (int k = 0; k < F::kInWord; ++k) {
        Floats columns[Vectors];
#pragma GCC unroll 8
        for (int j = 0; j < Vectors; ++j) {
          columns[j] = level<F>(words_at<F>(weights.codes, step, j) >> (k % 4 * 8 + k / 4 * 4), weights);
          if constexpr (W::kHasZeros) columns[j] -= zeros[j];
        }
#pragma GCC unroll 16
        for (int i = 0; i < Count; ++i) {
          const Floats row = simd::splat(rows.values[i * F::kDepth + step * F::kInWord + k]);
#pragma GCC unroll 8
          for (int j = 0; j < Vectors; ++j) accumulator[k % kChains][i][j] += row * columns[j];
        }
      }
    }
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      const Floats scale = of_block<F>(weights.scales, block, j);
#pragma GCC unroll 16
      for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 4
        for (int chain = 1; chain < kChains; ++chain) accumulator[0][i][j] += accumulator[chain][i][j];
        totals[i][j] += accumulator[0][i][j] * scale;
      }
    }
  }
};

// The ways to multiply four signed bytes of a row by four codes of each column. Each takes the codes less
// its `kBias`. `start` and `finish` add a number to the sum, at whichever end that is free.

template <class Code, int Bias>
struct Dot {
  static constexpr int kBias = Bias;

  static DOCCC_INLINE Ints start(Ints addend) { return addend; }
  static DOCCC_INLINE Ints add(Ints sum, Ints row, Ints codes) {
    DotBytes<int8_t, Code>::add(sum, row, codes);
    return sum;
  }
  static DOCCC_INLINE Ints finish(Ints sum, Ints) { return sum; }
};

#if defined(__x86_64__)

// The sums of neighbouring pairs of 16-bit lanes.
DOCCC_INLINE Ints added_pairs(Ints halves) {
  Ints sums;
  asm("vpmaddwd %2, %1, %0" : "=v"(sums) : "v"(halves), "v"(simd::splat(0x00010001)));
  return sums;
}

// For 4-bit codes with no VNNI. Sixteen products of at most 15 * 127 fit 16 bits, which allows a block of 32.
struct ShortAccumulator {
  static constexpr int kBias = 0;

  static DOCCC_INLINE Ints start(Ints) { return Ints{}; }
  static DOCCC_INLINE Ints add(Ints sum, Ints row, Ints codes) {
    Ints pairs;
    asm("vpmaddubsw %2, %3, %1\n vpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(row), "v"(codes));
    return sum;
  }
  static DOCCC_INLINE Ints finish(Ints sum, Ints addend) { return added_pairs(sum) + addend; }
};

// For 8-bit codes with no VNNI. A code's sign moves to the row's byte, which is never -128. Two products of
// at most 128 * 127 then fit 16 bits, so vpmaddubsw does not saturate.
struct MovedSigns {
  static constexpr int kBias = 128;

  static DOCCC_INLINE Ints start(Ints addend) { return addend; }
  static DOCCC_INLINE Ints add(Ints sum, Ints row, Ints codes) {
    using Bytes = simd::Vector<int8_t>;
    Ints magnitudes, pairs;
    asm("vpabsb %1, %0" : "=v"(magnitudes) : "v"(codes));
#if defined(__AVX512F__)
    const Bytes bytes = simd::bit_cast<Bytes>(row);
    const Bytes flipped = simd::bit_cast<Bytes>(codes) < 0 ? -bytes : bytes;
#else
    Bytes flipped;
    asm("vpsignb %2, %1, %0" : "=x"(flipped) : "x"(row), "x"(codes));
#endif
    asm("vpmaddubsw %2, %3, %1\n vpmaddwd %4, %1, %1\n vpaddd %1, %0, %0"
        : "+v"(sum), "=&v"(pairs)
        : "v"(flipped), "v"(magnitudes), "v"(simd::splat(0x00010001)));
    return sum;
  }
  static DOCCC_INLINE Ints finish(Ints sum, Ints) { return sum; }
};

#endif

// Rows of int8, with a scale and the sum of the bytes for each block. That sum takes out the zero point.
template <class Multiply>
struct ByteRows {
  struct Rows {
    const int8_t* values;
    const float* scales;
    const int32_t* sums;

    template <class F>
    DOCCC_INLINE Rows from(int64_t row) const {
      return {values + row * F::kDepth, scales + row * F::kBlocks, sums + row * F::kBlocks};
    }
  };

  template <class F>
  static DOCCC_INLINE Ints four_codes(Words words, int half) {
    if constexpr (F::kBits == 4) return simd::bit_cast<Ints>(words >> 4 * half & 0x0f0f0f0f);
    return simd::bit_cast<Ints>(Multiply::kBias ? words ^ 0x80808080 : words);
  }

  template <class F, int Count, int Vectors, class W>
  static DOCCC_INLINE void add_block(Floats (&totals)[Count][Vectors], Rows rows, const W& weights,
                                     int block) {
    constexpr int kSteps = F::kBlock / F::kInWord;
    auto row_sum = [&](int i) { return simd::splat(rows.sums[i * F::kBlocks + block]); };
    auto centring = [&](int i) { return row_sum(i) * (Multiply::kBias - F::kCentre); };
    Ints accumulator[Count][Vectors];
#pragma GCC unroll 16
    for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) accumulator[i][j] = Multiply::start(centring(i));
    }
#pragma GCC unroll 8
    for (int four = 0; four < F::kBlock / 4; ++four) {
      constexpr int kHalves = F::kInWord / 4;
      Ints columns[Vectors];
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) {
        columns[j] =
            four_codes<F>(words_at<F>(weights.codes, block * kSteps + four / kHalves, j), four % kHalves);
      }
#pragma GCC unroll 16
      for (int i = 0; i < Count; ++i) {
        const int8_t* bytes = rows.values + i * F::kDepth + block * F::kBlock + 4 * four;
        const Ints row = simd::splat(simd::read<int32_t>(bytes, simd::All{}));
#pragma GCC unroll 8
        for (int j = 0; j < Vectors; ++j)
          accumulator[i][j] = Multiply::add(accumulator[i][j], row, columns[j]);
      }
    }
#pragma GCC unroll 16
    for (int i = 0; i < Count; ++i) {
      const float row_scale = rows.scales[i * F::kBlocks + block];
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) {
        Floats sum = as_floats(Multiply::finish(accumulator[i][j], centring(i)));
        if constexpr (W::kHasZeros) {
          sum -= of_block<F>(weights.zeros, block, j) * as_floats(row_sum(i));
        }
        totals[i][j] += sum * (of_block<F>(weights.scales, block, j) * row_scale);
      }
    }
  }
};

// `Count` rows by `Vectors` vectors of totals. The codes `ahead` bytes further on are prefetched.
template <class Kernel, class F, int Count, int Vectors, class W>
DOCCC_INLINE void multiply_rows(typename Kernel::Rows rows, const W& weights, float* out, int64_t stride,
                                int64_t ahead) {
  constexpr int kBlockBytes = F::kPanelBytes / F::kBlocks;
  Floats totals[Count][Vectors] = {};
#pragma GCC unroll 1
  for (int block = 0; block < F::kBlocks; ++block) {
    prefetch(weights.codes, block * kBlockBytes + ahead, kBlockBytes);
    prefetch(weights.scales, block / F::kShare * kPanel + F::kScalesInPanel, kPanel);
    Kernel::template add_block<F>(totals, rows, weights, block);
  }
#pragma GCC unroll 16
  for (int i = 0; i < Count; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) simd::store(out + i * stride + j * kLanes, totals[i][j], simd::All{});
  }
}

// Computes `count` rows of a panel's sums, `Count` at a time, and then what is left in blocks of half as
// many. Their rows are `stride` elements apart. `Tail` is how many rows are left, or -1 if that is not known.
template <class Kernel, class F, int Count, int Vectors, int Tail, class W>
DOCCC_INLINE void multiply(typename Kernel::Rows rows, int64_t count, const W& weights, float* out,
                           int64_t stride) {
  // One block of rows streams the weights from memory. More blocks have time to fetch the whole next panel.
  const int64_t ahead = count > Count ? F::kPanelBytes : 4096;
  int64_t first = 0;
  for (; first + Count <= count; first += Count) {
    multiply_rows<Kernel, F, Count, Vectors>(rows.template from<F>(first), weights, out + first * stride,
                                             stride, ahead);
  }
  if constexpr (Tail != 0 && Count > 1) {
    constexpr int kFewer = Tail > 0 ? Tail : Count / 2;
    multiply<Kernel, F, kFewer, Vectors, (Tail > 0 ? 0 : -1)>(rows.template from<F>(first), count - first,
                                                              weights, out + first * stride, stride);
  }
}

template <class F, class W>
DOCCC_INLINE W of_panel(W weights, int64_t panel) {
  weights.codes += panel * F::kPanelBytes;
  weights.scales += panel * F::kScalesInPanel;
  if constexpr (W::kHasZeros) weights.zeros += panel * F::kScalesInPanel;
  return weights;
}

// GEMV: one row by `panels` panels, which takes as long as reading them.
//
// A core's prefetcher runs only a few lines ahead of each stream of addresses, and so one stream cannot use
// the core's bandwidth. Software prefetches cannot either, since each holds a buffer of the first-level cache.
// So the panels are cut into `Streams` runs, which take turns after each block.
template <class Kernel, class F, int Streams, class W>
DOCCC_INLINE void multiply_one_row(typename Kernel::Rows row, int64_t panels, const W& weights, float* out) {
  constexpr int kVectors = kPanel / kLanes;
  const int64_t run = (panels + Streams - 1) / Streams;
  for (int64_t first = 0; first < run; ++first) {
    const int streams = (panels - first + run - 1) / run;
    Floats totals[Streams][1][kVectors] = {};
#pragma GCC unroll 1
    for (int block = 0; block < F::kBlocks; ++block) {
#pragma GCC unroll 1
      for (int stream = 0; stream < streams; ++stream) {
        Kernel::template add_block<F>(totals[stream], row, of_panel<F>(weights, first + stream * run), block);
      }
    }
    for (int stream = 0; stream < streams; ++stream) {
      float* const results = out + (first + stream * run) * kPanel;
#pragma GCC unroll 8
      for (int j = 0; j < kVectors; ++j) simd::store(results + j * kLanes, totals[stream][0][j], simd::All{});
    }
  }
}

}  // namespace doccc::packed
