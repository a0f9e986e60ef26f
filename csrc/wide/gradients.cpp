// The wide product's gradients, in float32, by following every synapse of each input. One walk serves both.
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

// The output side, of any float type: for each sample, `count` entries, which are all outputs or those `at`
// some.
struct OutputSide {
  const Buffer& entries;
  i64 batch, count;
  bool whole;
  const i64* at;
};

// One sample's outputs at a time, as a whole row of float32.
class OutputRow {
 public:
  OutputRow(const OutputSide& side, i64 width)
      : side_(side),
        in_place_(side.whole && side.entries.dtype == DType::kFloat32),
        row_(in_place_ ? 0 : width + kLanes) {
    if (!side.whole) std::fill_n(row_.data(), width, 0.f);
  }

  const float* of(i64 sample) {
    const i64 count = side_.count, first = sample * count;
    if (in_place_) return side_.entries.as<const float>(side_.batch * count) + first;
    float* const row = row_.data();
    with_float_type(side_.entries, [&](auto element) {
      const auto* from = side_.entries.as<const decltype(element)>(side_.batch * count) + first;
      if (side_.whole) {
        for (i64 i = 0; i < count; i += kLanes) store(row + i, load(from + i, count - i));
        return;
      }
      for (i64 i = 0; written_ && i < count; i++) row[written_[i]] = 0;
      written_ = side_.at + first;
      for (i64 i = 0; i < count; i++) row[written_[i]] = to_float(from[i]);
    });
    return row;
  }

 private:
  const OutputSide& side_;
  const bool in_place_;
  const Scratch<float> row_;
  const i64* written_ = nullptr;
};

// A place is one of the batch's inputs, and its slot is its row of `outer`. Either result may be null.
template <class Weights>
struct Walk {
  const Layer& layer;
  const Weights weights;
  const GradientRows& rows;
  const OutputSide& side;
  const i64* slot;
  const float* value;
  i64 k;
  float *dots, *outer;

  // Takes the places from `begin` to `end` whose slots lie from `first_slot` to `last_slot`.
  void run(i64 begin, i64 end, i64 first_slot, i64 last_slot) const {
    if (begin == end) return;
    OutputRow outputs(side, layer.width());
    Firings firings(k);
    const i64 block = block_stripes(layer);
    for (i64 sample = begin / k; sample * k < end; sample++) {
      firings.take(
          layer, std::max(sample * k, begin), std::min((sample + 1) * k, end),
          [&](i64 place) { return rows.unit(slot[place]); },
          [&](i64 place) { return uint64_t(slot[place] - first_slot) < uint64_t(last_slot - first_slot); });
      if (firings.empty()) continue;
      const float* a = outputs.of(sample);
      if (layer.stripes <= kFewStripes)
        by_bundles(firings, a);
      else
        for (i64 first = 0; first < layer.stripes; first += block)
          by_stripes(firings, a, first, std::min(first + block, layer.stripes), last_slot);
    }
  }

  // Each thread sums its own copy of a small `outer`, so that none has to look at every place.
  void share_places(i64 places, i64 parts) const {
    const i64 size = rows.count * layer.stripes, stride = round_up(size, kLanes);
    const Scratch<float> copies(parts * stride);
    parallel_parts(parts, [&](i64 part) {
      Walk own = *this;
      std::fill_n(own.outer = &copies[part * stride], stride, 0.f);
      own.run(places * part / parts, places * (part + 1) / parts, 0, rows.count);
    });
    parallel_for(stride / kLanes, kSynapsesPerThread / (parts * kLanes), [&](i64 begin, i64 end) {
      for (i64 i = begin * kLanes; i < end * kLanes; i += kLanes) {
        Floats sum = {};
        for (i64 part = 0; part < parts; part++) sum += load(&copies[part * stride + i]);
        store(outer + i, sum, size - i);
      }
    });
  }

