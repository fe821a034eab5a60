// Attention's microkernels for a few queries, whose keys and values are read where they lie, as in decoding.
//
// Their time is mostly that of reading the cache. So it is cut into `Streams` runs that are read at once,
// since one stream of addresses gets only part of a core's bandwidth. A block of `Rows` queries that passes
// the last one repeats it.
#pragma once

#include "doccc/cpu/narrow.h"

namespace doccc {

// Rows of a matrix, `stride` elements apart.
template <class T>
struct Strided {
  T* first;
  int64_t stride;

  DOCCC_INLINE T* operator[](int64_t row) const { return first + row * stride; }
};

// scores[i][j] becomes the dot product of queries[i] and keys[j]. Vectors lie along the depth, so each sum
// is added across lanes at the end.
template <int Rows, int Streams, int Depth, class Key>
DOCCC_INLINE void dot_products(Strided<const float> queries, int64_t query_count, Strided<const Key> keys,
                               int64_t key_count, Strided<float> scores) {
  using simd::Floats;
  const int64_t run = (key_count + Streams - 1) / Streams;
  for (int64_t turn = 0; turn < run; ++turn) {
    auto key = [&](int j) { return smaller(turn + j * run, key_count - 1); };
    for (int64_t first = 0; first < query_count; first += Rows) {
      auto query = [&](int i) { return smaller(first + i, query_count - 1); };
      Floats accumulator[Rows][Streams] = {};
#pragma GCC unroll 1
      for (int k = 0; k < Depth; k += simd::kLanes<Floats>) {
        Floats rows[Rows];
#pragma GCC unroll 8
        for (int i = 0; i < Rows; ++i) rows[i] = simd::load(queries[query(i)] + k, simd::All{});
#pragma GCC unroll 8
        for (int j = 0; j < Streams; ++j) {
          const Floats column = simd::load(keys[key(j)] + k, simd::All{});
#pragma GCC unroll 8
          for (int i = 0; i < Rows; ++i) accumulator[i][j] += rows[i] * column;
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
        for (int j = 0; j < Streams; ++j) {
          scores[query(i)][key(j)] = simd::reduce(accumulator[i][j], [](auto a, auto b) { return a + b; });
        }
      }
    }
  }
}

// results[i] becomes, or gains, the sum of values[j] times weights[i][j]. A value is too wide for the
// registers, so a few keys of each run go through all its `Vectors`-wide parts while they are in the cache.
template <int Rows, int Streams, int Width, int Vectors, bool Accumulates, class Value>
DOCCC_INLINE void weighted_sums(Strided<const float> weights, int64_t query_count,
                                Strided<const Value> values, int64_t key_count, Strided<float> results) {
  using simd::Floats;
  constexpr int kLanes = simd::kLanes<Floats>, kParts = Width / (Vectors * kLanes), kKeys = 4;
  const int64_t run = (key_count + Streams * kKeys - 1) / (Streams * kKeys) * kKeys;
  for (int64_t first = 0; first < query_count; first += Rows) {
    auto query = [&](int i) { return smaller(first + i, query_count - 1); };
    Floats totals[kParts][Rows][Vectors] = {};
    for (int64_t turn = 0; turn < run; turn += kKeys) {
#pragma GCC unroll 1
      for (int part = 0; part < kParts; ++part) {
        Floats accumulator[Rows][Vectors] = {};
        for (int64_t start = turn; start < key_count; start += run) {
          const int64_t end = smaller(start + kKeys, key_count);
          for (int64_t key = start; key < end; ++key) {
            Floats rows[Rows];
#pragma GCC unroll 8
            for (int i = 0; i < Rows; ++i) rows[i] = simd::splat(weights[query(i)][key]);
#pragma GCC unroll 8
            for (int j = 0; j < Vectors; ++j) {
              const Floats column = simd::load(values[key] + (part * Vectors + j) * kLanes, simd::All{});
#pragma GCC unroll 8
              for (int i = 0; i < Rows; ++i) accumulator[i][j] += rows[i] * column;
            }
          }
        }
#pragma GCC unroll 8
        for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
          for (int j = 0; j < Vectors; ++j) totals[part][i][j] += accumulator[i][j];
        }
      }
    }
    for (int i = 0; i < Rows && first + i < query_count; ++i) {
      for (int j = 0; j < Width / kLanes; ++j) {
        float* const result = results[first + i] + j * kLanes;
        const Floats total = totals[j / Vectors][i][j % Vectors];
        simd::store(result, Accumulates ? simd::load(result, simd::All{}) + total : total, simd::All{});
      }
    }
  }
}

}  // namespace doccc
