// Linear layers, alone or as the two halves of a feed-forward block.
#include "panels.h"
#include "product.h"

namespace sparsecl::int8 {
namespace {

Norm checked_norm(int kind, const Buffer& weight, const Buffer& bias, float eps, i64 width) {
  require(kind >= Norm::kNone && kind <= Norm::kLayer, "a kernel got an unknown norm");
  return {Norm::Kind(kind), weight.as_optional<const float>(width), bias.as_optional<const float>(width),
          eps};
}

i64 inputs_of(const Layer& layer) {
  require(layer.plan.patch.taps == 1, "a linear kernel got a convolution's plan");
  return layer.plan.patch.channels;
}

// Checks `x` against the layer, and counts its samples.
i64 samples_in(const Buffer& x, const Layer& layer) { return x.size / inputs_of(layer); }

void quantize_input(const Levels& levels, const Layer& layer, const float* x, i64 stride, const Norm& norm) {
  quantize_rows(levels, inputs_of(layer), norm, layer.input_scales,
                [=](i64 sample) { return x + sample * stride; });
}

void normalize(const Norm& norm, float* rows, i64 samples, i64 width) {
  if (!norm.kind) return;
  share(samples, samples * width / 4, [&](i64 begin, i64 end) {
    for (i64 s = begin; s < end; s++) norm.apply(rows + s * width, rows + s * width, width);
  });
}

void int8_linear(Buffer x, Buffer residual, Buffer out, Opaque plan, Buffer scales, Buffer input_scales,
                 Buffer bias, int activation, int before_kind, Buffer before_weight, Buffer before_bias,
                 float before_eps, int after_kind, Buffer after_weight, Buffer after_bias, float after_eps) {
  const Layer layer(plan, scales, input_scales, bias);
  const i64 inputs = inputs_of(layer), rows = layer.plan.rows, samples = samples_in(x, layer);
  const Norm before = checked_norm(before_kind, before_weight, before_bias, before_eps, inputs);
  const Norm after = checked_norm(after_kind, after_weight, after_bias, after_eps, rows);
  const float* from = x.as<const float>(samples * inputs);
  const Epilogue<float> epilogue{out.as<float>(samples * rows), rows, layer.bias,
                                 residual.as_optional<const float>(samples * rows),
                                 checked_activation(activation)};
  for_each_run(samples, [&](i64 first, i64 count) {
    const Levels levels(count, inputs);
    quantize_input(levels, layer, from + first * inputs, inputs, before);
    multiply(layer, levels, epilogue.from(first));
    normalize(after, epilogue.out + first * rows, count, rows);
  });
}

// ---- Feed-forward blocks

struct FeedForward {
  Layer up, down;
  Activation activation;
  bool gated;

  void run(const Levels& levels, const Epilogue<float>& epilogue) const {
    const bool on_panels =
        std::min(panels_for(up.plan, levels), panels_for(down.plan, levels)) == levels.panels();
    on_panels && !gated ? run_transposed(levels, epilogue) : run_in_turn(levels, epilogue);
  }

 private:
  using HiddenRow = Floats[4];
  using Ranges = Range[4];

  void run_in_turn(const Levels& levels, const Epilogue<float>& epilogue) const {
    const i64 width = inputs_of(down), stride = up.plan.rows, samples = levels.samples;
    const Scratch<float> hidden(samples * stride);
    multiply(up, levels, {hidden.data(), stride, up.bias, nullptr, gated ? Activation::kNone : activation});
    if (gated)
      share(samples, samples * width / 2, [&](i64 begin, i64 end) {
        for (i64 s = begin; s < end; s++) apply_gate(&hidden[s * stride], width);
      });
    const Levels hidden_levels(samples, width);
    quantize_input(hidden_levels, down, hidden.data(), stride, {});
    multiply(down, hidden_levels, epilogue);
  }

  void apply_gate(float* gate, i64 width) const {
    with_activation(activation, [&](auto function) {
      for (i64 i = 0; i < width; i += kLanes)
        store(gate + i, function(load(gate + i, width - i)) * load(gate + width + i, width - i), width - i);
    });
  }

