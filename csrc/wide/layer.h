// A wide layer's synapses. ops/wide/wiring.py defines the hash, which is a file format.
#pragma once

#include <array>

#include "parallel.h"
#include "philox.h"
#include "winners/indices.h"

namespace sparsecl::wide {

constexpr uint32_t kGolden = 0x9E3779B9, kFactorA = 0x85EBCA6B, kFactorB = 0xC2B2AE35, kSignBit = 0x80000000;
constexpr i64 kSynapsesPerThread = 1 << 14;
constexpr i64 kSumsPerThread = 256;  // with fewer, threads would mostly write to each other's cache lines

template <class Word>
SPARSECL_INLINE Word mix(Word word) {
  word = (word ^ word >> 16) * kFactorA;
  word = (word ^ word >> 13) * kFactorB;
  return word ^ word >> 16;
}

template <class V, class At, size_t... I>
SPARSECL_INLINE V from_each(At at, std::index_sequence<I...>) {
  return V{at(I)...};
}

// The vector whose lane i is `at(i)`.
template <class V, class At>
SPARSECL_INLINE V from_each(At at) {
  return from_each<V>(at, std::make_index_sequence<kLanes>());
}

// An input unit and its two keys, or a vector of each.
template <class Word>
struct Keyed {
  Word index, first, second;

  // The top bit of a synapse's word is its sign, and the rest is its place in its stripe.
  template <class Keys>
  SPARSECL_INLINE auto words(Keys stripe_keys) const {
    const auto word = (stripe_keys ^ first) * kFactorA;
    return (word ^ word >> 16 ^ second) * kFactorB;
  }
};
using Unit = Keyed<uint32_t>;

// The fields of `Wiring`, in order.
using Sizes = std::array<i64, 5>;

// Stripes and outputs count from the first at hand.
class Layer {
 public:
  Layer(const Sizes& sizes, const Buffer& seed, const Buffer& mask)
      : units(checked(sizes)[0]),
        stripes(sizes[4]),
        scale(1 / __builtin_sqrt(sizes[2])),
        shorter_(sizes[1] / sizes[2]),
        keys_(stripes + kLanes),
        starts_(stripes + kLanes + 1),
        mask_words_(ceil_div(units * stripes, 32)),
        mask_(mask.as_optional<const uint32_t>(mask_words_)) {
    const uint64_t bits = *seed.as<const i64>(1);
    key0_ = mix(uint32_t(bits) ^ kGolden), key1_ = mix(uint32_t(bits >> 32) ^ key0_);
    const auto [_, outputs, fan_out, first, count] = sizes;
    for (i64 j = 0; j < count + kLanes; j++) keys_[j] = mix(uint32_t(first + j) ^ key1_);

    // Carrying the remainder saves a division for each stripe.
    const i64 excess = outputs % fan_out;
    starts_[0] = 0;
    for (i64 j = 0, remainder = first * outputs % fan_out; j < count + kLanes; j++) {
      const bool longer = (remainder += excess) >= fan_out;
      remainder -= longer ? fan_out : 0;
      starts_[j + 1] = starts_[j] + shorter_ + longer;
    }
  }

  const i64 units, stripes;
  const float scale;  // the magnitude of a seeded weight

  i64 start(i64 stripe) const { return starts_[stripe]; }
  i64 width() const { return start(stripes); }
  uint32_t key(i64 stripe) const { return keys_[stripe]; }

  i64 stripe_of(i64 output) const {
    i64 stripe = output * stripes / width();  // within one or two
    while (start(stripe) > output) stripe--;
    while (start(stripe + 1) <= output) stripe++;
    return stripe;
  }

  template <class Word>
  SPARSECL_INLINE Keyed<Word> keyed(Word index) const {
    const Word first = mix(index ^ key0_);
    return {index, first, mix(first ^ key1_)};
  }

  // The words of a unit's synapses in a vector of stripes.
  SPARSECL_INLINE Words words(const Unit& unit, i64 stripe) const { return unit.words(load(&keys_[stripe])); }

  // The outputs that those words lead to.
  SPARSECL_INLINE Words targets(Words words, i64 stripe) const {
    const Words start = load(&starts_[stripe]), place = words << 1;
    Words high, low;
    multiply_wide(shorter_, place, high, low);
    const Ints carries = (load(&starts_[stripe + 1]) - start != shorter_) & (low + place < low);
    return start + high - (Words)carries;
  }

  // The same for the words of several units in one stripe.
  SPARSECL_INLINE Words targets_within(Words words, i64 stripe) const {
    Words high, low;
    multiply_wide(starts_[stripe + 1] - starts_[stripe], words << 1, high, low);
    return starts_[stripe] + high;
  }

