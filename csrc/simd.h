// Vectors of the instruction set being compiled, and the few primitives that vector extensions lack.
#pragma once

#ifdef __x86_64__
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include <array>
#include <cstring>
#include <utility>

#include "buffer.h"

#define SPARSECL_INLINE inline __attribute__((always_inline))

namespace sparsecl {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // a comparison gives -1 or 0 in each lane
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using LaneBits = uint32_t;  // bit i stands for lane i
constexpr LaneBits kAllLanes = (1u << kLanes) - 1;

template <size_t... I>
constexpr Ints lane_numbers(std::index_sequence<I...>) {
  return Ints{int32_t(I)...};
}
constexpr Ints kLane = lane_numbers(std::make_index_sequence<kLanes>());

// Subtracting zero, unlike adding it, keeps the sign of -0.0 and so compiles to a bare broadcast.
SPARSECL_INLINE Floats splat(float value) { return value - Floats{}; }
SPARSECL_INLINE Ints splat(int32_t value) { return value - Ints{}; }
SPARSECL_INLINE Words splat(uint32_t value) { return value - Words{}; }
SPARSECL_INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }

// Both give `b` where either is NaN.
template <class V>
SPARSECL_INLINE V minimum(V a, V b) {
  return a < b ? a : b;
}
template <class V>
SPARSECL_INLINE V maximum(V a, V b) {
  return a > b ? a : b;
}

// ---- Loads and stores, at any alignment. Half-precision elements are float32 in registers.

template <class V>
SPARSECL_INLINE V load_as(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

SPARSECL_INLINE Words widen(Shorts v) {
#if defined(__AVX512F__)
  return (Words)_mm512_maskz_cvtepu16_epi32(kAllLanes, (__m256i)v);
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32((__m128i)v);
#else
  return __builtin_convertvector(v, Words);
#endif
}

SPARSECL_INLINE Floats decode(Shorts v, BFloat16) { return (Floats)(widen(v) << 16); }

SPARSECL_INLINE Shorts encode(Floats v, BFloat16) {
  const Words bits = (Words)v, nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(v == v ? nearest_even : splat(0x7fc0u), Shorts);
}

SPARSECL_INLINE Floats decode(Shorts v, Float16) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(kAllLanes, (__m256i)v);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)v);
#elif defined(__aarch64__)
  return (Floats)vcvt_f32_f16((float16x4_t)v);
#else
  const Words bits = widen(v), magnitude = (bits & 0x7fff) << 13;
  const Words finite = (Words)((Floats)magnitude * 0x1p112f);  // rebiases, subnormals too
  return (Floats)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
}

SPARSECL_INLINE Shorts encode(Floats v, Float16) {
#if defined(__AVX512F__)
  return (Shorts)_mm512_maskz_cvtps_ph(kAllLanes, v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (Shorts)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__aarch64__)
  return (Shorts)vcvt_f16_f32((float32x4_t)v);
#else
  const Words magnitude = (Words)v & 0x7fffffff;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = (Words)((Floats)magnitude + 0.5f) - 0x3f000000;  // the adder does the rounding
  const Words special = magnitude > 0x7f800000 ? splat(0x7e00u) : splat(0x7c00u);
  const Words bits = magnitude >= 143u << 23 ? special : magnitude < 113u << 23 ? subnormal : normal;
  return __builtin_convertvector(bits | ((Words)v >> 16 & 0x8000), Shorts);
#endif
}

SPARSECL_INLINE Floats load(const float* from) { return load_as<Floats>(from); }
SPARSECL_INLINE Floats load(const BFloat16* from) { return decode(load_as<Shorts>(from), BFloat16{}); }
SPARSECL_INLINE Floats load(const Float16* from) { return decode(load_as<Shorts>(from), Float16{}); }
SPARSECL_INLINE Ints load(const int32_t* from) { return load_as<Ints>(from); }
SPARSECL_INLINE Words load(const uint32_t* from) { return load_as<Words>(from); }

