// A product from levels to floats, and how threads share one.
#pragma once

#include "epilogue.h"
#include "exported.h"
#include "levels.h"

namespace sparsecl::int8 {

struct Layer {
  const Plan& plan;
  const float *scales, *input_scales, *bias;

  Layer(const Opaque& packed, const Buffer& scales, const Buffer& input_scales, const Buffer& bias)
      : plan(packed.as<Plan>()),
        scales(scales.as<const float>(plan.rows)),
        input_scales(input_scales.as_optional<const float>(plan.patch.channels)),
        bias(bias.as_optional<const float>(plan.rows)) {}
};

// `parallel_for` over items that take about `cycles` in all.
template <class Body>
void share(i64 items, i64 cycles, Body&& body) {
  constexpr i64 kWorthAThread = 3000;
  parallel_for(items, ceil_div(items * kWorthAThread, cycles + 1), body);
}

// Calls `body(first, count)` on runs of samples. A thread takes whole panels through every stage alone, in
// its own cache. Those that are too few to go round come last, in one call whose stages the threads share.
template <class Body>
void for_each_run(i64 samples, Body&& body) {
  const i64 threads = thread_count(), rounds = (samples + kPanel / 2) / (threads * kPanel);
  const i64 alone = std::min(samples, rounds * threads * kPanel);
  parallel_for(ceil_div(alone, kPanel), 1, [&](i64 begin, i64 end) {
    for (i64 first = begin * kPanel; first < end * kPanel; first += kPanel)
      body(first, std::min<i64>(kPanel, alone - first));
  });
  if (alone < samples) body(alone, samples - alone);
}

// Fills `levels` from rows of `width` floats. `row_of(sample)` gives their addresses.
template <class RowOf>
void quantize_rows(const Levels& levels, i64 width, const Norm& norm, const float* scales, RowOf row_of) {
  share(levels.groups(), levels.samples * width / 6, [&](i64 begin, i64 end) {
    for (i64 group = begin; group < end; group++) {
      const i64 count = std::min<i64>(kGroup, levels.samples - group * kGroup);
      const float* rows[kGroup];
      for (i64 s = 0; s < count; s++) rows[s] = row_of(group * kGroup + s);
      levels.quantize_group(group, rows, count, width, norm, scales);
    }
  });
}

// How many panels of `levels` go to the panel kernel: all, or all but the last, or none.
inline i64 panels_for(const Plan& plan, const Levels& levels) {
  if (plan.panels.empty()) return 0;
  return levels.panels() - (levels.samples_in(levels.panels() - 1) < plan.fewest_for_panel);
}

// The first `panels` panels of `levels`, one after another, as the panel kernel reads them.
void transpose_panels(const Plan& plan, const Levels& levels, i64 panels, Bytes* columns);

void multiply(const Layer& layer, const Levels& levels, const Epilogue<float>& epilogue);

}  // namespace sparsecl::int8
