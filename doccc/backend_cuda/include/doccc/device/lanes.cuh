// A thread's vector of neighbouring elements, and reductions across the threads that share a row or a column.
#pragma once

#include "doccc/device/primitives.cuh"

namespace doccc {

template <class To, class From>
DOCCC_INLINE To reinterpret(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

template <class T>
DOCCC_INLINE T widen(T x) {
  return x;
}
DOCCC_INLINE float widen(bf16 x) { return reinterpret<float>(uint32_t(x.bits) << 16); }
DOCCC_INLINE float widen(tf32 x) { return x.value; }

template <class T>
constexpr bool is_half = false;
template <>
constexpr bool is_half<f16> = true;
template <>
constexpr bool is_half<bf16> = true;

template <class T>
constexpr bool is_byte = false;
template <>
constexpr bool is_byte<int8_t> = true;
template <>
constexpr bool is_byte<uint8_t> = true;

template <class T>
using Value = decltype(widen(T{}));

template <class T>
DOCCC_INLINE T narrow(Value<T> x) {
  if constexpr (is_half<T>) {
    return T{uint16_t(narrow_pair(T{}, x, 0))};
  } else {
    return T{x};
  }
}
template <>
DOCCC_INLINE i4 narrow<i4>(int8_t x) {
  return to_i4(x);
}
template <>
DOCCC_INLINE e4m3 narrow<e4m3>(float x) {
  return nearest_e4m3(x);
}
template <>
DOCCC_INLINE e5m2 narrow<e5m2>(float x) {
  return to_e5m2(x);
}

// N elements that move with as few instructions as their size allows. Halves and bytes lie in whole words
// if they can, which keeps the compiler from taking each word apart as soon as it is loaded.
template <class T, int N, int PER_WORD = is_half<T> && N % 2 == 0 ? 2 : is_byte<T> && N % 4 == 0 ? 4 : 0>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Lanes {
  T elements[N];

  DOCCC_INLINE Value<T> operator[](int lane) const { return widen(elements[lane]); }

  DOCCC_INLINE void set(const Value<T>* values) {
#pragma unroll
    for (int lane = 0; lane < N; lane++) elements[lane] = narrow<T>(values[lane]);
  }
};

template <class T, int N>
struct alignas(2 * N < 16 ? 2 * N : 16) Lanes<T, N, 2> {
  uint32_t pairs[N / 2];

  DOCCC_INLINE float operator[](int lane) const {
    return widen(T{uint16_t(pairs[lane / 2] >> lane % 2 * 16)});
  }

  DOCCC_INLINE void set(const float* values) {
#pragma unroll
    for (int pair = 0; pair < N / 2; pair++)
      pairs[pair] = narrow_pair(T{}, values[2 * pair], values[2 * pair + 1]);
  }
};

template <class T, int N>
struct alignas(N < 16 ? N : 16) Lanes<T, N, 4> {
  uint32_t words[N / 4];

  DOCCC_INLINE T operator[](int lane) const { return T(words[lane / 4] >> lane % 4 * 8); }

  DOCCC_INLINE void set(const T* values) {
#pragma unroll
    for (int n = 0; n < N; n += 4) {
      const uint32_t low = pick_bytes(values[n], values[n + 1], 0x40);
      words[n / 4] = pick_bytes(low, pick_bytes(values[n + 2], values[n + 3], 0x40), 0x5410);
    }
  }
};

template <int N, class T>
DOCCC_INLINE Lanes<T, N> load(const T* from) {
  return *reinterpret_cast<const Lanes<T, N>*>(from);
}

// Unless `wanted`, it gives `fill` and reads nothing.
template <int N, class T>
DOCCC_INLINE Lanes<T, N> load(const T* from, bool wanted, Lanes<T, N> fill) {
  if (wanted) fill = load<N>(from);
  return fill;
}

// The same two for elements that no other thread reads.
template <int N, class T>
DOCCC_INLINE Lanes<T, N> load_once(const T* from) {
  if constexpr (sizeof(Lanes<T, N>) == 16) {
    struct {
      uint32_t words[4];
    } vector;
    load_around_l1(vector.words, from);
    return reinterpret<Lanes<T, N>>(vector);
  } else {
    return load<N>(from);
  }
}

template <int N, class T>
DOCCC_INLINE Lanes<T, N> load_once(const T* from, bool wanted, Lanes<T, N> fill) {
  if (wanted) fill = load_once<N>(from);
  return fill;
}

template <int N, class T>
DOCCC_INLINE Lanes<T, N> repeated(T element) {
  struct {
    T elements[N];
  } copies;
#pragma unroll
  for (T& copy : copies.elements) copy = element;
  return reinterpret<Lanes<T, N>>(copies);
}

template <int N, class T>
DOCCC_INLINE void store(T* to, const Value<T>* values) {
  Lanes<T, N> lanes;
  lanes.set(values);
  *reinterpret_cast<Lanes<T, N>*>(to) = lanes;
}

// Whether any of a thread's own flags is set.
template <int R, int C>
DOCCC_INLINE bool any(const bool (&flags)[R][C]) {
  bool found = false;
#pragma unroll
  for (int n = 0; n < R * C; n++) found |= flags[n / C][n % C];
  return found;
}

template <class T>
DOCCC_INLINE T exchange(T value, int mask) {
  if constexpr (sizeof(T) == 8) {
    const uint64_t bits = reinterpret<uint64_t>(value);
    const uint64_t low = shuffle_xor(uint32_t(bits), mask), high = shuffle_xor(uint32_t(bits >> 32), mask);
    return reinterpret<T>(high << 32 | low);
  } else if constexpr (sizeof(T) == 4) {
    return reinterpret<T>(shuffle_xor(reinterpret<uint32_t>(value), mask));
  } else {
    return T(shuffle_xor(uint32_t(value), mask));
  }
}

// Combines the values of THREADS neighbouring threads, in a fixed order, and gives each of them the result.
// More than a warp of them pass their values through the start of shared memory.
template <int THREADS, class T, class Combine>
DOCCC_INLINE T reduce_row(T value, Combine combine) {
#pragma unroll
  for (int mask = 1; mask < THREADS && mask < 32; mask *= 2) value = combine(value, exchange(value, mask));
  if constexpr (THREADS > 32) {
    T* partial = reinterpret_cast<T*>(shared_memory());
    if (thread_index() % 32 == 0) partial[thread_index() / 32] = value;
    sync_block();
    const int first = thread_index() / THREADS * (THREADS / 32);
    value = partial[first];
#pragma unroll
    for (int warp = 1; warp < THREADS / 32; warp++) value = combine(value, partial[first + warp]);
    sync_block();
  }
  return value;
}

// The same for N columns at once, across all the rows of a block that has PER_ROW threads in each.
template <int THREADS, int PER_ROW, class T, int N, class Combine>
DOCCC_INLINE void reduce_columns(T (&values)[N], Combine combine) {
  static_assert(PER_ROW <= 32);
#pragma unroll
  for (T& value : values) {
#pragma unroll
    for (int mask = PER_ROW; mask < 32; mask *= 2) value = combine(value, exchange(value, mask));
  }
  if constexpr (THREADS > 32) {
    constexpr int COLUMNS = N * PER_ROW;
    T* partial = reinterpret_cast<T*>(shared_memory());  // [warp][column]
    const int warp = thread_index() / 32, lane = thread_index() % 32;
#pragma unroll
    for (int n = 0; n < N; n++)
      if (lane < PER_ROW) partial[warp * COLUMNS + n * PER_ROW + lane] = values[n];
    sync_block();
    for (int column = thread_index(); column < COLUMNS; column += THREADS) {
      T total = partial[column];
#pragma unroll
      for (int other = 1; other < THREADS / 32; other++)
        total = combine(total, partial[other * COLUMNS + column]);
      partial[column] = total;
    }
    sync_block();
#pragma unroll
    for (int n = 0; n < N; n++) values[n] = partial[n * PER_ROW + lane % PER_ROW];
    sync_block();
  }
}

}  // namespace doccc