// Typed, so that the compiler knows which pointers a store cannot disturb.
template <class T, class V>
SPARSECL_INLINE void store(T* to, V v) {
  static_assert(sizeof(V) == 4 * kLanes);
  if constexpr (std::is_class_v<T>) {
    const Shorts encoded = encode(v, T{});
    std::memcpy(to, &encoded, sizeof encoded);
  } else {
    typedef T Unaligned __attribute__((vector_size(sizeof(V)), aligned(sizeof(T))));
    *reinterpret_cast<Unaligned*>(to) = (Unaligned)v;
  }
}

SPARSECL_INLINE LaneBits first_lanes(i64 count) {
  return count >= kLanes ? kAllLanes : count <= 0 ? 0 : (1u << count) - 1;
}

// Touches at most `count` elements; the other lanes are zero.
template <class T>
SPARSECL_INLINE auto load(const T* from, i64 count) {
  using V = decltype(load(from));
  if (__builtin_expect(count >= kLanes, 1)) return load(from);
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4)
    return (V)_mm512_maskz_loadu_epi32(first_lanes(count), from);
  else
    return decode((Shorts)_mm256_maskz_loadu_epi16(first_lanes(count), from), T{});
#else
  T padded[kLanes] = {};
  for (i64 i = 0; i < count; i++) padded[i] = from[i];
  return V(load(padded));
#endif
}

template <class T, class V>
SPARSECL_INLINE void store(T* to, V v, i64 count) {
  if (__builtin_expect(count >= kLanes, 1)) return store(to, v);
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 4)
    _mm512_mask_storeu_epi32(to, first_lanes(count), (__m512i)v);
  else
    _mm256_mask_storeu_epi16(to, first_lanes(count), (__m256i)encode(v, T{}));
#else
  T padded[kLanes];
  store(padded, v);
  for (i64 i = 0; i < count; i++) to[i] = padded[i];
#endif
}

SPARSECL_INLINE float to_float(float value) { return value; }
template <class Half>
SPARSECL_INLINE float to_float(Half value) {
  return decode(Shorts{value.bits}, value)[0];
}

// ---- Between lanes and bits

constexpr int kWordBits = 32;  // in the words of a BitMask

// The lanes' bits in a packed mask, from `bit`, a multiple of kLanes, on.
SPARSECL_INLINE LaneBits lane_bits(const void* words, i64 bit) {
  const uint8_t* byte = static_cast<const uint8_t*>(words) + uint64_t(bit) / 8;
  if constexpr (kLanes == 16) return load_as<uint16_t>(byte);
  return *byte >> (kLanes == 8 ? 0 : bit % 8) & kAllLanes;
}

#ifdef __AVX512F__
// GCC 12 can spill a comparison's mask as 16 bits and read it back as 32, unless the two are kept apart.
SPARSECL_INLINE LaneBits widened(__mmask16 comparison) {
  asm("" : "+k"(comparison));
  return comparison;
}
#endif

SPARSECL_INLINE LaneBits to_bits(Ints comparison) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)comparison);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)comparison);
#elif defined(__aarch64__)
  return vaddvq_s32((int32x4_t)(comparison & (1 << kLane)));
#else
  return _mm_movemask_ps((__m128)comparison);
#endif
}

// `to_bits(a > b)`, without AVX-512's round trip from a mask register through a vector.
SPARSECL_INLINE LaneBits greater_bits(Ints a, Ints b) {
#ifdef __AVX512F__
  return widened(_mm512_cmpgt_epi32_mask((__m512i)a, (__m512i)b));
#else
  return to_bits(a > b);
#endif
}

// `a` in the lanes whose bit is set, `b` in the others. Bits beyond the last lane are ignored.
template <class V>
SPARSECL_INLINE V select(LaneBits bits, V a, V b) {
#ifdef __AVX512F__
  return (V)_mm512_mask_blend_epi32(bits, (__m512i)b, (__m512i)a);
#else
  constexpr Ints own = {1,  2,  4,
                        8,
#ifdef __AVX2__
                        16, 32, 64,
                        128
#endif
  };
  return (splat(int32_t(bits)) & own) == own ? a : b;
#endif
}

