// Panels: a few vectors of samples, transposed so that each feature's samples are contiguous.
#pragma once

#include "simd.h"

namespace sparsecl::sparse {

// In elements. A vector of samples is more streams than the hardware follows.
constexpr int kFetchAhead = 48;

// Reads `samples` rows of `features` elements, `stride` apart. The panel is padded with zeros to whole
// vectors, both ways.
template <class T>
void pack_panel(const T* from, i64 stride, i64 samples, i64 features, Floats* panel) {
  const i64 vectors = ceil_div(samples, kLanes);
  for (i64 v = 0; v < vectors; v++, from += kLanes * stride, samples -= kLanes)
    for (i64 feature = 0; feature < features; feature += kLanes) {
      Floats square[kLanes];
      const T* in = from + feature;
      if (samples >= kLanes && features - feature >= kLanes) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; i++, in += stride) {
          __builtin_prefetch(in + kFetchAhead);
          square[i] = load(in);
        }
      } else {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; i++)
          square[i] = i < samples ? load(in + i * stride, features - feature) : Floats{};
      }
      transpose(square);
      Floats* out = panel + feature * vectors + v;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; i++, out += vectors) *out = square[i];
    }
}

// The way back, adding `bias` if there is one. It leaves the panel zeroed, ready for the next sums.
template <class T>
void drain_panel(Floats* panel, const T* bias, i64 samples, i64 features, T* to, i64 stride) {
  const i64 vectors = ceil_div(samples, kLanes);
  for (i64 v = 0; v < vectors; v++, to += kLanes * stride, samples -= kLanes)
    for (i64 feature = 0; feature < features; feature += kLanes) {
      Floats square[kLanes];
      Floats* in = panel + feature * vectors + v;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; i++, in += vectors) square[i] = std::exchange(*in, Floats{});
      transpose(square);
      const Floats shift = bias ? load(bias + feature, features - feature) : Floats{};
      T* out = to + feature;
      if (samples >= kLanes && features - feature >= kLanes) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; i++, out += stride) {
          __builtin_prefetch(out + kFetchAhead, 1);
          store(out, square[i] + shift);
        }
      } else {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; i++)
          if (i < samples) store(out + i * stride, square[i] + shift, features - feature);
      }
    }
}

// Lane i is the sum of the lanes of `vectors[i]`, at a fraction of the cost of separate sums. Overwrites
// them.
template <int kSize = kLanes / 2>
SPARSECL_INLINE Floats sum_each(Floats (&vectors)[kLanes]) {
#pragma GCC unroll 8
  for (int i = 0; i < kSize; i++) {
    swap_blocks<kSize>(vectors[i], vectors[i + kSize], std::make_index_sequence<kLanes>());
    vectors[i] += vectors[i + kSize];
  }
  if constexpr (kSize > 1) return sum_each<kSize / 2>(vectors);
  return vectors[0];
}

}  // namespace sparsecl::sparse
