// The wide product over whole rows of outputs. It sums in float32.
#include "exported.h"
#include "spread.h"

namespace sparsecl::wide {
namespace {

void wide_product(Buffer values, Buffer indices, Buffer weight, Buffer mask, Buffer seed, Sizes sizes,
                  i64 batch, i64 k, Buffer out) {
  const Layer layer(sizes, seed, mask);
  const i64* unit = checked_indices(indices, batch * k, layer.units);
  const float* value = values.as<const float>(batch * k);
  void* y = with_float_type(
      out, [&](auto element) -> void* { return out.as<decltype(element)>(batch * layer.width()); });
  const bool in_place = out.dtype == DType::kFloat32;
  const i64 block = block_stripes(layer), vectors = ceil_div(layer.stripes, kLanes);
  const i64 work = k * std::min<i64>(kLanes, layer.stripes + kFewStripes) + layer.width() / vectors / 4 + 1;
  with_weights(layer, weight, [&](auto weights) {
    parallel_for(batch * vectors, kSynapsesPerThread / work, [&](i64 begin, i64 end) {
      Firings firings(k);
      const Scratch<float> spare(in_place ? 0 : layer.start(std::min(block, layer.stripes)) + 1 + kLanes);
      for (i64 row = begin / vectors; row * vectors < end; row++) {
        firings.take_active(layer, row * k, (row + 1) * k, unit, value);
        const i64 last = std::min((end - row * vectors) * kLanes, layer.stripes);
        for (i64 first = std::max<i64>(begin - row * vectors, 0) * kLanes; first < last; first += block) {
          const i64 stop = std::min(first + block, last);
          const i64 start = layer.start(first), count = layer.start(stop) - start,
                    at = row * layer.width() + start;
          float* sums = in_place ? static_cast<float*>(y) + at : spare.data();
          std::fill_n(sums, count, 0.f);
          spread_block(layer, weights, firings, value, first, stop,
                       [=](i64 output, float term) { sums[output - start] += term; });
          if (in_place) continue;
          with_float_type(out, [=](auto element) {
            auto* to = static_cast<decltype(element)*>(y) + at;
            for (i64 i = 0; i < count; i += kLanes) store(to + i, load(sums + i), count - i);
          });
        }
      }
    });
  });
}

const Exported exported("wide_product", wide_product);

}  // namespace
}  // namespace sparsecl::wide
