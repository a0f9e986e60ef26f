// bfloat16 products on CPUs whose `vdpbf16ps` multiplies two entries at once, summing in float32.
//
// The panel stays in bfloat16, two vectors of samples to a register, which also halves the loads.
#pragma once

#include "machine.h"
#include "registers.h"

namespace sparsecl::sparse {

#ifdef __AVX512F__
constexpr bool kMayPair = true;

// `sum + a.low * b.low + a.high * b.high` in each lane. In assembly, so that the build needs no further flag.
SPARSECL_INLINE void add_pair_products(Floats& sum, Words a, Words b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// The first or second vector of samples of two features, side by side in each lane.
SPARSECL_INLINE Words pair_up(Floats first, Floats second, int half) {
  return (Words)(half ? _mm512_unpackhi_epi16((__m512i)first, (__m512i)second)
                      : _mm512_unpacklo_epi16((__m512i)first, (__m512i)second));
}
#else
constexpr bool kMayPair = false;
void add_pair_products(Floats& sum, Words a, Words b);  // declared for templates that are never instantiated
Words pair_up(Floats first, Floats second, int half);
#endif

inline bool cpu_pairs() {
  static const bool able = kMayPair && matrix_features().count("avx512_bf16");
  return able;
}

// Like `pack_panel`, with the samples in the order that `pair_up` undoes.
inline void pack_paired_panel(const BFloat16* from, i64 stride, i64 samples, i64 features, Floats* panel) {
  const i64 registers = ceil_div(samples, 2 * kLanes);
  for (i64 r = 0; r < registers; r++, from += 2 * kLanes * stride, samples -= 2 * kLanes)
    for (i64 feature = 0; feature < features; feature += kLanes) {
      Floats square[kLanes];
      const auto fill = [&](i64 samples, i64 count) SPARSECL_INLINE_LAMBDA {
        const auto row = [&](i64 n) SPARSECL_INLINE_LAMBDA {
          return n < samples ? (Words)load(from + n * stride + feature, count) : Words{};
        };
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; i++) {
          const int sample = i / 2 % 2 * kLanes + i / 4 * 4 + i % 2 * 2;
          square[i] = (Floats)(row(sample) >> 16 | row(sample + 1));
        }
      };
      samples >= 2 * kLanes&& features - feature >= kLanes ? fill(2 * kLanes, kLanes)
                                                           : fill(samples, features - feature);
      transpose(square);
      Floats* out = panel + feature * registers + r;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; i++, out += registers) *out = square[i];
    }
}

}  // namespace sparsecl::sparse
