// A product from levels to floats, and how threads share one.
#pragma once

#include "exported.h"
#include "levels.h"
#include "lookahead.h"

namespace sparsecl::int8 {

struct Layer {
  const Plan& plan;
  const float *scales, *input_scales, *bias;

  Layer(const Opaque& packed, const Buffer& scales, const Buffer& input_scales, const Buffer& bias)
      : plan(packed.as<Plan>()),
        scales(scales.as<const float>(plan.rows)),
        input_scales(input_scales.as_optional<const float>(plan.patch.channels)),
        bias(bias.as_optional<const float>(plan.rows)) {}

  Epilogue<float> epilogue(float* out, const float* residual, Activation activation) const {
    return {out, plan.rows, bias, residual, activation, scales};
  }
};

// `parallel_for` over items that take about `cycles` in all.
template <class Body>
void share(i64 items, i64 cycles, Body&& body) {
  constexpr i64 kWorthAThread = 8000;
  parallel_for(items, ceil_div(items * kWorthAThread, cycles + 1), body);
}

// Calls `body(first, count)` on runs of samples: whole panels, or fewer samples than one. `cycles(count)` is
// the cost of up to a panel, and `exchanged` is how many floats of a sample pass between threads that share
// it.
//
// A thread takes its samples through every stage alone, in its own cache. Those that are too few to go round
// come last, in calls whose rows the threads share, unless that would cost more than it saves.
template <class Cycles, class Body>
void for_each_run(i64 samples, i64 exchanged, Cycles cycles, Body&& body) {
  const i64 threads = thread_count(), left = samples % (threads * kPanel), whole = samples - left;
  const i64 together =
      (left / kPanel * cycles(kPanel) + (left % kPanel ? cycles(left % kPanel) : 0)) / threads;
  const bool shared = threads > 1 && together + left * exchanged / 3 < cycles(ceil_div(left, threads));
  const i64 alone = shared ? whole : samples, units = ceil_div(alone, 4);
  share(units, alone * cycles(kPanel) / kPanel, [&](i64 begin, i64 end) {
    const i64 last = std::min(4 * end, alone);
    for (i64 first = 4 * begin; first < last; first += kPanel)
      body(first, std::min<i64>(kPanel, last - first));
  });
  if (!shared) return;
  if (left >= kPanel) body(whole, left - left % kPanel);
  if (left % kPanel) body(samples - left % kPanel, left % kPanel);
}

// Shares out the bands of a run's panels. Calls `body(panel, begin, end)` with those that a thread has of
// one.
template <class Body>
void for_each_share(const Plan& plan, i64 samples, Body&& body) {
  const i64 panels = ceil_div(samples, kPanel), bands = plan.bands();
  share(panels * bands, panels * plan.cycles(samples / panels), [&](i64 begin, i64 end) {
    for (i64 panel = begin / bands; panel * bands < end; panel++)
      body(panel, std::max<i64>(begin - panel * bands, 0), std::min(end - panel * bands, bands));
  });
}

void multiply_bands(const Layer& layer, const Levels& levels, i64 begin, i64 end,
                    const Epilogue<float>& epilogue, const Runs& next_inputs);

// The product for a run. `fill(levels, first)` quantises a panel of its samples. Each thread does that for
// itself, which is sooner than fetching the levels from another core.
template <class Fill>
void multiply(const Layer& layer, i64 samples, const Epilogue<float>& epilogue, const Runs& next_inputs,
              Fill&& fill) {
  for_each_share(layer.plan, samples, [&](i64 panel, i64 begin, i64 end) {
    Levels levels(std::min<i64>(samples, kPanel), layer.plan.patch.bytes());
    fill(levels, panel * kPanel);
    multiply_bands(layer, levels, begin, end, epilogue.from(panel * kPanel), next_inputs);
  });
}

}  // namespace sparsecl::int8
