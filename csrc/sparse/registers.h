// Keeping the inner loops' values in registers.
#pragma once

#include "simd.h"

#define SPARSECL_INLINE_LAMBDA __attribute__((always_inline))

namespace sparsecl::sparse {

// On x86 the compiler would rather load a vector again for each use, and loads are what these kernels lack.
template <class V>
SPARSECL_INLINE V in_register(V v) {
#ifdef __AVX2__
  asm("" : "+v"(v));
#endif
  return v;
}

// Four floats, repeated across the vector.
SPARSECL_INLINE Floats splat_four(const float* from) {
#if defined(__AVX512F__)
  return _mm512_maskz_broadcast_f32x4(kAllLanes, _mm_loadu_ps(from));
#elif defined(__AVX2__)
  return _mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#else
  return load(from);
#endif
}

template <int kWhich, size_t... I>
SPARSECL_INLINE Floats splat_from_four(Floats four, std::index_sequence<I...>) {
  return __builtin_shufflevector(four, four, (I / 4 * 4 + kWhich)...);
}

// One of those four in every lane, by the cheapest shuffle. `which` is known once loops are unrolled.
SPARSECL_INLINE Floats splat_from_four(Floats four, int which) {
  constexpr auto lanes = std::make_index_sequence<kLanes>();
  return which == 0   ? splat_from_four<0>(four, lanes)
         : which == 1 ? splat_from_four<1>(four, lanes)
         : which == 2 ? splat_from_four<2>(four, lanes)
                      : splat_from_four<3>(four, lanes);
}

// One base register: on Intel, an indexed address splits a multiply-add in two.
template <class T>
SPARSECL_INLINE T* as_base(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

}  // namespace sparsecl::sparse
