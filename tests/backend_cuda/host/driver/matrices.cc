// The instructions that a whole warp or warpgroup takes part in, with the layouts that the PTX manual gives.
#include <cmath>

#include "machine.h"

namespace emulator {

namespace {

enum Purpose { kShuffle, kBallot, kUniform, kLoad, kLoadTransposed, kGatherLeft, kDoubleMma, kMma };

// The last lane to come calls `act` with a function that gives each lane's operands.
template <class Operands, class Act>
void as_warp(Operands& operands, const char* instruction, uint64_t purpose, Act act) {
  self->operands = &operands;
  meet(self->block->warps[here->thread / kWarp], kWarp, instruction, purpose, [&] {
    const Thread* first = self - here->thread % kWarp;
    act([&](int lane) -> Operands& { return *static_cast<Operands*>(first[lane].operands); });
  });
}

using Floats = float __attribute__((vector_size(32)));
using Words = uint32_t __attribute__((vector_size(32)));
using Shorts = uint16_t __attribute__((vector_size(16)));

// One row of a factor: 32 bytes of depth, as floats. Bytes stay as they are, in `low`.
// Tensor cores ignore the low bits of a tf32.
struct Row {
  Floats low, high;
};

Floats widen(Factor factor, const void* chunk) {
  Shorts bits;
  memcpy(&bits, chunk, sizeof bits);
  if (factor == Factor::kBF16) return Floats(__builtin_convertvector(bits, Words) << 16);
#ifdef __F16C__
  return __builtin_ia32_vcvtph2ps256((short __attribute__((vector_size(16))))bits);
#else
  Floats values;
  for (int i = 0; i < 8; ++i) values[i] = widen_half(bits[i]);
  return values;
#endif
}

Row decode(Factor factor, const void* first_chunk, const void* second_chunk) {
  const bool are_halves = factor == Factor::kF16 || factor == Factor::kBF16;
  if (are_halves) return {widen(factor, first_chunk), widen(factor, second_chunk)};
  Words bits;
  memcpy(&bits, first_chunk, 16);
  memcpy(reinterpret_cast<char*>(&bits) + 16, second_chunk, 16);
  return {Floats(factor == Factor::kTF32 ? bits & 0xFFFFE000 : bits), Floats{}};
}

float dot(const Row& a, const Row& b) {
  Floats sums = a.low * b.low + a.high * b.high;
  sums += __builtin_shuffle(sums, Words{4, 5, 6, 7, 0, 1, 2, 3});
  sums += __builtin_shuffle(sums, Words{2, 3, 0, 1, 6, 7, 4, 5});
  return sums[0] + sums[1];
}

template <class Left, class Right>
void add_byte_products(void* accumulator, int n, const Row& a, const Row& b) {
  Left left[32];
  Right right[32];
  memcpy(left, &a.low, sizeof left);
  memcpy(right, &b.low, sizeof right);
  uint32_t sum = 0;
  for (int depth = 0; depth < 32; ++depth) sum += left[depth] * right[depth];
  static_cast<uint32_t*>(accumulator)[n] += sum;
}

float widen_e4m3(uint8_t code) {
  // These bits are a half with the same mantissa, whose exponent's bias is larger by 8.
  return (code & 0x7f) == 0x7f ? NAN : 256 * widen_half((code & 0x80) << 8 | (code & 0x7f) << 7);
}

// The tensor cores align the products and the sum to the largest of them, and drop all but its 14 top bits.
void add_e4m3_products(float& sum, const Row& a, const Row& b) {
  uint8_t left[32], right[32];
  memcpy(left, &a.low, sizeof left);
  memcpy(right, &b.low, sizeof right);
  float terms[32], largest = std::fabs(sum);
  for (int depth = 0; depth < 32; ++depth) {
    terms[depth] = widen_e4m3(left[depth]) * widen_e4m3(right[depth]);
    largest = std::fmax(largest, std::fabs(terms[depth]));
  }
  const float unit = largest > 0 ? std::ldexp(1.0f, std::ilogb(largest) - 13) : 1;
  float units = std::trunc(sum / unit);
  for (float term : terms) units += std::trunc(term / unit);
  sum = units * unit;
}

// Adds the product of two rows to the sum `n`.
void add_products(Factor factor, void* accumulator, int n, const Row& a, const Row& b) {
  switch (factor) {
    case Factor::kE4M3:
      return add_e4m3_products(static_cast<float*>(accumulator)[n], a, b);
    case Factor::kU8ByU8:
      return add_byte_products<uint8_t, uint8_t>(accumulator, n, a, b);
    case Factor::kU8ByI8:
      return add_byte_products<uint8_t, int8_t>(accumulator, n, a, b);
    case Factor::kI8ByU8:
      return add_byte_products<int8_t, uint8_t>(accumulator, n, a, b);
    case Factor::kI8ByI8:
      return add_byte_products<int8_t, int8_t>(accumulator, n, a, b);
    default:
      static_cast<float*>(accumulator)[n] += dot(a, b);
  }
}

// An operand in shared memory, as a matrix descriptor gives it. The PTX manual's canonical layouts are,
// before the swizzle of W bytes, with the leading and the stride offsets LBO and SBO:
//   K-major:  row / 8 * SBO + row % 8 * W + the byte along the depth
//   MN-major: depth / 8 * SBO + depth % 8 * W + byte / W * LBO + byte % W, for the byte along the rows
class Tile {
 public:
  // A K-major operand that `may_slide` can start at any row of its swizzle's pattern, as a window's taps do.
  Tile(uint64_t descriptor, int rows, bool mn_major, bool may_slide)
      : start_((descriptor & 0x3FFF) << 4),
        leading_((descriptor >> 16 & 0x3FFF) << 4),
        stride_((descriptor >> 32 & 0x3FFF) << 4),
        width_(256 >> (descriptor >> 62)),
        rows_(rows),
        mn_major_(mn_major) {
    constexpr uint64_t known_fields = 0x3FFF | 0x3FFF << 16 | 0x3FFFull << 32 | 3ull << 62;
    if (descriptor & ~known_fields || width_ == 256) {
      fault("the matrix descriptor %016lx has a base offset, a reserved bit or no swizzle", descriptor);
    }
    const uint32_t pattern = 8 * width_, inside = start_ % pattern;
    const uint32_t skipped = inside / width_ * width_;
    const bool is_aligned =
        mn_major ? !inside && leading_ % pattern == 0 : inside % 32 == 0 && (may_slide || !skipped);
    if (!is_aligned || stride_ % pattern) {
      fault("the matrix descriptor %016lx is not aligned to its swizzle's %u bytes", descriptor, pattern);
    }
    const size_t last = mn_major ? (2 * rows - 1) / width_ * leading_ + stride_ : (rows / 8 - 1) * stride_;
    origin_ = shared_at(*self->block, start_ - inside, skipped + last + pattern) - (start_ - inside);
  }

