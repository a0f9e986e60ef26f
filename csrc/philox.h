// Philox4x32-10. sparsecl_kernels/runtime/philox.py defines which word each element gets.
#pragma once

#include "simd.h"

namespace sparsecl {

constexpr i64 kNoiseRun = 64, kNoiseGroup = 4 * kNoiseRun;

SPARSECL_INLINE void multiply_wide(uint32_t factor, Words v, Words& high, Words& low) {
#if defined(__AVX512F__)
  const __m512i f = _mm512_set1_epi32(factor), even = _mm512_maskz_mul_epu32(0xff, f, (__m512i)v);
  const __m512i odd = _mm512_maskz_mul_epu32(0xff, f, _mm512_maskz_srli_epi64(0xff, (__m512i)v, 32));
  low = (Words)_mm512_mask_shuffle_epi32(even, 0xaaaa, odd, _MM_PERM_CCAA);
  high = (Words)_mm512_mask_shuffle_epi32(odd, 0x5555, even, _MM_PERM_DDBB);
#elif defined(__AVX2__)
  const __m256i f = _mm256_set1_epi32(factor), even = _mm256_mul_epu32(f, (__m256i)v);
  const __m256i odd = _mm256_mul_epu32(f, _mm256_srli_epi64((__m256i)v, 32));
  low = (Words)_mm256_blend_epi32(even, _mm256_slli_epi64(odd, 32), 0xaa);
  high = (Words)_mm256_blend_epi32(_mm256_srli_epi64(even, 32), odd, 0xaa);
#else
  using Longs = uint64_t __attribute__((vector_size(8 * kLanes)));
  const Longs product = __builtin_convertvector(v, Longs) * factor;
  low = __builtin_convertvector(product, Words);
  high = __builtin_convertvector(product >> 32, Words);
#endif
}

// The four words of each of kCount * kLanes consecutive counters, from a multiple of that number on.
// A round waits on its multiplications, so several independent vectors go through together.
template <int kCount>
SPARSECL_INLINE void philox(uint64_t seed, uint64_t counter, Words (&words)[kCount][4]) {
  for (int i = 0; i < kCount; i++) {
    words[i][0] = (Words)kLane + uint32_t(counter + i * kLanes);
    words[i][1] = splat(uint32_t(counter >> 32));
    words[i][2] = words[i][3] = Words{};
  }
  uint32_t key0 = seed, key1 = seed >> 32;
#pragma GCC unroll 10
  for (int round = 0; round < 10; round++, key0 += 0x9E3779B9, key1 += 0xBB67AE85)
#pragma GCC unroll 4
    for (auto& c : words) {
      Words high0, low0, high1, low1;
      multiply_wide(0xD2511F53, c[0], high0, low0);
      multiply_wide(0xCD9E8D57, c[2], high1, low1);
      c[0] = high1 ^ c[1] ^ key0;
      c[1] = low1;
      c[2] = high0 ^ c[3] ^ key1;
      c[3] = low0;
    }
}

// The random words of the kNoiseGroup elements from `group * kNoiseGroup` on.
SPARSECL_INLINE void random_group(uint64_t seed, i64 group, uint32_t (&noise)[kNoiseGroup]) {
  constexpr int kTogether = kRegisters / 8;
  for (int start = 0; start < kNoiseRun; start += kTogether * kLanes) {
    Words words[kTogether][4];
    philox(seed, group * kNoiseRun + start, words);
    for (int i = 0; i < kTogether; i++)
      for (int word = 0; word < 4; word++)
        store(noise + word * kNoiseRun + start + i * kLanes, words[i][word]);
  }
}

// Strictly between 0 and 1, and exact in float32 along with its complement.
SPARSECL_INLINE Floats to_uniform(Words noise) { return to_floats((Ints)(noise >> 9)) * 0x1p-23f + 0x1p-24f; }

}  // namespace sparsecl
