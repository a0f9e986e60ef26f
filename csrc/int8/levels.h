// Activations as 256 levels that span a sample's values and zero: `value = (level - zero) * step`.
#pragma once

#include <cfloat>

#include "parallel.h"
#include "plan.h"

namespace sparsecl::int8 {

// Of a sample in each lane.
struct Grid {
  Floats step, inverse;
  Ints zero;
};

// The extremes of some values and zero. Comparing bit patterns keeps NaN, which would else become a level.
struct Range {
  Ints high{};
  Words low = splat(0x80000000u);

  SPARSECL_INLINE void add(Floats v) { high = maximum(high, (Ints)v), low = maximum(low, (Words)v); }
  SPARSECL_INLINE void add(const Range& other) {
    high = maximum(high, other.high), low = maximum(low, other.low);
  }

  // Sets one lane to the range of all the lanes of `other`.
  SPARSECL_INLINE void set(int lane, const Range& other) {
    const auto larger = [](auto a, auto b) { return maximum(a, b); };
    high[lane] = reduce(other.high, larger), low[lane] = reduce(other.low, larger);
  }

  // Its step is NaN unless the range is finite, and so is every sum that the step multiplies.
  SPARSECL_INLINE Grid grid() const {
    const Floats span = (Floats)high * 0x1p-8f - (Floats)low * 0x1p-8f;  // the whole span may overflow
    const Floats step =
        span < FLT_MAX ? maximum(span * float(256. / 255), splat(FLT_MIN)) : splat(__builtin_nanf(""));
    const Floats inverse = 1.f / step;
    return {step, inverse, nearest(step == step ? -(Floats)low * inverse : Floats{}) + kLowestLevel};
  }
};

SPARSECL_INLINE Words to_level(Floats value, Floats inverse, Ints zero) {
  return (Words)nearest(value * inverse) + (Words)zero;
}

// A LayerNorm or an RMSNorm. Its weight and bias may be null.
struct Norm {
  enum Kind { kNone, kRootMeanSquare, kLayer } kind = kNone;
  const float *weight = nullptr, *bias = nullptr;
  float eps = 0;

  void apply(const float* from, float* to, i64 width) const;
};

inline Norm checked_norm(int kind, const Buffer& weight, const Buffer& bias, float eps, i64 width) {
  require(kind >= Norm::kNone && kind <= Norm::kLayer, "a kernel got an unknown norm");
  return {Norm::Kind(kind), weight.as_optional<const float>(width), bias.as_optional<const float>(width),
          eps};
}

Range range_of(const float* values, i64 count);

// Writes whole vectors of levels, `stride` vectors apart, for one sample's grid in every lane.
void quantize(const float* values, i64 count, Floats inverse, Ints zero, uint8_t* to, i64 stride);

// The levels of a panel's samples. A group holds a vector of columns from each of its samples in turn, then
// the next columns.
class Levels {
 public:
  Levels(i64 samples, i64 width)
      : samples(samples), vectors(ceil_div(width, kBytes)), bytes_(kPanel * vectors) {}

  const i64 samples, vectors;
  Grid grids[4] = {};

  i64 samples_in(i64 group) const { return std::min<i64>(kGroup, samples - group * kGroup); }
  Bytes* group(i64 index) const { return &bytes_[index * kGroup * vectors]; }

  // From rows of floats, normalised and then multiplied by `scales` unless that is null.
  void quantize_rows(const float* const* rows, i64 width, const Norm& norm, const float* scales);
  void quantize_rows(const float* first, i64 stride, i64 width, const Norm& norm, const float* scales) {
    const float* rows[kPanel];
    for (i64 s = 0; s < samples; s++) rows[s] = first + s * stride;
    quantize_rows(rows, width, norm, scales);
  }

 private:
  Scratch<Bytes> bytes_;
};

}  // namespace sparsecl::int8