  Row row(Factor factor, int row) const {
    if (!mn_major_) return decode(factor, along_depth(row, 0), along_depth(row, 16));
    uint16_t halves[16];
    for (int depth = 0; depth < 16; ++depth) memcpy(halves + depth, along_rows(depth, 2 * row), 2);
    return decode(factor, halves, halves + 8);
  }

  // Of this thread's share of the tile's 16-byte chunks. The warpgroup's threads cover them all.
  uint64_t checksum() const {
    uint64_t sum = 0, words[2];
    for (int n = here->thread % kWarpgroup; n < 2 * rows_; n += kWarpgroup) {
      memcpy(words, mn_major_ ? along_rows(n % 16, n / 16 * 16) : along_depth(n / 2, n % 2 * 16),
             sizeof words);
      sum = (sum * 31 + words[0]) * 31 + words[1];
    }
    return sum;
  }

 private:
  const char* along_depth(int row, int byte) const { return at(row / 8 * stride_ + row % 8 * width_ + byte); }

  const char* along_rows(int depth, int byte) const {
    return at(depth / 8 * stride_ + depth % 8 * width_ + byte / width_ * leading_ + byte % width_);
  }

  const char* at(uint32_t offset) const { return origin_ + swizzled(start_ + offset, width_); }

  uint32_t start_, leading_, stride_, width_;
  int rows_;
  bool mn_major_;
  const char* origin_;
};

Tile left_of(const Product& product) { return {product.a, 64, product.m_major, true}; }
Tile right_of(const Product& product) { return {product.b, product.columns, product.n_major, false}; }

uint64_t checksum_of(const Product& product) {
  return (product.a ? left_of(product).checksum() * 31 : 0) + right_of(product).checksum();
}

void start(Product product) {
  if (!self->has_begun_products) fault("its first wgmma came before begin_products");
  product.checksum = checksum_of(product);
  self->products.operations.push_back(product);
}

// This thread's top or bottom row of the left operand.
Row left_row(const Product& product, int half) {
  if (!product.a) return decode(product.factor, product.left[half], product.left[half + 2]);
  const int row = here->thread % kWarpgroup / kWarp * 16 + half * 8 + here->thread % kWarp / 4;
  return left_of(product).row(product.factor, row);
}

void complete(const Product& product) {
  if (checksum_of(product) != product.checksum) fault("a tile changed while a wgmma was reading it");
  const Row top = left_row(product, 0), bottom = left_row(product, 1);
  const Tile right = right_of(product);
  for (int i = 0; i < product.columns / 4; ++i) {
    const Row column = right.row(product.factor, i / 2 * 8 + here->thread % 4 * 2 + i % 2);
    add_products(product.factor, product.top, i, top, column);
    add_products(product.factor, product.bottom, i, bottom, column);
  }
}

}  // namespace

float widen_half(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }

uint16_t narrow_to_half(float x) { return __builtin_bit_cast(uint16_t, _Float16(x)); }

uint32_t shuffle_xor(uint32_t value, int mask) {
  struct {
    uint32_t given, taken;
    int mask;
  } operands = {value, 0, mask};
  as_warp(operands, "shuffle_xor", kShuffle, [](auto of) {
    for (int lane = 0; lane < kWarp; ++lane) of(lane).taken = of((lane ^ of(lane).mask) % kWarp).given;
  });
  return operands.taken;
}

uint32_t ballot(bool vote) {
  uint32_t bits = vote;
  as_warp(bits, "ballot", kBallot, [](auto of) {
    uint32_t votes = 0;
    for (int lane = 0; lane < kWarp; ++lane) votes |= of(lane) << lane;
    for (int lane = 0; lane < kWarp; ++lane) of(lane) = votes;
  });
  return bits;
}

int warp_uniform(int value) {
  as_warp(value, "warp_uniform", kUniform | uint64_t(value) << 32, [](auto) {});
  return value;
}

void load_matrices(uint32_t* fragments, const void* row, bool transposed) {
  checked_address(row, 16, 16);
  struct {
    uint32_t* fragments;
    const void* row;
  } operands = {fragments, row};
  as_warp(operands, "load_matrices", transposed ? kLoadTransposed : kLoad, [&](auto of) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      uint16_t m[8][8];
      for (int i = 0; i < 8; ++i) memcpy(m[i], of(8 * matrix + i).row, 16);
      for (int lane = 0; lane < kWarp; ++lane) {
        const int i = lane / 4, j = lane % 4 * 2;
        of(lane).fragments[matrix] =
            transposed ? m[j][i] | uint32_t(m[j + 1][i]) << 16 : m[i][j] | uint32_t(m[i][j + 1]) << 16;
      }
    }
  });
}

