// What every product does to its sums before it stores them: `activation(sums + bias + residual)`.
#pragma once

#include "exponentials.h"

namespace sparsecl {

// In the order of ACTIVATIONS in ops/epilogue.py.
enum class Activation {
  kNone,
  kRelu,
  kRelu6,
  kGelu,
  kGeluTanh,
  kQuickGelu,
  kSilu,
  kHardswish,
  kSigmoid,
  kTanh
};

inline Activation checked_activation(int code) {
  require(code >= 0 && code <= int(Activation::kTanh), "a kernel got an unknown activation");
  return Activation(code);
}

SPARSECL_INLINE Floats absolute(Floats x) { return (Floats)((Ints)x & 0x7fffffff); }
SPARSECL_INLINE Floats relu(Floats x) { return maximum(Floats{}, x); }
SPARSECL_INLINE Floats relu6(Floats x) { return minimum(splat(6.f), relu(x)); }

// x * sigmoid(y * ln 2). The limit of exp2 would leave a trace of a very negative x.
SPARSECL_INLINE Floats gated(Floats x, Floats y) { return (y < -125.f ? x * 0.f : x) / (1.f + exp2(-y)); }

// relu(x) - |x| * Phi(-|x|), with a minimax fit of log2(Phi) that leaves an error below 5e-7.
SPARSECL_INLINE Floats gelu(Floats x) {
  const Floats t = minimum(absolute(x), splat(10.f));
  const Floats tail = ((-4.78852653e-4f * t + 7.12695165e-3f) * t - 5.19446863e-2f) * t - .459848566f;
  return relu(x) - t * exp2_in_range((tail * t - 1.15086379f) * t - 1.00002447f);
}

// The usual formula cancels near zero, where the series takes over.
SPARSECL_INLINE Floats tanh(Floats x) {
  const Floats q = x * x, series = x + x * q * ((-17.f / 315 * q + 2.f / 15) * q - 1.f / 3);
  return q < .04f ? series : 1.f - 2.f / (1.f + exp2(2 * kLog2E * x));
}

// Calls `body` with the activation as a function of a vector. Each one keeps NaN.
template <class Body>
SPARSECL_INLINE void with_activation(Activation activation, Body&& body) {
  constexpr float kCubic = 0.044715f, kSlope = 1.59576912f * kLog2E;
  switch (activation) {
    case Activation::kNone:
      return body([](Floats x) { return x; });
    case Activation::kRelu:
      return body([](Floats x) { return relu(x); });
    case Activation::kRelu6:
      return body([](Floats x) { return relu6(x); });
    case Activation::kGelu:
      return body([](Floats x) { return gelu(x); });
    case Activation::kGeluTanh:
      return body([](Floats x) { return gated(x, x * (kSlope + kSlope * kCubic * x * x)); });
    case Activation::kQuickGelu:
      return body([](Floats x) { return gated(x, 1.702f * kLog2E * x); });
    case Activation::kSilu:
      return body([](Floats x) { return gated(x, kLog2E * x); });
    case Activation::kHardswish:
      return body([](Floats x) { return x * relu6(x + 3.f) * (1.f / 6); });
    case Activation::kSigmoid:
      return body([](Floats x) { return gated(splat(1.f), kLog2E * x); });
    case Activation::kTanh:
      return body([](Floats x) { return tanh(x); });
  }
}

// Out of line, so that a kernel is compiled once for all activations.
void activate(Activation activation, Floats* values, i64 count);

// For an output of `width` columns, a row a sample. `bias` and `residual` may be null.
template <class T>
struct Epilogue {
  T* out;
  i64 width;
  const T* bias = nullptr;
  const T* residual = nullptr;
  Activation activation = Activation::kNone;

  // The same, with `sample` as its first.
  Epilogue from(i64 sample) const {
    return {out + sample * width, width, bias, residual ? residual + sample * width : nullptr, activation};
  }

  // Stores a vector of columns, from `column` on, for `samples` samples from `sample` on.
  template <int kSamples>
  SPARSECL_INLINE void store_tile(Floats (&sums)[kSamples], i64 sample, i64 samples, i64 column) const {
    if (samples >= kSamples && column + kLanes <= width)
      store_part(sums, sample, column, kLanes);
    else
      store_edge(sums, sample, samples, column);
  }

 private:
  template <int kSamples>
  SPARSECL_INLINE void store_edge(Floats (&sums)[kSamples], i64 sample, i64 samples, i64 column) const {
    Floats spilled[kSamples];
    for (int s = 0; s < kSamples; s++) spilled[s] = sums[s];
    store_rows(spilled, sample, samples < kSamples ? samples : kSamples, column);
  }

  __attribute__((noinline)) void store_rows(const Floats* sums, i64 sample, i64 samples, i64 column) const {
    for (i64 s = 0; s < samples; s++) {
      Floats row[] = {sums[s]};
      store_part(row, sample + s, column, width - column);
    }
  }

  template <int kSamples>
  SPARSECL_INLINE void store_part(Floats (&sums)[kSamples], i64 sample, i64 column, i64 count) const {
    const i64 stride = width, first = sample * stride + column;
    if (bias) {
      const Floats shift = load(bias + column, count);
      for (int s = 0; s < kSamples; s++) sums[s] += shift;
    }
    if (residual)
      for (int s = 0; s < kSamples; s++) sums[s] += load(residual + first + s * stride, count);
    if (activation == Activation::kRelu) {
      for (int s = 0; s < kSamples; s++) sums[s] = relu(sums[s]);
    } else if (activation != Activation::kNone) {
      Floats spilled[kSamples];
      for (int s = 0; s < kSamples; s++) spilled[s] = sums[s];
      activate(activation, spilled, kSamples);
      for (int s = 0; s < kSamples; s++) sums[s] = spilled[s];
    }
    T* const to = out + first;
    for (int s = 0; s < kSamples; s++) store(to + s * stride, sums[s], count);
  }
};

}  // namespace sparsecl
