// The two number formats that attention multiplies in. Each puts kPerWord numbers in a lane's 32 bits, so
// one microkernel serves both.
#pragma once

#include <cmath>
#include <limits>

#include "exponentials.h"

namespace sparsecl::attention {

constexpr int kBlockKeys = 128;

// e^x for x <= 0. Masked keys must weigh nothing, so it ends in zero where `exp2` saturates.
SPARSECL_INLINE Floats decay(Floats x) { return x < -80.f ? Floats{} : exp2(x * kLog2E); }

// A token's numbers are multiplied by `factor` when packed, and `unit` undoes that.
struct TokenScale {
  float factor = 1, unit = 1, log_unit = 0;
};

struct Float32 {
  using Sums = Floats;
  static constexpr int kPerWord = 1, kValueBits = 0;

  static int score_bits(i64) { return 0; }
  static TokenScale scale_of(const float*, i64, int) { return {}; }
  static SPARSECL_INLINE Floats weight(Floats x) { return decay(x); }
  static SPARSECL_INLINE Words pack(const Floats (&numbers)[1]) { return (Words)numbers[0]; }
  static SPARSECL_INLINE Floats total(Sums sums) { return sums; }
  static SPARSECL_INLINE void add_products(Sums& sums, Words a, Words b) { sums += (Floats)a * (Floats)b; }
};

// Twice as many products an instruction. Each token has its own scale, so no token's rounding depends on
// another's, and keeps 11 bits or more, where bfloat16 would keep 8.
struct Int16 {
  using Sums = Ints;
  static constexpr int kPerWord = 2, kValueBits = 11, kWeightBits = 13;
  static_assert(i64(kBlockKeys) << (kValueBits + kWeightBits) <= i64(1) << 31, "a block's sum fits int32");

  // As many as keep a sum of `width` products in int32.
  static int score_bits(i64 width) { return (30 - std::ilogb(double(width))) / 2 - (width < 4); }

  // The power of two that brings a token's largest number just under 2^bits.
  static SPARSECL_INLINE TokenScale scale_of(const float* token, i64 width, int bits) {
    Ints largest = splat(int32_t(67 << 23));  // 2^-60, so that a token of zeros has a scale too
    for (i64 d = 0; d < width; d += kLanes)
      largest = maximum(largest, (Ints)load(token + d, width - d) & 0x7fffffff);
    const int32_t biased = reduce(largest, [](Ints a, Ints b) { return maximum(a, b); }) >> 23;
    if (biased == 255) return {0, NAN, NAN};
    const int32_t exponent = biased - 126 - bits, factor = (127 - exponent) << 23,
                  unit = (127 + exponent) << 23;
    return {load_as<float>(&factor), load_as<float>(&unit), exponent / kLog2E};
  }

  // Just under 2^kWeightBits e^x, for x <= 0, by a cubic whose error is less than the rounding's.
  static SPARSECL_INLINE Floats weight(Floats x) {
    constexpr float kShift = 0x1.8p23f + 127 + kWeightBits;
    x = maximum(splat(-80.f), x);
    const Floats shifted = x * kLog2E + kShift, f = x * kLog2E - (shifted - kShift);
    return (((.05517167f * f + .24261112f) * f + .69326099f) * f + .99992807f) *
           (Floats)((Words)shifted << 23);
  }

  static SPARSECL_INLINE Words pack(const Floats (&numbers)[2]) {
    constexpr float kRounder = 0x1.8p23f;  // leaves the nearest integer in the low bits
    return ((Words)(numbers[0] + kRounder) & 0xffff) | (Words)(numbers[1] + kRounder) << 16;
  }

  static SPARSECL_INLINE Floats total(Sums sums) { return to_floats(sums); }

  static SPARSECL_INLINE void add_products(Sums& sums, Words a, Words b) {
#if defined(__AVX512VNNI__)
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // GCC copies the intrinsic's accumulator
#elif defined(__AVX512F__)
    sums += (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
    sums += (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__aarch64__)
    const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
    sums += (Ints)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
#else
    sums += (Ints)_mm_madd_epi16((__m128i)a, (__m128i)b);
#endif
  }
};

}  // namespace sparsecl::attention
