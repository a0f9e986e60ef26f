// Base-2 exponential, logarithm and square root on vectors, to within a few units in the last place.
#pragma once

#include "simd.h"

namespace sparsecl {

constexpr float kLog2E = 1.44269504f;

// Saturates at 2^-126 and 2^126, and keeps NaN.
SPARSECL_INLINE Floats exp2(Floats x) {
  x = minimum(splat(126.f), maximum(splat(-126.f), x));
  const Floats shifted = x + 0x1.8p23f;  // leaves the nearest integer in the low bits
  const Floats f = x - (shifted - 0x1.8p23f);
  const Floats tail = ((1.54035304e-4f * f + 1.33335581e-3f) * f + 9.61812911e-3f) * f + 5.55041087e-2f;
  return (((tail * f + .240226507f) * f + .693147181f) * f + 1.f) * (Floats)(((Words)shifted + 127) << 23);
}

// For x within [-126, 126], in fewer instructions, to a relative error of 2e-7.
SPARSECL_INLINE Floats exp2_in_range(Floats x) {
  const Floats shifted = x + 0x1.8p23f, f = x - (shifted - 0x1.8p23f);
  const Floats tail = ((1.326472e-3f * f + 9.671513e-3f) * f + 5.550734e-2f) * f + .24022242f;
  return (Floats)((Words)((tail * f + .69314698f) * f + 1.f) + ((Words)shifted << 23));
}

// log2(a / b) for positive, normal a and b, with one division.
SPARSECL_INLINE Floats log2_ratio(Floats a, Floats b) {
  // The difference of the bit patterns is the logarithm to within 0.09, so `scaled` lands near `a`.
  const Ints exponent = ((Ints)a - (Ints)b + (1 << 22)) >> 23;
  const Floats scaled = (Floats)((Words)b + ((Words)exponent << 23));
  const Floats s = (a - scaled) / (a + scaled), q = s * s;
  const Floats series =
      (((.320598898f * q + .412198583f) * q + .577078016f) * q + .961796694f) * q + 2.88539008f;
  return to_floats(exponent) + s * series;
}

SPARSECL_INLINE Floats square_root(Floats v) {
#if defined(__AVX512F__)
  return _mm512_maskz_sqrt_ps(kAllLanes, v);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(v);
#elif defined(__aarch64__)
  return (Floats)vsqrtq_f32((float32x4_t)v);
#else
  return _mm_sqrt_ps(v);
#endif
}

}  // namespace sparsecl
