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

// rint(steps) + ZERO, kept between LOW and HIGH. A NaN gives LOW.
template <class T, int ZERO, int LOW, int HIGH>
DOCCC_INLINE T quantize(float steps) {
  if constexpr (sizeof(T) == 1 && ZERO == 0) {
    if (LOW != 0) steps = ::fmaxf(steps, LOW);
    if (HIGH != (is_signed<T> ? INT8_MAX : UINT8_MAX)) steps = minimum(steps, float(HIGH));
    return nearest_byte(T{}, steps);
  } else {
    const float clamped = ::fminf(::fmaxf(steps, LOW - ZERO), HIGH - ZERO);
    return T(reinterpret<uint32_t>(clamped + kWholeSteps) + ZERO);
  }
}

}  // namespace doccc
