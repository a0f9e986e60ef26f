// Panels for no more samples than a vector has lanes.
//
// A granule is the N samples of one feature, side by side, with N a power of two. One load brings it, so an
// entry costs the same for any batch that fits, and a vector serves kLanes / N entries.
#pragma once

#include "registers.h"

namespace sparsecl::sparse {

// Calls `body` with the least power of two that holds `samples`, as a constant.
template <int N = 1, class Body>
void with_granule(i64 samples, Body&& body) {
  if constexpr (N < kLanes)
    if (samples > N) return with_granule<2 * N>(samples, body);
  body(std::integral_constant<int, N>());
}

template <int N>
SPARSECL_INLINE Floats splat_granule(const float* from) {
  using Longs = uint64_t __attribute__((vector_size(sizeof(Floats))));
  if constexpr (N == kLanes) return load(from);
#ifdef __AVX512F__
  if constexpr (N == 8) return _mm512_maskz_broadcast_f32x8(kAllLanes, _mm256_loadu_ps(from));
#endif
  if constexpr (N == 4) return splat_four(from);
  if constexpr (N == 2) return (Floats)(load_as<uint64_t>(from) - Longs{});
  return splat(*from);
}

// `b` in the lanes whose number has the bit kBit, and `a` in the others.
template <int kBit, size_t... I>
SPARSECL_INLINE Floats blend(Floats a, Floats b, std::index_sequence<I...>) {
  if constexpr (kLanes == 16) return select(((I & kBit ? 1u << I : 0) | ...), b, a);
  return __builtin_shufflevector(a, b, (I & kBit ? I + kLanes : I)...);
}

// The granules of the next kLanes / N columns from `first` on. These are plain loads: the gather instruction
// is slower on AMD, and much slower on Intel CPUs whose microcode guards it.
template <int N, int kCount = kLanes / N, class Columns>
SPARSECL_INLINE Floats gather(const float* panel, const Columns& columns, int first) {
  if constexpr (kCount == 1)
    return splat_granule<N>(panel + columns[first] * N);
  else
    return blend<N * kCount / 2>(gather<N, kCount / 2>(panel, columns, first),
                                 gather<N, kCount / 2>(panel, columns, first + kCount / 2), kEachLane);
}

// The lanes of `v` from kFirst on, each filling a granule.
template <int N, int kFirst, size_t... I>
SPARSECL_INLINE Floats stretch(Floats v, std::index_sequence<I...>) {
  return __builtin_shufflevector(v, v, (kFirst + I / N)...);
}

template <int kHalf, size_t... I>
SPARSECL_INLINE Floats zip(Floats a, Floats b, std::index_sequence<I...>) {
  return __builtin_shufflevector(a, b, (kHalf * kLanes / 2 + I / 2 + I % 2 * kLanes)...);
}

template <int kParity, size_t... I>
SPARSECL_INLINE Floats unzip(Floats a, Floats b, std::index_sequence<I...>) {
  return __builtin_shufflevector(a, b, (2 * I + kParity)...);
}

// From a vector a sample to granules, or back.
template <bool kToGranules, int N>
SPARSECL_INLINE void regroup(Floats (&vectors)[N]) {
#pragma GCC unroll 4
  for (int round = 1; round < N; round *= 2) {
    Floats old[N];
    unrolled<N>([&](auto i) SPARSECL_INLINE_LAMBDA { old[i] = vectors[i]; });
    unrolled<N>([&](auto i) SPARSECL_INLINE_LAMBDA {
      if constexpr (kToGranules)
        vectors[i] = zip<i % 2>(old[i / 2], old[i / 2 + N / 2], kEachLane);
      else
        vectors[i] = unzip<2 * i / N>(old[2 * i % N], old[(2 * i + 1) % N], kEachLane);
    });
  }
}

// The sum of each granule of N vectors, in their order. Overwrites them.
template <int N>
SPARSECL_INLINE Floats sum_granules(Floats* vectors) {
  if constexpr (N == 1) {
    return vectors[0];
  } else {
    unrolled<N / 2>([&](auto i) SPARSECL_INLINE_LAMBDA {
      const Floats a = vectors[2 * i], b = vectors[2 * i + 1];
      vectors[i] = unzip<0>(a, b, kEachLane) + unzip<1>(a, b, kEachLane);
    });
    return sum_granules<N / 2>(vectors);
  }
}

// Reads `samples` rows of `features` elements, `stride` apart. The panel is padded with zeros, to whole
// granules and to a multiple of kLanes of them.
template <int N, class T>
void pack_granules(const T* from, i64 stride, i64 samples, i64 features, Floats* panel) {
  for (i64 feature = 0; feature < features; feature += kLanes, panel += N) {
    Floats vectors[N];
    unrolled<N>([&](auto n) SPARSECL_INLINE_LAMBDA {
      vectors[n] = n < samples ? load(from + n * stride + feature, features - feature) : Floats{};
    });
    regroup<true>(vectors);
    unrolled<N>([&](auto n) SPARSECL_INLINE_LAMBDA { panel[n] = vectors[n]; });
  }
}

}  // namespace sparsecl::sparse
