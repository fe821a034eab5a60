// The float32 functions that doccc/scalar.h leaves to a back end.
#pragma once

#include "doccc/device/lanes.cuh"

namespace doccc {

DOCCC_INLINE float exp(float x) { return ::expf(x); }
DOCCC_INLINE float erf(float x) { return ::erff(x); }
DOCCC_INLINE float tanh(float x) { return ::tanhf(x); }
DOCCC_INLINE float round_f16(float x) { return widen(narrow<f16>(x)); }
DOCCC_INLINE float round_bf16(float x) { return widen(narrow<bf16>(x)); }

// For kernels whose contraction already rounds its factors to 11 bits or fewer. These err no more than that.
namespace quick {

// Of `x * factor`. A constant factor costs no instruction.
DOCCC_INLINE float exp(float x, float factor = 1) { return approximate_exp2(x * (factor * 1.44269504f)); }
DOCCC_INLINE float tanh(float x) { return approximate_tanh(x); }
DOCCC_INLINE float div(float a, float b) { return a * approximate_reciprocal(b); }

// The hyperbolic tangent of an odd polynomial, fitted for the smallest largest error: 4e-5, before tanh's
// own.
DOCCC_INLINE float erf(float x) {
  const float square = minimum(x * x, 16.0f);
  return approximate_tanh(x * (1.12814029f + square * (0.104090830f + square * -0.00179082447f)));
}

}  // namespace quick
}  // namespace doccc