// In every type, lane l holds word l % 4 of row l / 4 of each 8 by 16-byte matrix. A's four matrices go down
// and then along the depth, and B's two go along the depth.
void mma(Factor factor, void* top, void* bottom, const uint32_t* a, uint32_t b0, uint32_t b1) {
  struct {
    void *top, *bottom;
    uint32_t words[6];
  } operands = {top, bottom, {a[0], a[1], a[2], a[3], b0, b1}};
  as_warp(operands, "mma", kMma + int(factor), [&](auto of) {
    uint32_t matrices[6][kWarp];
    for (int lane = 0; lane < kWarp; ++lane) {
      for (int i = 0; i < 6; ++i) matrices[i][lane] = of(lane).words[i];
    }
    Row tops[8], bottoms[8], columns[8];
    for (int i = 0; i < 8; ++i) {
      tops[i] = decode(factor, matrices[0] + 4 * i, matrices[2] + 4 * i);
      bottoms[i] = decode(factor, matrices[1] + 4 * i, matrices[3] + 4 * i);
      columns[i] = decode(factor, matrices[4] + 4 * i, matrices[5] + 4 * i);
    }
    for (int lane = 0; lane < kWarp; ++lane) {
      for (int i = 0; i < 2; ++i) {
        add_products(factor, of(lane).top, i, tops[lane / 4], columns[lane % 4 * 2 + i]);
        add_products(factor, of(lane).bottom, i, bottoms[lane / 4], columns[lane % 4 * 2 + i]);
      }
    }
  });
}

