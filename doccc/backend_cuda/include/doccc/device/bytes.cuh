// Bytes to and from floats, as the epilogue of a quantized layer needs them for each of its elements.
//
// The GPU's general conversions run at an eighth of the rate of its additions, and would take longer than the
// layer's products. These use the last bits of a float instead.
#pragma once

#include "doccc/device/lanes.cuh"

namespace doccc {

// A float near this one counts in steps of one, so its last bits are those of an integer.
constexpr float kWholeSteps = 0x1.8p23f;
constexpr uint32_t kWholeStepsBits = 0x4b400000;

template <>
DOCCC_INLINE float cast<float>(uint8_t x) {
  return reinterpret<float>(kWholeStepsBits | x) - kWholeSteps;
}

template <>
DOCCC_INLINE float cast<float>(int8_t x) {
  return reinterpret<float>((kWholeStepsBits + 128) ^ uint8_t(x)) - (kWholeSteps + 128);
}

// One instruction takes the byte out of its word and puts it into the float.
template <class T, int N>
DOCCC_INLINE float lane_as_float(const Lanes<T, N>& bytes, int lane) {
  if constexpr (is_byte<T> && N % 4 == 0) {
    const uint32_t offset = is_signed<T> ? 128 : 0, word = bytes.words[lane / 4] ^ offset * 0x01010101;
    return reinterpret<float>(pick_bytes(kWholeStepsBits, word, 0x3204 + lane % 4)) - (kWholeSteps + offset);
  } else {
    return cast<float>(bytes[lane]);
  }
}

// A float whose nearest byte is rint(steps) + ZERO, kept between LOW and HIGH. A NaN gives LOW.
template <class T, int ZERO, int LOW, int HIGH>
DOCCC_INLINE float before_conversion(float steps) {
  if (is_signed<T> || LOW != 0 || ZERO != 0) steps = ::fmaxf(steps, LOW - ZERO);
  if (HIGH != (is_signed<T> ? INT8_MAX : UINT8_MAX)) steps = minimum(steps, float(HIGH - ZERO));
  return ZERO == 0 ? steps : (steps + kWholeSteps) - (kWholeSteps - ZERO);
}

// rint(steps) + ZERO, kept between LOW and HIGH. A NaN gives LOW.
template <class T, int ZERO, int LOW, int HIGH>
DOCCC_INLINE T quantize(float steps) {
  if constexpr (is_byte<T>) {
    return nearest_byte(T{}, before_conversion<T, ZERO, LOW, HIGH>(steps));
  } else {
    const float clamped = ::fminf(::fmaxf(steps, LOW - ZERO), HIGH - ZERO);
    return T(reinterpret<uint32_t>(clamped + kWholeSteps) + ZERO);
  }
}

// Stores `quantize` of N values. Bytes are converted straight into their words.
template <int N, class T, int ZERO, int LOW, int HIGH>
DOCCC_INLINE void store_codes(T* to, const float* steps) {
  Lanes<T, N> codes;
  if constexpr (is_byte<T> && N % 4 == 0) {
    float ready[N];
#pragma unroll
    for (int lane = 0; lane < N; lane++) ready[lane] = before_conversion<T, ZERO, LOW, HIGH>(steps[lane]);
#pragma unroll
    for (int word = 0; word < N / 4; word++) codes.words[word] = nearest_bytes<T>(ready + 4 * word);
  } else {
#pragma unroll
    for (int lane = 0; lane < N; lane++) codes.elements[lane] = quantize<T, ZERO, LOW, HIGH>(steps[lane]);
  }
  *reinterpret_cast<Lanes<T, N>*>(to) = codes;
}

// Stores bytes that `store_codes` has left in registers, without taking their words apart.
template <int N, class T>
DOCCC_INLINE void store_packed(T* to, const T* codes) {
  *reinterpret_cast<Lanes<T, N>*>(to) = load<N>(codes);
}

}  // namespace doccc
