// Vectors of bytes: all that the int8 kernels need to know about an instruction set.
#pragma once

#include "simd.h"

namespace sparsecl::int8 {

constexpr int kBytes = 4 * kLanes;
using Bytes = uint8_t __attribute__((vector_size(kBytes)));
using Pairs = uint16_t __attribute__((vector_size(kBytes)));

// An activation is one of 256 levels. x86 multiplies unsigned levels by signed weights; on Arm both are
// signed.
#ifdef __aarch64__
constexpr int kLowestLevel = -128;
#else
constexpr int kLowestLevel = 0;
#endif

// Without VNNI, AVX adds each two neighbouring products in 16 bits, with saturation. Plans avoid such pairs.
#if defined(__AVX2__) && !defined(__AVXVNNI__) && !defined(__AVX512VNNI__)
constexpr bool kPairsSaturate = true;
#else
constexpr bool kPairsSaturate = false;
#endif
constexpr bool is_exact_pair(int a, int b) { return !kPairsSaturate || (a + b >= -128 && a + b <= 128); }

// Adds to each lane the dot product of its four levels and its four weights.
SPARSECL_INLINE void add_dots(Ints& sums, Bytes levels, Bytes weights) {
  // GCC 12 copies the sums before and after the intrinsic.
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(levels), "v"(weights));
#elif defined(__AVXVNNI__)
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(levels), "x"(weights));
#elif defined(__AVX512F__)
  sums +=
      (Ints)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)levels, (__m512i)weights), _mm512_set1_epi16(1));
#elif defined(__AVX2__)
  sums +=
      (Ints)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)levels, (__m256i)weights), _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
  sums = (Ints)vdotq_s32((int32x4_t)sums, (int8x16_t)levels, (int8x16_t)weights);
#elif defined(__aarch64__)
  const int8x16_t a = (int8x16_t)levels, b = (int8x16_t)weights;
  sums += (Ints)vpaddq_s32(vpaddlq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b))),
                           vpaddlq_s16(vmull_high_s8(a, b)));
#else
  const Pairs a = (Pairs)levels, b = (Pairs)weights;
  sums += (Ints)_mm_madd_epi16((__m128i)(a & 255), _mm_srai_epi16((__m128i)(b << 8), 8)) +
          (Ints)_mm_madd_epi16((__m128i)(a >> 8), _mm_srai_epi16((__m128i)b, 8));
#endif
}

// The four bytes at `from`, in every lane.
SPARSECL_INLINE Bytes splat_quad(const void* from) { return (Bytes)splat(load_as<uint32_t>(from)); }

// How many bytes one shuffle chooses among. SSE2 has no such shuffle.
#if defined(__AVX512VBMI__)
constexpr int kWindow = 64;
#else
constexpr int kWindow = 16;
#endif
#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kHasLookup = true;
#else
constexpr bool kHasLookup = false;
#endif

// Byte i takes `window[indices[i]]`.
SPARSECL_INLINE Bytes look_up(const uint8_t* window, Bytes indices) {
#if defined(__AVX512VBMI__)
  return (Bytes)_mm512_maskz_permutexvar_epi8(~0ull, (__m512i)indices, load_as<__m512i>(window));
#elif defined(__AVX512F__)
  return (Bytes)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAllLanes, load_as<__m128i>(window)),
                                    (__m512i)indices);
#elif defined(__AVX2__)
  return (Bytes)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(window)), (__m256i)indices);
#elif defined(__aarch64__)
  return (Bytes)vqtbl1q_u8(vld1q_u8(window), (uint8x16_t)indices);
#else
  for (int i = 0; i < kBytes; i++) indices[i] = window[indices[i]];
  return indices;
#endif
}

// A step's weights and indices are mostly padding at low densities, which VBMI2 can put back as it loads
// them.
#ifdef __AVX512VBMI2__
constexpr bool kCanExpand = true;
#else
constexpr bool kCanExpand = false;
#endif

