// The wide product and its gradients over whole rows of outputs, in float32.
#include "exported.h"
#include "spread.h"

namespace sparsecl::wide {
namespace {

// The chosen lanes of `from[indices]`, and zeros.
SPARSECL_INLINE Floats gather(LaneBits lanes, const float* from, Words indices) {
#ifdef __AVX512F__
  return _mm512_mask_i32gather_ps(Floats{}, lanes, (__m512i)indices, from, sizeof(float));
#else
  const Words safe = select(lanes, indices, Words{});
  Floats found;
  for (int i = 0; i < kLanes; i++) found[i] = from[safe[i]];
  return select(lanes, found, Floats{});
#endif
}

template <class Weights>
void collect_block(const Layer& layer, const Weights weights, const Firings& firings, const float* a,
                   i64 first, i64 last, float* dots) {
  firings.visit([&](const Firing& firing, const Firing& later) {
    const Unit unit = firing.unit;
    Floats sum = {};
    layer.prefetch_mask(later.unit.index, first);
    for (i64 stripe = first; stripe < last; stripe += kLanes) {
      weights.prefetch(later.unit.index, stripe);
      const Words words = layer.words(unit, stripe);
      const LaneBits kept = layer.kept(unit.index, stripe);
      sum += select(kept, weights.times(1, words, unit.index, stripe), Floats{}) *
             gather(kept, a, layer.targets(words, stripe));
    }
    dots[firing.place] += sum_lanes(sum);
  });
}

void wide_product(Buffer values, Buffer indices, Buffer weight, Buffer mask, Buffer seed, Sizes sizes,
                  i64 batch, i64 k, Buffer out) {
  const Layer layer(sizes, seed, mask);
  const i64* unit = checked_indices(indices, batch * k, layer.units);
  const float* value = values.as<const float>(batch * k);
  float* y = out.as<float>(batch * layer.width());
  const i64 block = block_stripes(layer), vectors = ceil_div(layer.stripes, kLanes);
  const i64 work = k * kLanes + layer.width() / vectors / 4 + 1;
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

void wide_dots(Buffer a, Buffer indices, Buffer weight, Buffer mask, Buffer seed, Sizes sizes, i64 batch,
               i64 k, Buffer out) {
  const Layer layer(sizes, seed, mask);
  const i64* unit = checked_indices(indices, batch * k, layer.units);
  const float* rows = a.as<const float>(batch * layer.width());
  float* dots = out.as<float>(batch * k);
  const i64 block = block_stripes(layer);
  with_weights(layer, weight, [&](auto weights) {
    parallel_for(batch * k, kSynapsesPerThread / layer.stripes, [&](i64 begin, i64 end) {
      Firings firings(k);
      std::fill(dots + begin, dots + end, 0.f);
      for (i64 row = begin / k; row * k < end; row++) {
        firings.take(
            layer, std::max(row * k, begin), std::min((row + 1) * k, end),
            [=](i64 place) { return unit[place]; }, [](i64) { return true; });
        for (i64 first = 0; first < layer.stripes; first += block)
          collect_block(layer, weights, firings, rows + row * layer.width(), first,
                        std::min(first + block, layer.stripes), dots);
      }
    });
  });
}

void wide_outer(Buffer values, Buffer indices, Buffer a, Buffer mask, Buffer seed, Sizes sizes, Buffer listed,
                i64 batch, i64 k, Buffer out) {
  const Layer layer(sizes, seed, mask);
  const GradientRows rows(layer, listed);
  const i64 *slot = checked_indices(indices, batch * k, rows.count), stripes = layer.stripes;
  const float *value = values.as<const float>(batch * k), *samples = a.as<const float>(batch * layer.width());
  float* gradient = out.as<float>(rows.count * stripes);
  const i64 block = block_stripes(layer);
  share_gradient(layer, rows, batch * k * stripes, gradient, [&](i64 begin, i64 end) {
    Firings firings(k);
    for (i64 row = 0; row < batch; row++) {
      const float* sample = samples + row * layer.width();
      firings.take(
          layer, row * k, (row + 1) * k, [&](i64 place) { return rows.unit(slot[place]); },
          [&](i64 place) { return begin <= slot[place] && slot[place] < end && value[place] != 0; });
      for (i64 first = 0; first < stripes; first += block)
        firings.visit(
            [&, last = std::min(first + block, stripes)](const Firing& firing, const Firing& later) {
              const Unit unit = firing.unit;
              const float factor = value[firing.place];
              float *sums = gradient + slot[firing.place] * stripes,
                    *next = gradient + slot[later.place] * stripes;
              layer.prefetch_mask(later.unit.index, first);
              for (i64 stripe = first; stripe < last; stripe += kLanes) {
                __builtin_prefetch(next + stripe);
                const LaneBits kept = layer.kept(unit.index, stripe);
                const Floats found = gather(kept, sample, layer.targets(layer.words(unit, stripe), stripe));
                const Floats before = load(sums + stripe, last - stripe);
                store(sums + stripe, select(kept, before + factor * found, before), last - stripe);
              }
            });
    }
  });
}

const Exported exported[] = {
    {"wide_product", wide_product},
    {"wide_dots", wide_dots},
    {"wide_outer", wide_outer},
};

}  // namespace
}  // namespace sparsecl::wide
