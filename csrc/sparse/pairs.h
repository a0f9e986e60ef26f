// bfloat16 products on CPUs whose `vdpbf16ps` multiplies two entries at once, summing in float32.
//
// Samples stay in bfloat16, two vectors of them to a register, which also halves the loads.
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

// The next packed elements, spread over the lanes that are `kept`; the rest are zero. Needs
// `cpu_moves_halves`.
SPARSECL_INLINE Words expand_halves(uint32_t kept, const void* from) {
  __m512i v = _mm512_maskz_loadu_epi16(_bzhi_u32(~0u, __builtin_popcount(kept)), from);
  asm("vpexpandw %0, %0%{%1%}%{z%}" : "+v"(v) : "Yk"(__mmask32(kept)));
  return (Words)v;
}

// The same for elements that already lie in their lanes. It touches no others.
SPARSECL_INLINE Words load_halves(uint32_t kept, const void* from) {
  return (Words)_mm512_maskz_loadu_epi16(kept, from);
}
#else
constexpr bool kMayPair = false;
void add_pair_products(Floats& sum, Words a, Words b);  // declared for templates that are never instantiated
Words pair_up(Floats first, Floats second, int half);
Words expand_halves(uint32_t kept, const void* from);
Words load_halves(uint32_t kept, const void* from);
#endif

// Whether 16-bit lanes can be expanded and compressed.
inline bool cpu_moves_halves() {
#ifdef __AVX512F__
  return __builtin_cpu_supports("avx512vbmi2");
#else
  return false;
#endif
}

// Only AMD's `vdpbf16ps` is known to be as quick as a float32 multiply-add.
inline bool cpu_pairs() {
  static const bool able =
      cpu_moves_halves() && matrix_features().count("avx512_bf16") && matrix_features().count("avx512_amd");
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
