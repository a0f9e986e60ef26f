// Linear layers, alone or as the two halves of a feed-forward block.
#include "panels.h"
#include "product.h"

namespace sparsecl::int8 {
namespace {

i64 inputs_of(const Layer& layer) {
  require(layer.plan.patch.taps == 1, "a linear kernel got a convolution's plan");
  return layer.plan.patch.channels;
}

// Checks `x` against the layer, and counts its samples.
i64 samples_in(const Buffer& x, const Layer& layer) { return x.size / inputs_of(layer); }

// Rows of floats, and what a layer does to them as it quantises them.
struct Input {
  const Layer& layer;
  const float* rows;
  i64 stride;
  Norm norm = {};
  bool prefetched = false;

  Input from(i64 sample) const { return {layer, rows + sample * stride, stride, norm, prefetched}; }

  Runs after(i64 samples) const {
    return {prefetched ? rows + samples * stride : nullptr, stride, inputs_of(layer)};
  }

  void operator()(Levels& levels, i64 first) const {
    levels.quantize_rows(rows + first * stride, stride, inputs_of(layer), norm, layer.input_scales);
  }
};

void normalize(const Norm& norm, float* rows, i64 samples, i64 width) {
  if (!norm.kind) return;
  share(samples, samples * width / 8, [&](i64 begin, i64 end) {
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
  const Input input{layer, x.as<const float>(samples * inputs), inputs, before,
                    outgrow_cache(x, residual, out)};
  const auto epilogue =
      layer.epilogue(out.as<float>(samples * rows), residual.as_optional<const float>(samples * rows),
                     checked_activation(activation));
  const auto cycles = [&](i64 count) { return layer.plan.cycles(count); };
  for_each_run(samples, inputs + rows, cycles, [&](i64 first, i64 count) {
    multiply(layer, count, epilogue.from(first), input.after(first + count), input.from(first));
    normalize(after, epilogue.out + first * rows, count, rows);
  });
}

// ---- Feed-forward blocks

struct FeedForward {
  Layer up, down;
  Activation activation;
  bool gated;

  void run(const Input& input, i64 samples, const Epilogue<float>& epilogue) const {
    const i64 each = std::min<i64>(samples, kPanel);
    if (!gated && up.plan.suits_panel(each) && down.plan.suits_panel(each))
      run_transposed(input, samples, epilogue);
    else
      run_in_turn(input, samples, epilogue);
  }

 private:
  using HiddenRow = Floats[4];
  using Ranges = Range[4];

  void run_in_turn(const Input& input, i64 samples, const Epilogue<float>& epilogue) const {
    const i64 width = inputs_of(down), stride = up.plan.rows;
    const Scratch<float> hidden(samples * stride);
    multiply(up, samples, up.epilogue(hidden.data(), nullptr, gated ? Activation::kNone : activation), {},
             input);
    if (gated)
      share(samples, samples * width / 2, [&](i64 begin, i64 end) {
        for (i64 s = begin; s < end; s++) apply_gate(&hidden[s * stride], width);
      });
    multiply(down, samples, epilogue, input.after(samples), Input{down, hidden.data(), stride});
  }

  void apply_gate(float* gate, i64 width) const {
    activate(activation, gate, width);
    for (i64 i = 0; i < width; i++) gate[i] *= gate[width + i];
  }

  // The first product's sums have a sample in each lane, as the second one's columns must.
  void run_transposed(const Input& input, i64 samples, const Epilogue<float>& epilogue) const {
    const i64 each = std::min<i64>(samples, kPanel), panels = samples / each, bands = up.plan.bands();
    const Scratch<HiddenRow> hidden(panels * bands * kBand);
    const Scratch<Ranges> ranges(panels * bands);
    for_each_share(up.plan, samples, [&](i64 panel, i64 begin, i64 end) {
      Levels levels(each, inputs_of(up));
      input(levels, panel * kPanel);
      const Columns columns(up.plan, levels);
      const Scratch<RowSums> sums(kBand);
      for (i64 band = begin, at = panel * bands + begin; band < end; band++, at++) {
        sum_band(up.plan, band, columns, levels.grids, {}, sums.data());
        activate_band(band, sums.data(), levels.grids, &hidden[at * kBand], ranges[at]);
      }
    });

    const Scratch<Grid> grids(4 * panels);
    for (i64 group = 0; group < 4 * panels; group++) {
      Range whole;
      for (i64 band = 0; band < bands; band++) whole.add(ranges[group / 4 * bands + band][group % 4]);
      grids[group] = whole.grid();
    }
    const auto quantize_bands = [&](i64 panel, i64 begin, i64 end, Bytes* columns) {
      for (i64 band = end - 1; band >= begin; band--)  // the latest are still in the cache
        quantize_band(&hidden[(panel * bands + band) * kBand], up.plan.rows_in(band), &grids[4 * panel],
                      columns + band * kBand);
    };
    // Between threads, levels are a quarter of the traffic that floats would be.
    const bool shared = thread_count() > 1;
    const Scratch<Bytes> passed(shared ? panels * bands * kBand : 0);
    if (shared)
      for_each_share(up.plan, samples, [&](i64 panel, i64 begin, i64 end) {
        quantize_bands(panel, begin, end, &passed[panel * bands * kBand]);
      });

    for_each_share(down.plan, samples, [&](i64 panel, i64 begin, i64 end) {
      const Columns columns(down.plan);
      if (shared)
        std::copy_n(&passed[panel * bands * kBand], round_up(up.plan.rows, 4), columns.data());
      else
        quantize_bands(panel, 0, bands, columns.data());
      multiply_panel(down.plan, begin, end, columns, &grids[4 * panel], each, epilogue.from(panel * kPanel),
                     input.after(samples));
    });
  }

  void activate_band(i64 band, const RowSums* sums, const Grid* grids, HiddenRow* hidden,
                     Ranges& found) const {
    const i64 top = band * kBand, rows = up.plan.rows_in(band);
    const float *scales = up.scales, *bias = up.bias, *input_scales = down.input_scales;
    with_activation(activation, [&](auto function) {
      const Floats steps[] = {grids[0].step, grids[1].step, grids[2].step, grids[3].step};
      Ranges ranges;
      for (i64 r = 0; r < rows; r++) {
        const float scale = scales[top + r], shift = bias ? bias[top + r] : -0.f;
        const float input_scale = input_scales ? input_scales[top + r] : 1;
        SPARSECL_UNROLL
        for (int v = 0; v < 4; v++) {
          const Floats value = function(to_floats(sums[r][v]) * steps[v] * scale + shift) * input_scale;
          ranges[v].add(hidden[r][v] = value);
        }
      }
      SPARSECL_UNROLL
      for (int v = 0; v < 4; v++) found[v] = ranges[v];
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
  const Input input{block.up, x.as<const float>(samples * inputs), inputs, before,
                    outgrow_cache(x, residual, out)};
  const auto epilogue = block.down.epilogue(
      out.as<float>(samples * rows), residual.as_optional<const float>(samples * rows), Activation::kNone);
  const auto cycles = [&](i64 count) { return block.up.plan.cycles(count) + block.down.plan.cycles(count); };
  for_each_run(samples, inputs + 2 * block.up.plan.rows + rows, cycles, [&](i64 first, i64 count) {
    block.run(input.from(first), count, epilogue.from(first));
    normalize(after, epilogue.out + first * rows, count, rows);
  });
}

const Exported exported[] = {{"int8_linear", int8_linear}, {"int8_feed_forward", int8_feed_forward}};

}  // namespace
}  // namespace sparsecl::int8
