#include "levels.h"

#include <cmath>

namespace sparsecl::int8 {
namespace {

// Calls `body(way, i, count)` for each vector of a row. The four ways keep sums from waiting for each other.
template <class Body>
SPARSECL_INLINE void for_each_vector(i64 width, Body body) {
  i64 i = 0;
  for (; i + 4 * kLanes <= width; i += 4 * kLanes)
    for (int way = 0; way < 4; way++) body(way, i + way * kLanes, kLanes);
  for (; i < width; i += kLanes) body(0, i, width - i);
}

template <class Term>
SPARSECL_INLINE float mean_of(i64 width, Term term) {
  Floats sums[4] = {};
  for_each_vector(width, [&](int way, i64 i, i64 count) { sums[way] += term(i, count); });
  return sum_lanes(sums[0] + sums[1] + (sums[2] + sums[3])) / width;
}

template <class Value>
SPARSECL_INLINE Range range_over(i64 width, Value value) {
  Range ranges[4];
  for_each_vector(width, [&](int way, i64 i, i64 count) { ranges[way].add(value(i, count)); });
  ranges[0].add(ranges[1]), ranges[2].add(ranges[3]), ranges[0].add(ranges[2]);
  return ranges[0];
}

}  // namespace

void Norm::apply(const float* from, float* to, i64 width) const {
  const float mean =
      kind == kLayer ? mean_of(width, [&](i64 i, i64 count) { return load(from + i, count); }) : 0;
  const float variance = mean_of(width, [&](i64 i, i64 count) {
    const Floats centred = load(from + i, count) - mean;
    return count >= kLanes ? centred * centred : select(first_lanes(count), centred * centred, Floats{});
  });
  const float scale = 1 / std::sqrt(variance + eps), *gains = weight, *shifts = bias;
  for_each_vector(width, [&](int, i64 i, i64 count) {
    Floats v = (load(from + i, count) - mean) * scale;
    if (gains) v *= load(gains + i, count);
    store(to + i, shifts ? v + load(shifts + i, count) : v, count);
  });
}

Range range_of(const float* values, i64 count) {
  return range_over(count, [&](i64 i, i64 left) { return load(values + i, left); });
}

void quantize(const float* values, i64 count, Floats inverse, Ints zero, uint8_t* to, i64 stride) {
  const auto write = [&](i64 first, i64 left) __attribute__((always_inline)) {
    Words levels[4];
    for (int v = 0; v < 4; v++)
      levels[v] = to_level(load(values + first + v * kLanes, left - v * kLanes), inverse, zero);
    const Bytes bytes = in_order(narrow(levels));
    std::memcpy(to + first * stride, &bytes, kBytes);
  };
  i64 i = 0;
  for (; i + kBytes <= count; i += kBytes) write(i, kBytes);
  if (i < count) write(i, count - i);
}

void Levels::quantize_rows(const float* const* rows, i64 width, const Norm& norm, const float* scales) {
  // As many rows together as stay in the L1 cache: narrow ones would each wait for their own division.
  const i64 together = width <= 256 ? kGroup : width <= 1024 ? 4 : 1, stride = round_up(width, kLanes);
  const Scratch<float> changed(norm.kind || scales ? together * stride : 0);
  Range ranges;
  for (i64 first = 0; first < samples; first += together) {
    const i64 count = std::min(together, samples - first), index = first / kGroup, lane = first % kGroup;
    const float* values[kGroup];
    for (i64 s = 0; s < count; s++) {
      const float* from = rows[first + s];
      float* to = norm.kind || scales ? &changed[s * stride] : nullptr;
      if (norm.kind) norm.apply(from, to, width), from = to;
      const auto scaled = [&](i64 i, i64 left) {
        const Floats v = load(from + i, left) * load(scales + i, left);
        return store(to + i, v), v;
      };
      ranges.set(lane + s, scales ? range_over(width, scaled) : range_of(from, width));
      values[s] = to ? to : from;
    }
    const Grid& grid = grids[index] = ranges.grid();
    for (i64 s = 0; s < count; s++)
      quantize(values[s], width, splat(grid.inverse[lane + s]), splat(grid.zero[lane + s]),
               reinterpret_cast<uint8_t*>(group(index) + lane + s), kGroup);
  }
}

}  // namespace sparsecl::int8