  // Which of a unit's synapses in a vector of stripes exist.
  SPARSECL_INLINE LaneBits kept(i64 unit, i64 stripe) const {
    const LaneBits inside = first_lanes(stripes - stripe);
    if (!mask_) return inside;
    const uint64_t bit = unit * stripes + stripe, word = bit / 32;
    const uint64_t pair = i64(word) + 1 < mask_words_ ? load_as<uint64_t>(mask_ + word) : mask_[word];
    return pair >> bit % 32 & inside;
  }

  SPARSECL_INLINE void prefetch_mask(i64 unit, i64 stripe) const {
    if (mask_) __builtin_prefetch(mask_ + uint64_t(unit * stripes + stripe) / 32);
  }

 private:
  static const Sizes& checked(const Sizes& sizes) {
    const auto [units, outputs, fan_out, first, count] = sizes;
    require(0 <= units && units <= INT32_MAX && 0 < fan_out && fan_out <= outputs && outputs <= INT32_MAX &&
                0 <= first && 0 < count && count <= fan_out - first,
            "a wide layer needs 1 <= fan_out <= out_features, widths below 2^31, and stripes within fan_out");
    return sizes;
  }

  const uint32_t shorter_;  // a stripe has this many outputs, or one more
  const Scratch<uint32_t> keys_, starts_;
  const i64 mask_words_;
  const uint32_t* const mask_;
  uint32_t key0_, key1_;
};

// The weights of a frozen layer.
struct SeededWeights {
  float scale;

  SPARSECL_INLINE Floats times(float value, Words words, i64, i64) const {
    return (Floats)((Words)splat(value * scale) ^ (words & kSignBit));
  }
  SPARSECL_INLINE Floats of_units(Words words, const uint32_t*, i64) const { return times(1, words, 0, 0); }
  float at(uint32_t word, i64, i64) const { return word & kSignBit ? -scale : scale; }
  void prefetch(i64, i64) const {}
};

template <class T>
struct StoredWeights {
  StoredWeights(const Layer& layer, const Buffer& weight)
      : data(weight.as<const T>(layer.units * layer.stripes)), stripes(layer.stripes), count(weight.size) {}

  const T* data;
  i64 stripes, count;

  // `value` times the weights of a unit's synapses in a vector of stripes. Lanes past the last are not zero.
  SPARSECL_INLINE Floats times(float value, Words, i64 unit, i64 stripe) const {
    const i64 first = unit * stripes + stripe;
    return value * load(data + first, count - first);
  }
  // The weights of a vector of units in one stripe.
  SPARSECL_INLINE Floats of_units(Words, const uint32_t* units, i64 stripe) const {
    const auto weight = [&](int lane) { return data[units[lane] * stripes + stripe]; };
    if constexpr (std::is_same_v<T, float>)
      return from_each<Floats>(weight);
    else
      return decode(from_each<Shorts>([=](int lane) { return weight(lane).bits; }), T{});
  }
  float at(uint32_t, i64 unit, i64 stripe) const { return to_float(data[unit * stripes + stripe]); }
  SPARSECL_INLINE void prefetch(i64 unit, i64 stripe) const {
    __builtin_prefetch(data + unit * stripes + stripe);
  }
};

// Calls `body` with the stored weights or, if there are none, the seeded ones.
template <class Body>
void with_weights(const Layer& layer, const Buffer& weight, Body&& body) {
  if (!weight.present) return body(SeededWeights{layer.scale});
  with_float_type(weight, [&](auto element) { body(StoredWeights<decltype(element)>(layer, weight)); });
}

// The rows of a weight gradient: one for each unit or, when there is a list of units, for each of those.
struct GradientRows {
  GradientRows(const Layer& layer, const Buffer& rows)
      : count(rows.present ? rows.size : layer.units),
        listed(rows.present ? checked_indices(rows, count, layer.units) : nullptr) {}

  i64 unit(i64 row) const { return listed ? listed[row] : row; }

  const i64 count;
  const i64* const listed;
};

// Calls `body(first, last)` on each thread's own rows of `out`, zeroed: so sums need no atomics, and have one
// order.
template <class Body>
void share_gradient(const Layer& layer, const GradientRows& rows, i64 work, float* out, Body&& body) {
  const i64 total = work + rows.count * layer.stripes / 4;
  const i64 grain = std::max(kSynapsesPerThread * rows.count / (total + 1), kSumsPerThread / layer.stripes);
  parallel_for(rows.count, grain, [&](i64 first, i64 last) {
    std::fill(out + first * layer.stripes, out + last * layer.stripes, 0.f);
    body(first, last);
  });
}

}  // namespace sparsecl::wide