// ---- Across lanes

// Lane i takes `v[index[i] % kLanes]`.
template <class V>
SPARSECL_INLINE V permute(V v, Ints index) {
#if defined(__AVX512F__)
  return (V)_mm512_maskz_permutexvar_epi32(kAllLanes, (__m512i)index, (__m512i)v);
#elif defined(__AVX2__)
  return (V)_mm256_permutevar8x32_epi32((__m256i)v, (__m256i)index);
#elif defined(__aarch64__)
  return (V)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)((index & 3) * 0x04040404 + 0x03020100));
#else
  return V{v[index[0] & 3], v[index[1] & 3], v[index[2] & 3], v[index[3] & 3]};
#endif
}

#ifndef __AVX512F__
// For each set of lanes: the permutation that packs them to the front, or the one that undoes it.
template <bool kPack>
static constexpr auto kLaneOrders = [] {
  std::array<std::array<int32_t, kLanes>, 1 << kLanes> orders{};
  for (int bits = 0; bits < 1 << kLanes; bits++)
    for (int lane = 0, rank = 0; lane < kLanes; lane++)
      if (bits >> lane & 1) orders[bits][kPack ? rank : lane] = kPack ? lane : rank, rank++;
  return orders;
}();
#endif

// Packs the chosen lanes to the front; the rest are unspecified.
template <class V>
SPARSECL_INLINE V compress(LaneBits bits, V v) {
#ifdef __AVX512F__
  return (V)_mm512_mask_compress_epi32((__m512i)v, bits, (__m512i)v);
#else
  return permute(v, load(kLaneOrders<true>[bits & kAllLanes].data()));
#endif
}

// Spreads the first lanes over the chosen ones; the rest are zero.
template <class V>
SPARSECL_INLINE V expand(LaneBits bits, V v) {
#ifdef __AVX512F__
  return (V)_mm512_maskz_expand_epi32(bits, (__m512i)v);
#else
  return select(bits, permute(v, load(kLaneOrders<false>[bits & kAllLanes].data())), V{});
#endif
}

template <int kDistance, class V, size_t... I>
SPARSECL_INLINE V swap_lanes(V v, std::index_sequence<I...>) {
  return __builtin_shufflevector(v, v, (I ^ kDistance)...);
}

template <int kDistance = kLanes / 2, class V, class Combine>
SPARSECL_INLINE auto reduce(V v, Combine combine) {
  if constexpr (kDistance == 0)
    return v[0];
  else
    return reduce<kDistance / 2>(combine(v, swap_lanes<kDistance>(v, std::make_index_sequence<kLanes>())),
                                 combine);
}

template <class V>
SPARSECL_INLINE auto sum_lanes(V v) {
  return reduce(v, [](V a, V b) { return a + b; });
}

// Swaps the off-diagonal blocks, kSize lanes wide, of every pair of blocks in rows `a` and `b`.
template <int kSize, class V, size_t... I>
SPARSECL_INLINE void swap_blocks(V& a, V& b, std::index_sequence<I...>) {
  const V upper = __builtin_shufflevector(a, b, (I & kSize ? I - kSize + kLanes : I)...);
  b = __builtin_shufflevector(a, b, (I & kSize ? I + kLanes : I + kSize)...);
  a = upper;
}

template <int kSize = kLanes / 2, class V>
SPARSECL_INLINE void transpose(V (&rows)[kLanes]) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; i++)
    if (!(i & kSize)) swap_blocks<kSize>(rows[i], rows[i + kSize], std::make_index_sequence<kLanes>());
  if constexpr (kSize > 1) transpose<kSize / 2>(rows);
}

}  // namespace sparsecl