// Spreads the bytes at `from` over the places whose bits are set, and zeroes the rest. It reads a whole
// vector.
SPARSECL_INLINE Bytes expand_bytes([[maybe_unused]] uint64_t places, const uint8_t* from) {
#ifdef __AVX512VBMI2__
  __m512i zeros{};
  asm volatile("" : "+v"(zeros));  // on Zen, the zeroing form waits for its register's old value
  return (Bytes)_mm512_mask_expand_epi8(zeros, places, load_as<__m512i>(from));
#else
  return load_as<Bytes>(from);  // with nothing left out
#endif
}

// To the nearest integer, ties to even. NaN gives any.
SPARSECL_INLINE Ints nearest(Floats v) {
#if defined(__AVX512F__)
  return (Ints)_mm512_maskz_cvtps_epi32(kAllLanes, v);
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtps_epi32(v);
#elif defined(__aarch64__)
  return (Ints)vcvtnq_s32_f32((float32x4_t)v);
#else
  return (Ints)_mm_cvtps_epi32(v);
#endif
}

// Clamps to levels. Each 16 bytes of the result take four lanes from each vector in turn.
SPARSECL_INLINE Bytes narrow(const Words (&v)[4]) {
#if defined(__AVX512F__)
  return (Bytes)_mm512_packus_epi16(_mm512_packs_epi32((__m512i)v[0], (__m512i)v[1]),
                                    _mm512_packs_epi32((__m512i)v[2], (__m512i)v[3]));
#elif defined(__AVX2__)
  return (Bytes)_mm256_packus_epi16(_mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]),
                                    _mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]));
#elif defined(__aarch64__)
  return (Bytes)vqmovn_high_s16(vqmovn_s16(vqmovn_high_s32(vqmovn_s32((int32x4_t)v[0]), (int32x4_t)v[1])),
                                vqmovn_high_s32(vqmovn_s32((int32x4_t)v[2]), (int32x4_t)v[3]));
#else
  return (Bytes)_mm_packus_epi16(_mm_packs_epi32((__m128i)v[0], (__m128i)v[1]),
                                 _mm_packs_epi32((__m128i)v[2], (__m128i)v[3]));
#endif
}

// Puts the result of `narrow` in the order of its arguments.
SPARSECL_INLINE Bytes in_order(Bytes v) {
  if constexpr (kLanes == 4) return v;
  return (Bytes)permute((Ints)v, kLane % (kLanes / 4) * 4 + kLane / (kLanes / 4));
}

template <int kHalf, class V, size_t... I>
SPARSECL_INLINE V zip(V a, V b, std::index_sequence<I...>) {
  constexpr size_t kAll = sizeof...(I), kEach = 16 / sizeof a[0];
  return __builtin_shufflevector(a, b,
                                 (I / kEach * kEach + kHalf * kEach / 2 + I % kEach / 2 + I % 2 * kAll)...);
}

// Alternates the elements of the lower or the upper half of each 16 bytes.
template <int kHalf, class V>
SPARSECL_INLINE V zip(V a, V b) {
  return zip<kHalf>(a, b, std::make_index_sequence<sizeof a / sizeof a[0]>());
}

// From four columns, each in the order that `narrow` gives, to four vectors with a sample's levels in each
// lane.
SPARSECL_INLINE void interleave(Bytes (&v)[4]) {
  const Pairs low[] = {(Pairs)zip<0>(v[0], v[1]), (Pairs)zip<0>(v[2], v[3])};
  const Pairs high[] = {(Pairs)zip<1>(v[0], v[1]), (Pairs)zip<1>(v[2], v[3])};
  v[0] = (Bytes)zip<0>(low[0], low[1]), v[1] = (Bytes)zip<1>(low[0], low[1]);
  v[2] = (Bytes)zip<0>(high[0], high[1]), v[3] = (Bytes)zip<1>(high[0], high[1]);
}

// `interleave` rotates the six bits of a byte's place by two, so three of them change nothing.
SPARSECL_INLINE void deinterleave(Bytes (&v)[4]) { interleave(v), interleave(v); }

}  // namespace sparsecl::int8