// Lane l holds depths l % 4 and four further on, of A's row and B's column l / 4.
void mma(double* top, double* bottom, const double* a, double b0, double b1) {
  struct {
    double* accumulator[2];
    double a[4], b[2];
  } operands = {{top, bottom}, {a[0], a[1], a[2], a[3]}, {b0, b1}};
  as_warp(operands, "mma", kDoubleMma, [](auto of) {
    for (int lane = 0; lane < kWarp; ++lane) {
      for (int sum = 0; sum < 4; ++sum) {
        const int half = sum / 2, column = lane % 4 * 2 + sum % 2;
        for (int depth = 0; depth < 8; ++depth) {
          const double left = of(lane / 4 * 4 + depth % 4).a[depth / 4 * 2 + half];
          of(lane).accumulator[half][sum % 2] += left * of(column * 4 + depth % 4).b[depth / 4];
        }
      }
    }
  });
}

void begin_products() { self->has_begun_products = true; }

void wgmma(Factor factor, int columns, void* top, void* bottom, uint64_t a, uint64_t b, bool m_major,
           bool n_major) {
  start({factor, columns, top, bottom, a, b, m_major, n_major, 0, {}});
}

void wgmma_from_registers(Factor factor, int columns, float* top, float* bottom, const uint32_t* a,
                          uint64_t b) {
  struct {
    const uint32_t* words;
    Product product;
  } operands = {a, {factor, columns, top, bottom, 0, b, false, true, 0, {}}};
  as_warp(operands, "wgmma", kGatherLeft, [](auto of) {
    for (int lane = 0; lane < kWarp; ++lane) {
      for (int i = 0; i < 16; ++i)
        of(lane).product.left[i / 4][i % 4] = of(lane / 4 * 4 + i % 4).words[i / 4];
    }
  });
  start(operands.product);
}

void commit_products() { self->products.commit(); }

// A product is the whole warpgroup's, so once any thread has waited for it, its tiles are free.
void wait_for_products(int pending) {
  uint64_t descriptors = 0;
  self->products.complete_all_but(pending, [&](const Product& product) {
    complete(product);
    descriptors = (descriptors * 31 + product.a) * 31 + product.b;
  });
  meet(self->block->warpgroups[here->thread / kWarpgroup], kWarpgroup, "wait_for_products", descriptors,
       [] {});
}

}  // namespace emulator
