// The inner loops: one cell of the weight against one tile, of kVectors vectors.
#pragma once

#include "plan.h"
#include "sparse/panel.h"
#include "window.h"

namespace sparsecl::convolution {

SPARSECL_INLINE void prefetch_values(const float* values, const Segment* segment) {
  const Segment ahead = segment[Plan::kLookAhead - 1];
  __builtin_prefetch(values + ahead.start);
  __builtin_prefetch(values + ahead.start + ahead.length);
}

// Adds each row's products to `sums`. With `bias`, the sums start from that instead.
template <int kVectors>
void multiply(Cell cell, const float* values, const Floats* panels, const float* bias, Floats* sums,
              Lookahead& ahead) {
  const uint16_t* offsets = cell.offsets;
  auto fetcher = ahead.take(cell.end - cell.begin);
  for (const Segment* segment = cell.begin; segment < cell.end; offsets += segment++->length) {
    fetcher.step();
    prefetch_values(values, segment);
    const float* weights = values + segment->start;
    Floats *out = sums + segment->row * kVectors, sum[kVectors];
    if (bias)
      for (int v = 0; v < kVectors; v++) sum[v] = splat(bias[segment->row]);
    else
      for (int v = 0; v < kVectors; v++) sum[v] = out[v];
    for (i64 j = 0; j < segment->length; j++) {
      const Floats* in = sparse::as_base(panels + offsets[j]);
      for (int v = 0; v < kVectors; v++) sum[v] += weights[j] * in[v];
    }
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; v++) out[v] = sum[v];
  }
}

// The transpose of `multiply`: adds each entry's share of its row's gradient to the panels.
template <int kVectors>
void spread(Cell cell, const float* values, const Floats* grads, Floats* panels) {
  const uint16_t* offsets = cell.offsets;
  for (const Segment* segment = cell.begin; segment < cell.end; offsets += segment++->length) {
    prefetch_values(values, segment);
    const float* weights = values + segment->start;
    Floats grad[kVectors];
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; v++) grad[v] = grads[segment->row * kVectors + v];
    for (i64 j = 0, length = segment->length; j < length; j++) {
      const float weight = weights[j];
      Floats* out = sparse::as_base(panels + offsets[j]);
      for (int v = 0; v < kVectors; v++) out[v] += weight * grad[v];
    }
  }
}

// Adds each entry's gradient to `totals`, in the plan's order.
template <int kVectors>
void correlate(Cell cell, const Floats* grads, const Floats* panels, float* totals) {
  const uint16_t* offsets = cell.offsets;
  Floats dots[kLanes] = {};
  int pending = 0;
  for (const Segment* segment = cell.begin; segment < cell.end; offsets += segment++->length) {
    Floats grad[kVectors];
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; v++) grad[v] = grads[segment->row * kVectors + v];
    for (i64 j = 0, length = segment->length; j < length; j++) {
      const Floats* in = sparse::as_base(panels + offsets[j]);
      Floats dot = grad[0] * in[0];
      for (int v = 1; v < kVectors; v++) dot += grad[v] * in[v];
      dots[pending] = dot;
      if (++pending < kLanes) continue;
      store(totals, load(totals) + sparse::sum_each(dots));
      totals += kLanes, pending = 0;
    }
  }
  store(totals, load(totals, pending) + sparse::sum_each(dots), pending);
}

}  // namespace sparsecl::convolution
