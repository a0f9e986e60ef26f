// Panels: a few vectors of samples, transposed so that each feature's samples are contiguous.
#pragma once

#include <algorithm>

#include "epilogue.h"
#include "registers.h"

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
          fetch_ahead(in, kFetchAhead);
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

// The way back, through the epilogue, for the features from `top` on.
//
// Samples go out one after another, through the stack. Under the usual strides they all fall in one set of
// the cache, and writing them side by side takes twice as long.
template <class T>
void store_panel(const Floats* panel, Epilogue<T> epilogue, i64 samples, i64 top, i64 features) {
  const T* bias = epilogue.bias ? std::exchange(epilogue.bias, nullptr) + top : nullptr;  // added by squares
  const bool plain = !epilogue.residual && epilogue.activation == Activation::kNone;
  const i64 stride = epilogue.width;
  T* to = epilogue.out + top;
  constexpr i64 kSquares = 8;
  const i64 vectors = ceil_div(samples, kLanes);
  for (i64 v = 0; v < vectors; v++, to += kLanes * stride, samples -= kLanes)
    for (i64 first = 0; first < features; first += kSquares * kLanes) {
      const i64 count = std::min(features - first, kSquares * kLanes), rows = std::min<i64>(samples, kLanes);
      Floats staged[kLanes][kSquares];
      for (i64 feature = first, s = 0; feature < first + count; feature += kLanes, s++) {
        Floats square[kLanes];
        const Floats* in = panel + feature * vectors + v;
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; i++, in += vectors) square[i] = *in;
        transpose(square);
        const Floats shift = bias ? load(bias + feature, features - feature) : Floats{};
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; i++) staged[i][s] = square[i] + shift;
        if (s * kLanes * sizeof(T) % 64 == 0)
#pragma GCC unroll 16
          for (i64 i = 0; i < rows; i++) __builtin_prefetch(to + i * stride + feature, 1);
      }
      for (i64 i = 0; i < rows; i++) {
        T* out = to + i * stride + first;
        if (!plain)
          epilogue.store_row(staged[i], v * kLanes + i, top + first, count);
        else if (count == kSquares * kLanes)
          unrolled<kSquares>([&](auto s) SPARSECL_INLINE_LAMBDA { store(out + s * kLanes, staged[i][s]); });
        else
#pragma GCC unroll 1
          for (i64 at = 0; at < count; at += kLanes) store(out + at, staged[i][at / kLanes], count - at);
      }
    }
}

// Lane i is the sum of the lanes of `vectors[i]`, at a fraction of the cost of separate sums. Overwrites
// them. With kApart, only lanes that far apart are added, and the sums are left in the first kApart vectors.
template <int kApart = 1, int kSize = kLanes / 2>
SPARSECL_INLINE Floats sum_each(Floats (&vectors)[kLanes]) {
  constexpr int kCount = kSize > kApart ? kSize : kApart;
#pragma GCC unroll 16
  for (int i = 0; i < kCount; i++) {
    if (i & kSize) continue;
    swap_blocks<kSize>(vectors[i], vectors[i + kSize], std::make_index_sequence<kLanes>());
    if (kSize >= kApart) vectors[i] += vectors[i + kSize];
  }
  if constexpr (kSize > 1) return sum_each<kApart, kSize / 2>(vectors);
  return vectors[0];
}

}  // namespace sparsecl::sparse