  // The first product's sums have a sample in each lane, as the second one's columns must.
  void run_transposed(const Levels& levels, const Epilogue<float>& epilogue) const {
    const i64 panels = levels.panels(), bands = up.plan.bands(), height = bands * kBand;
    const i64 inputs = levels.vectors * kBytes;
    const Scratch<Bytes> columns(panels * inputs), hidden_columns(panels * height);
    const Scratch<HiddenRow> hidden(panels * height);
    const Scratch<Ranges> ranges(panels * bands);
    const Scratch<Grid> grids(4 * panels);

    transpose_panels(up.plan, levels, panels, columns.data());
    share(bands * panels, up.plan.cost * panels, [&](i64 begin, i64 end) {
      const Scratch<RowSums> sums(kBand);
      for (i64 i = begin; i < end; i++) {
        const i64 band = i / panels, panel = i % panels, at = panel * bands + band;
        sum_band(up.plan, band, &columns[panel * inputs], &levels.grid(4 * panel), sums.data());
        activate_band(band, sums.data(), &levels.grid(4 * panel), &hidden[at * kBand], ranges[at]);
      }
    });
    for (i64 group = 0; group < 4 * panels; group++) {
      Range whole;
      for (i64 band = 0; band < bands; band++) whole.add(ranges[group / 4 * bands + band][group % 4]);
      grids[group] = whole.grid();
    }
    share(bands * panels, 6 * height * panels, [&](i64 begin, i64 end) {
      for (i64 i = end - 1; i >= begin; i--) {  // the latest are still in the cache
        const i64 band = i / panels, panel = i % panels, at = (panel * bands + band) * kBand;
        quantize_band(&hidden[at], up.plan.rows_in(band), &grids[4 * panel], &hidden_columns[at]);
      }
    });
    share(down.plan.bands() * panels, down.plan.cost * panels, [&](i64 begin, i64 end) {
      const Scratch<RowSums> sums(kBand);
      for (i64 i = begin; i < end; i++) {
        const i64 band = i / panels, panel = i % panels;
        sum_band(down.plan, band, &hidden_columns[panel * height], &grids[4 * panel], sums.data());
        store_band(down.plan, band, sums.data(), &grids[4 * panel], down.scales,
                   epilogue.from(panel * kPanel), levels.samples_in(panel));
      }
    });
  }

  void activate_band(i64 band, const RowSums* sums, const Grid* grids, HiddenRow* hidden,
                     Ranges& found) const {
    const i64 top = band * kBand, rows = up.plan.rows_in(band);
    const float *scales = up.scales, *bias = up.bias, *input_scales = down.input_scales;
    with_activation(activation, [&](auto function) {
      Ranges ranges;
      for (i64 r = 0; r < rows; r++) {
        const float scale = scales[top + r], shift = bias ? bias[top + r] : 0;
        const float input_scale = input_scales ? input_scales[top + r] : 1;
        for (int v = 0; v < 4; v++) {
          const Floats value = function(to_floats(sums[r][v]) * grids[v].step * scale + shift) * input_scale;
          ranges[v].add(hidden[r][v] = value);
        }
      }
      std::copy_n(ranges, 4, found);
    });
  }

  void quantize_band(const HiddenRow* hidden, i64 rows, const Grid* given, Bytes* columns) const {
    const Grid grids[] = {given[0], given[1], given[2], given[3]};
    for (i64 r = 0; r < rows; r++) {
      Words levels[4];
      for (int v = 0; v < 4; v++) levels[v] = to_level(hidden[r][v], grids[v].inverse, grids[v].zero);
      columns[r] = narrow(levels);
    }
    if (down.plan.quads)
      for (i64 r = 0; r < rows; r += 4) interleave(*reinterpret_cast<Bytes(*)[4]>(columns + r));
  }
};

void int8_feed_forward(Buffer x, Buffer residual, Buffer out, Opaque up_plan, Buffer up_scales,
                       Buffer up_input_scales, Buffer up_bias, Opaque down_plan, Buffer down_scales,
                       Buffer down_input_scales, Buffer down_bias, int activation, bool gated,
                       int before_kind, Buffer before_weight, Buffer before_bias, float before_eps,
                       int after_kind, Buffer after_weight, Buffer after_bias, float after_eps) {
  const FeedForward block{{up_plan, up_scales, up_input_scales, up_bias},
                          {down_plan, down_scales, down_input_scales, down_bias},
                          checked_activation(activation),
                          gated};
  require(block.up.plan.rows == inputs_of(block.down) * (gated ? 2 : 1),
          "a feed-forward's layers do not fit together");
  const i64 inputs = inputs_of(block.up), rows = block.down.plan.rows, samples = samples_in(x, block.up);
  const Norm before = checked_norm(before_kind, before_weight, before_bias, before_eps, inputs);
  const Norm after = checked_norm(after_kind, after_weight, after_bias, after_eps, rows);
  const float* from = x.as<const float>(samples * inputs);
  const Epilogue<float> epilogue{out.as<float>(samples * rows), rows, block.down.bias,
                                 residual.as_optional<const float>(samples * rows)};
  for_each_run(samples, [&](i64 first, i64 count) {
    const Levels levels(count, inputs);
    quantize_input(levels, block.up, from + first * inputs, inputs, before);
    block.run(levels, epilogue.from(first));
    normalize(after, epilogue.out + first * rows, count, rows);
  });
}

const Exported exported[] = {{"int8_linear", int8_linear}, {"int8_feed_forward", int8_feed_forward}};

}  // namespace
}  // namespace sparsecl::int8
