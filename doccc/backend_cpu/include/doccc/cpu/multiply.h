// The GEMM microkernels: a block of accumulators stays in registers while the depth, K, is walked.
//
// An instruction says how one step is multiplied. The right operand's elements for one step lie side by side;
// the left operand may lie anywhere, since each of its elements is broadcast.
#pragma once

#include "doccc/cpu/integers.h"
#include "doccc/cpu/narrow.h"

namespace doccc {

// Fused multiply-adds. The right operand may be stored narrower than T.
template <class T>
struct Fma {
  using Sum = T;
  using Vector = simd::Vector<T>;
  static constexpr int kDepth = 1;

  template <class Right>
  static DOCCC_INLINE Vector columns(const Right* right) {
    return simd::load(right, simd::All{});
  }
  static DOCCC_INLINE Vector row(const T* left) { return simd::splat(*left); }
  static DOCCC_INLINE void add(Vector& sum, Vector row, Vector columns) { sum += row * columns; }
};

#if defined(__AVX512BF16__)
// Dot products of two neighbouring steps of the depth.
struct DotBf16 {
  using Sum = float;
  using Vector = simd::Floats;
  static constexpr int kDepth = 2;

  static DOCCC_INLINE Vector columns(const bf16* right) { return simd::read<Vector>(right, simd::All{}); }
  static DOCCC_INLINE Vector row(const bf16* left) {
    return simd::bit_cast<Vector>(simd::Words{} + simd::read<uint32_t>(left, simd::All{}));
  }
  static DOCCC_INLINE void add(Vector& sum, Vector row, Vector columns) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(row), "v"(columns));
  }
};

// The step that ends an odd depth. The element after the left operand's last may be a NaN, so it is not read.
struct DotBf16FirstHalf : DotBf16 {
  static DOCCC_INLINE Vector row(const bf16* left) {
    return simd::bit_cast<Vector>(simd::Words{} + uint32_t(left->bits));
  }
};
#endif

// Memory to be brought into the second-level cache, with so many requests at each step.
template <int Requests>
struct Prefetch {
  uintptr_t next;
  int64_t spacing;

  DOCCC_INLINE void step() {
#pragma GCC unroll 8
    for (int i = 0; i < Requests; ++i) __builtin_prefetch(reinterpret_cast<void*>(next + i * spacing), 0, 2);
    next += Requests * spacing;
  }
};

// The same for rows of so many bytes that lie apart. Each lasts for so many steps, which spreads the requests.
template <int Bytes, int Steps>
struct PrefetchRows {
  uintptr_t next;
  int64_t pitch;
  int left = Steps;

  DOCCC_INLINE void step() {
    if (--left != 0) return;
#pragma GCC unroll 8
    for (int at = 0; at < Bytes; at += 64) __builtin_prefetch(reinterpret_cast<void*>(next + at), 0, 2);
    next += pitch;
    left = Steps;
  }
};

template <class Instruction, int Rows, int Vectors, class Left, class Ahead>
struct Block {
  using Vector = typename Instruction::Vector;
  static constexpr int kLanes = simd::kLanes<Vector>;

  Ahead& ahead;
  const Left* rows[Rows];
  Vector accumulator[Rows][Vectors];

  // `offset` leads from the start of each row to its element for this step.
  template <class Step = Instruction, class Right>
  DOCCC_INLINE void step(int64_t offset, const Right* right) {
    Vector columns[Vectors];
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j)
      columns[j] = Instruction::columns(right + j * kLanes * Instruction::kDepth);
    ahead.step();
#pragma GCC unroll 16
    for (int i = 0; i < Rows; ++i) {
      const Vector row = Step::row(rows[i] + offset);
#pragma GCC unroll 8
      for (int j = 0; j < Vectors; ++j) Instruction::add(accumulator[i][j], row, columns[j]);
    }
  }
};

// Where a microkernel's sums go. Their rows are `stride` elements apart.
template <class T>
struct Accumulator {
  T* first;
  int64_t stride;
  bool accumulates;
};

template <class Instruction, int Rows, int Vectors, class Left, class Ahead, class RowOffset, class Walk>
DOCCC_INLINE void multiply_block(const Left* left, int64_t first, int64_t last,
                                 Accumulator<typename Instruction::Sum> out, Ahead& ahead,
                                 RowOffset row_offset, Walk walk) {
  Block<Instruction, Rows, Vectors, Left, Ahead> block{ahead, {}, {}};
  auto sum = [&](int i, int j) { return out.first + (first + i) * out.stride + j * block.kLanes; };
  // If g++ could relate this to the loops outside, it would give each row a register and spill them. As it
  // is, rows that lie evenly are constant offsets from one.
  const Left* origin = left + row_offset(first);
  asm("" : "+r"(origin));
#pragma GCC unroll 16
  for (int i = 0; i < Rows; ++i) {
    block.rows[i] = origin + (row_offset(first + smaller(i, last)) - row_offset(first));
  }
  // The block starts from zero even if it accumulates. Starting from the stored sums would make all chunks
  // of the depth one chain of additions, whose error grows with its length.
  walk(block);
#pragma GCC unroll 16
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < Vectors; ++j) {
      if (i > last) continue;
      if (out.accumulates) block.accumulator[i][j] += simd::load(sum(i, j), simd::All{});
      simd::store(sum(i, j), block.accumulator[i][j], simd::All{});
    }
  }
}

// Computes `count` rows of sums, `Rows` at a time. `walk` calls its argument's `step` all along the depth.
// `Tail` is how many rows can be left over, or -1 if that is not known. `prefetch_row` asks for memory that
// is needed once a row is done.
template <class Instruction, int Rows, int Vectors, int Tail, class Left, class Ahead, class RowOffset,
          class Walk, class PrefetchRow>
DOCCC_INLINE void multiply(const Left* left, int64_t count, Accumulator<typename Instruction::Sum> out,
                           Ahead ahead, RowOffset row_offset, Walk walk, PrefetchRow prefetch_row) {
  int64_t first = 0;
  for (; first + Rows <= count; first += Rows) {
    for (int i = 0; i < Rows; ++i) prefetch_row(first + i);
    multiply_block<Instruction, Rows, Vectors>(left, first, Rows - 1, out, ahead, row_offset, walk);
  }
  if constexpr (Tail != 0) {
    if (first >= count) return;
    const int64_t last = Tail > 0 ? Tail - 1 : count - 1 - first;
    multiply_block<Instruction, (Tail > 0 ? Tail : Rows), Vectors>(left, first, last, out, ahead, row_offset,
                                                                   walk);
  }
}

}  // namespace doccc
