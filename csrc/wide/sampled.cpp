// The wide product and its gradients at a few outputs of each sample, in float32: the backward of a layer
// that selects. Each input is hashed against those outputs alone, so the cost does not depend on the width.
#include "exported.h"
#include "layer.h"

namespace sparsecl::wide {
namespace {

// Some of one sample's outputs, each as the run of places in its stripe that lead to it.
class Outputs {
 public:
  Outputs(const Layer& layer, i64 most)
      : layer_(layer), keys_(most + kLanes), lowest_(most + kLanes), spans_(most + kLanes), stripes_(most) {}

  // Takes the entries of `at`, from `begin` to `end`.
  void take(const i64* at, i64 begin, i64 end) {
    begin_ = begin, count_ = 0;
    for (i64 entry = begin; entry < end; entry++) {
      const i64 stripe = layer_.stripe_of(at[entry]), offset = at[entry] - layer_.start(stripe);
      const i64 size = layer_.start(stripe + 1) - layer_.start(stripe);
      const i64 lowest = ceil_div(offset << 31, size);
      keys_[count_] = layer_.key(stripe), lowest_[count_] = lowest;
      spans_[count_] = ceil_div((offset + 1) << 31, size) - lowest;
      stripes_[count_++] = stripe;
    }
    for (uint32_t* padded : {keys_.data(), lowest_.data(), spans_.data()}) store(padded + count_, Words{});
  }

  // Calls `body(entry, stripe, word)` for each of a unit's synapses that reaches one of the outputs.
  template <class Body>
  SPARSECL_INLINE void for_each_hit(i64 index, Body&& body) const {
    constexpr i64 kRun = 64;  // tested before any branch, since hits are rare and come at random
    const Unit unit = layer_.keyed(uint32_t(index));
    for (i64 first = 0; first < count_; first += kRun) {
      uint64_t hits = 0;
      for (i64 i = first; i < std::min(first + kRun, count_); i += kLanes) {
        const Words beyond = (unit.words(load(&keys_[i])) - load(&lowest_[i])) & ~kSignBit;
        hits |= uint64_t(to_bits((Ints)(beyond - load(&spans_[i])) < 0)) << (i - first);
      }
      for (; hits; hits &= hits - 1) {
        const i64 i = first + __builtin_ctzll(hits);
        if (layer_.kept(index, stripes_[i]) & 1) body(begin_ + i, stripes_[i], unit.words(keys_[i]));
      }
    }
  }

 private:
  const Layer& layer_;
  const Scratch<uint32_t> keys_, lowest_, spans_;
  const Scratch<i64> stripes_;
  i64 begin_ = 0, count_ = 0;
};

// Adds, along every synapse from one of a sample's k inputs to one of its `sampled` outputs, the weight times
// the `given` end to the other end: the output, or the input when `backward`.
void wide_sampled(Buffer given, Buffer indices, Buffer at, Buffer weight, Buffer mask, Buffer seed,
                  Sizes sizes, i64 batch, i64 k, i64 sampled, bool backward, Buffer out) {
  const Layer layer(sizes, seed, mask);
  const i64 *unit = checked_indices(indices, batch * k, layer.units),
            *output = checked_indices(at, batch * sampled, layer.width());
  const i64 written = backward ? k : sampled;
  const float* from = given.as<const float>(batch * (backward ? sampled : k));
  float* to = out.as<float>(batch * written);
  with_weights(layer, weight, [&](auto weights) {
    parallel_for(batch * written, 8 * kSynapsesPerThread / ((backward ? sampled : k) + kLanes),
                 [&](i64 begin, i64 end) {
                   Outputs outputs(layer, sampled);
                   std::fill(to + begin, to + end, 0.f);
                   for (i64 row = begin / written; row * written < end; row++) {
                     const auto share = [&](i64 count, bool is_written) {
                       return is_written
                                  ? std::pair(std::max(row * count, begin), std::min((row + 1) * count, end))
                                  : std::pair(row * count, (row + 1) * count);
                     };
                     const auto [first_output, last_output] = share(sampled, !backward);
                     outputs.take(output, first_output, last_output);
                     const auto inputs = share(k, backward);
                     for (i64 input = inputs.first; input < inputs.second; input++)
                       outputs.for_each_hit(unit[input], [&](i64 entry, i64 stripe, uint32_t word) {
                         to[backward ? input : entry] +=
                             weights.at(word, unit[input], stripe) * from[backward ? entry : input];
                       });
                   }
                 });
  });
}

void wide_sampled_outer(Buffer values, Buffer indices, Buffer at, Buffer a, Buffer mask, Buffer seed,
                        Sizes sizes, Buffer listed, i64 batch, i64 k, i64 sampled, Buffer out) {
  const Layer layer(sizes, seed, mask);
  const GradientRows rows(layer, listed);
  const i64 *slot = checked_indices(indices, batch * k, rows.count),
            *output = checked_indices(at, batch * sampled, layer.width());
  const float *value = values.as<const float>(batch * k), *factor = a.as<const float>(batch * sampled);
  float* gradient = out.as<float>(rows.count * layer.stripes);
  share_gradient(layer, rows, batch * k * sampled / 8, gradient, [&](i64 first, i64 last) {
    Outputs outputs(layer, sampled);
    for (i64 row = 0; row < batch; row++) {
      outputs.take(output, row * sampled, (row + 1) * sampled);
      for (i64 input = row * k; input < (row + 1) * k; input++)
        if (first <= slot[input] && slot[input] < last && value[input] != 0)
          outputs.for_each_hit(rows.unit(slot[input]), [&](i64 entry, i64 stripe, uint32_t) {
            gradient[slot[input] * layer.stripes + stripe] += value[input] * factor[entry];
          });
    }
  });
}

const Exported exported[] = {
    {"wide_sampled", wide_sampled},
    {"wide_sampled_outer", wide_sampled_outer},
};

}  // namespace
}  // namespace sparsecl::wide
