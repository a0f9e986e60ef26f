// Keeping the inner loops' values in registers.
#pragma once

#include "simd.h"

#define SPARSECL_INLINE_LAMBDA __attribute__((always_inline))

namespace sparsecl::sparse {

constexpr auto kEachLane = std::make_index_sequence<kLanes>();

template <class Body, int... I>
SPARSECL_INLINE void unrolled(Body& body, std::integer_sequence<int, I...>) {
  (body(std::integral_constant<int, I>()), ...);
}

// Calls `body` with each number below kCount, as a constant.
template <int kCount, class Body>
SPARSECL_INLINE void unrolled(Body&& body) {
  unrolled(body, std::make_integer_sequence<int, kCount>());
}

// Calls `body` with `count`, from 1 to kMost, as a compile-time constant.
template <int kMost, class Body>
SPARSECL_INLINE void with_constant(i64 count, Body&& body) {
  if constexpr (kMost > 1)
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  body(std::integral_constant<int, kMost>());
}

// On x86 the compiler would rather load a vector again for each use, and loads are what these kernels lack.
template <class V>
SPARSECL_INLINE V in_register(V v) {
#ifdef __AVX2__
  asm("" : "+v"(v));
#endif
  return v;
}

// Four elements, repeated across the vector.
SPARSECL_INLINE Floats splat_four(const float* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_broadcast_f32x4(kAllLanes, _mm_loadu_ps(from));
#elif defined(__AVX2__)
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#else
  return load(from);
#endif
}

template <class Half>
SPARSECL_INLINE Floats splat_four(const Half* from) {
  using Longs = uint64_t __attribute__((vector_size(sizeof(Shorts))));
  return decode((Shorts)(load_as<uint64_t>(from) - Longs{}), Half{});
}

// Left to itself, GCC lets a product overwrite a factor and then copies the sum back.
SPARSECL_INLINE void add_product(Floats& sum, Floats a, const Floats& b) {
#if defined(__FMA__) && !defined(__clang__)
  asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "vm"(b));
#else
  sum += a * b;
#endif
}

template <int kWhich, size_t... I>
SPARSECL_INLINE Floats splat_from_four(Floats four, std::index_sequence<I...>) {
  return __builtin_shufflevector(four, four, (I / 4 * 4 + kWhich)...);
}

// One of those four in every lane, by the cheapest shuffle. `which` is known once loops are unrolled.
SPARSECL_INLINE Floats splat_from_four(Floats four, int which) {
  return which == 0   ? splat_from_four<0>(four, kEachLane)
         : which == 1 ? splat_from_four<1>(four, kEachLane)
         : which == 2 ? splat_from_four<2>(four, kEachLane)
                      : splat_from_four<3>(four, kEachLane);
}

// Each of four vectors summed down to a quarter of its lanes, side by side.
SPARSECL_INLINE Floats fold(Floats a, Floats b, Floats c, Floats d) {
  swap_blocks<kLanes / 2>(a, c, kEachLane);
  swap_blocks<kLanes / 2>(b, d, kEachLane);
  a += c, b += d;
  swap_blocks<kLanes / 4>(a, b, kEachLane);
  return a + b;
}

// A vector of a pattern's columns. A negative one lands past any that its type can hold.
SPARSECL_INLINE Words load_columns(const int16_t* from) { return widen(load_as<Shorts>(from)); }
SPARSECL_INLINE Words load_columns(const int32_t* from) { return load_as<Words>(from); }

// The element may lie past the end of its array.
template <class T>
SPARSECL_INLINE void fetch_ahead(const T* from, i64 elements) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(from) + elements * sizeof(T)));
}

// One base register: on Intel, an indexed address splits a multiply-add in two.
template <class T>
SPARSECL_INLINE T* as_base(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

}  // namespace sparsecl::sparse
