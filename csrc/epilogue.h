// What every product does to its sums before it stores them: `activation(sums + bias + residual)`.
#pragma once

#include "exponentials.h"

// Early enough for GCC to keep an array of vectors in registers.
#define SPARSECL_UNROLL _Pragma("GCC unroll 16")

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
SPARSECL_INLINE Floats relu(Floats x) {
  Floats zero{};
#ifdef __x86_64__
  asm("" : "+v"(zero));  // against a constant, GCC compares and blends
#endif
  return maximum(zero, x);
}
SPARSECL_INLINE Floats relu6(Floats x) { return minimum(splat(6.f), relu(x)); }

// x * sigmoid(y * ln 2). The limit of exp2 would leave a trace of a very negative x.
SPARSECL_INLINE Floats gated(Floats x, Floats y) { return (y < -125.f ? x * 0.f : x) / (1.f + exp2(-y)); }

// Phi(-t), the upper tail of the normal distribution, for t up to kTailEnd. Times t, its error is below 1e-6.
constexpr float kTailEnd = 5.625f;
#ifdef __AVX512F__
// By power of t: a quartic around each of 16 evenly spaced points.
extern const std::array<Floats, 5> kTailPieces;

SPARSECL_INLINE Floats normal_tail(Floats t) {
  const Ints piece = (Ints)(t * (15 / kTailEnd) + 0x1.8p23f);
  Floats sum = permute(kTailPieces[4], piece);
  for (int power = 3; power >= 0; power--) sum = _mm512_fmadd_ps(sum, t, permute(kTailPieces[power], piece));
  return sum;
}
#else
// From a minimax fit of its logarithm.
SPARSECL_INLINE Floats normal_tail(Floats t) {
  const Floats high = ((-4.78852653e-4f * t + 7.12695165e-3f) * t - 5.19446863e-2f) * t - .459848566f;
  return exp2_in_range((high * t - 1.15086379f) * t - 1.00002447f);
}
#endif

SPARSECL_INLINE Floats gelu(Floats x) {
  const Floats t = (Floats)minimum((Ints)absolute(x), (Ints)splat(kTailEnd));
  return relu(x) - t * normal_tail(t);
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
void activate(Activation activation, float* values, i64 count);

// For an output of `width` columns, a row a sample. All but `out` may be null.
template <class T>
struct Epilogue {
  T* out;
  i64 width;
  const T* bias = nullptr;
  const T* residual = nullptr;
  Activation activation = Activation::kNone;
  const float* scales = nullptr;  // multiply the sums first, a column each

  // The same, with `sample` as its first.
  Epilogue from(i64 sample) const {
    return {out + sample * width, width, bias, residual ? residual + sample * width : nullptr,
            activation,           scales};
  }

  // Stores a vector of columns, from `column` on, for `samples` samples from `sample` on.
  template <int kSamples>
  SPARSECL_INLINE void store_tile(Floats (&sums)[kSamples], i64 sample, i64 samples, i64 column) const {
    if (samples < kSamples || column + kLanes > width) {
      Floats spilled[kSamples];
      SPARSECL_UNROLL
      for (int s = 0; s < kSamples; s++) spilled[s] = sums[s];
      for (i64 s = 0; s < samples && s < kSamples; s++)
        store_row(spilled + s, sample + s, column, width - column < kLanes ? width - column : kLanes);
      return;
    }
    const i64 stride = width, first = sample * stride + column;
    const Floats scale = scale_at(column, kLanes), shift = shift_at(column, kLanes);
    SPARSECL_UNROLL
    for (int s = 0; s < kSamples; s++) sums[s] = sums[s] * scale + shift;
    if (residual) {
      SPARSECL_UNROLL
      for (int s = 0; s < kSamples; s++) sums[s] += load(residual + first + s * stride);
    }
    if (activation == Activation::kRelu) {
      SPARSECL_UNROLL
      for (int s = 0; s < kSamples; s++) sums[s] = relu(sums[s]);
    } else if (activation != Activation::kNone) {
      Floats spilled[kSamples];
      SPARSECL_UNROLL
      for (int s = 0; s < kSamples; s++) spilled[s] = sums[s];
      activate(activation, reinterpret_cast<float*>(spilled), kSamples * kLanes);
      SPARSECL_UNROLL
      for (int s = 0; s < kSamples; s++) sums[s] = spilled[s];
    }
    T* const to = out + first;
    SPARSECL_UNROLL
    for (int s = 0; s < kSamples; s++) store(to + s * stride, sums[s]);
  }

  // Stores `count` columns of one sample, from `column` on. It overwrites `sums`, which have whole vectors.
  __attribute__((noinline)) void store_row(Floats* sums, i64 sample, i64 column, i64 count) const {
    const i64 first = sample * width + column;
    for (i64 i = 0; i < count; i += kLanes) {
      Floats& sum = sums[i / kLanes];
      sum = sum * scale_at(column + i, count - i) + shift_at(column + i, count - i);
      if (residual) sum += load(residual + first + i, count - i);
    }
    if (activation != Activation::kNone)
      activate(activation, reinterpret_cast<float*>(sums), round_up(count, kLanes));
    for (i64 i = 0; i < count; i += kLanes) store(out + first + i, sums[i / kLanes], count - i);
  }

 private:
  SPARSECL_INLINE Floats scale_at(i64 column, i64 count) const {
    return scales ? load(scales + column, count) : splat(1.f);
  }
  SPARSECL_INLINE Floats shift_at(i64 column, i64 count) const {
    return bias ? load(bias + column, count) : splat(-0.f);
  }
};

}  // namespace sparsecl