  void by_bundles(const Firings& firings, const float* a) const {
    const i64 stripes = layer.stripes;
    firings.visit_bundles(layer, [&](const Bundle& bundle) {
      const Floats factors = outer ? bundle.pick(value) : Floats{};
      Floats sums = {};
      alignas(64) float terms[kFewStripes][kLanes];
      for (i64 stripe = 0; stripe < stripes; stripe++) {
        const Words words = bundle.keys.words(layer.key(stripe));
        const LaneBits kept = bundle.kept(stripe);
        const Floats found = gather(kept, a, layer.targets_within(words, stripe));
        if (dots) sums += select(kept, weights.of_units(words, bundle.units, stripe), Floats{}) * found;
        store(terms[stripe], select(kept & to_bits(factors != 0), factors * found, Floats{}));
      }
      for (i64 lane = 0; dots && lane < bundle.count; lane++) dots[bundle.places[lane]] = sums[lane];
      for (i64 stripe = 0; outer && stripe < stripes; stripe++)
        for (i64 lane = 0; lane < bundle.count; lane++)
          outer[slot[bundle.places[lane]] * stripes + stripe] += terms[stripe][lane];
    });
  }

  void by_stripes(const Firings& firings, const float* a, i64 first, i64 last, i64 last_slot) const {
    const i64 stripes = layer.stripes;
    firings.visit([&](const Firing& firing, const Firing& later) {
      const Unit unit = firing.unit;
      const float factor = outer ? value[firing.place] : 0;
      const i64 row = slot[firing.place] * stripes, later_row = slot[later.place] * stripes;
      Floats sum = {};
      layer.prefetch_mask(later.unit.index, first);
      for (i64 stripe = first; stripe < last; stripe += kLanes) {
        weights.prefetch(later.unit.index, stripe);
        const Words words = layer.words(unit, stripe);
        const LaneBits kept = layer.kept(unit.index, stripe);
        const Floats found = gather(kept, a, layer.targets(words, stripe));
        sum += select(kept, weights.times(1, words, unit.index, stripe), Floats{}) * found;
        if (factor == 0) continue;
        __builtin_prefetch(outer + later_row + stripe);
        // A whole vector, into this thread's next row, is sooner than a part of one.
        const i64 room = last_slot * stripes - row - stripe;
        const Floats before = load(outer + row + stripe, room);
        store(outer + row + stripe, select(kept, before + factor * found, before), room);
      }
      if (dots) dots[firing.place] = (first ? dots[firing.place] : 0) + sum_lanes(sum);
    });
  }
};

// `indices` count in `listed`, when there is such a list of units. `values` are needed for `outer` alone.
void wide_gradients(Buffer values, Buffer indices, Buffer at, Buffer a, Buffer weight, Buffer mask,
                    Buffer seed, Sizes sizes, Buffer listed, i64 batch, i64 k, i64 sampled, Buffer dots,
                    Buffer outer) {
  const Layer layer(sizes, seed, mask);
  const GradientRows rows(layer, listed);
  const i64 places = batch * k, count = at.present ? sampled : layer.width();
  const OutputSide side{a, batch, count, !at.present,
                        at.present ? checked_indices(at, batch * count, layer.width()) : nullptr};
  const i64* slot = checked_indices(indices, places, rows.count);
  const float* value = outer.present ? values.as<const float>(places) : nullptr;
  float *to_dots = dots.as_optional<float>(places),
        *to_outer = outer.as_optional<float>(rows.count * layer.stripes);
  const i64 work = layer.stripes + kFewStripes, size = rows.count * layer.stripes;
  const i64 parts = part_count(places * work, kSynapsesPerThread);
  with_weights(layer, weight, [&](auto weights) {
    const Walk<decltype(weights)> walk{layer, weights, rows, side, slot, value, k, to_dots, to_outer};
    if (to_outer && parts > 1 && parts * size <= places * work)
      walk.share_places(places, parts);
    else if (to_outer)
      share_gradient(layer, rows, places * work, to_outer,
                     [&](i64 first, i64 last) { walk.run(0, places, first, last); });
    else
      parallel_for(places, kSynapsesPerThread / work,
                   [&](i64 begin, i64 end) { walk.run(begin, end, 0, rows.count); });
  });
}

const Exported exported("wide_gradients", wide_gradients);

}  // namespace
}  // namespace sparsecl::wide
