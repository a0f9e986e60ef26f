// The wide product over whole rows of outputs, in float32.
#include "exported.h"
#include "spread.h"

namespace sparsecl::wide {
namespace {

void wide_product(Buffer values, Buffer indices, Buffer weight, Buffer mask, Buffer seed, Sizes sizes,
                  i64 batch, i64 k, Buffer out) {
  const Layer layer(sizes, seed, mask);
  const i64* unit = checked_indices(indices, batch * k, layer.units);
  const float* value = values.as<const float>(batch * k);
  float* y = out.as<float>(batch * layer.width());
  const i64 block = block_stripes(layer), vectors = ceil_div(layer.stripes, kLanes);
  const i64 work = k * std::min<i64>(kLanes, layer.stripes + kFewStripes) + layer.width() / vectors / 4 + 1;
  with_weights(layer, weight, [&](auto weights) {
    parallel_for(batch * vectors, kSynapsesPerThread / work, [&](i64 begin, i64 end) {
      Firings firings(k);
      for (i64 row = begin / vectors; row * vectors < end; row++) {
        firings.take_active(layer, row * k, (row + 1) * k, unit, value);
        const i64 last = std::min((end - row * vectors) * kLanes, layer.stripes);
        for (i64 first = std::max<i64>(begin - row * vectors, 0) * kLanes; first < last; first += block) {
          const i64 stop = std::min(first + block, last);
          float* sums = y + row * layer.width();
          std::fill(sums + layer.start(first), sums + layer.start(stop), 0.f);
          spread_block(layer, weights, firings, value, first, stop,
                       [sums](i64 output, float term) { sums[output] += term; });
        }
      }
    });
  });
}

const Exported exported("wide_product", wide_product);

}  // namespace
}  // namespace sparsecl::wide
