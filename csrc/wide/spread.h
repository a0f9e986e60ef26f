// Sends a sample's winners along their synapses. All of them visit one block of stripes before the next, so
// that the outputs that they hit at random stay in cache.
#pragma once

#include "layer.h"

namespace sparsecl::wide {

constexpr i64 kAhead = 8;  // winners between a prefetch and its use
// So few would leave a vector of stripes nearly empty, and the lanes go to winners instead.
constexpr i64 kFewStripes = kLanes == 16 ? 7 : 4;

// How many stripes make a block. Its outputs fit the cache, unless that left too short a run of each row.
inline i64 block_stripes(const Layer& layer) {
  constexpr i64 kOutputs = 32 << 10, kShortestRun = 64;
  return std::max(kOutputs * layer.stripes / layer.width() / kLanes * kLanes, kShortestRun);
}

// An input unit that fires, and its place among its sample's.
struct Firing {
  Unit unit;
  i64 place;
};

// A vector of firings. Lanes from `count` on repeat the last, and keep no synapse.
struct Bundle {
  Keyed<Words> keys;
  const uint32_t* units;
  const i64* places;
  i64 count;
  Words synapses;  // a bit for each that exists

  SPARSECL_INLINE LaneBits kept(i64 stripe) const {
    return to_bits((Ints)(synapses << int(31 - stripe)) < 0);
  }
  SPARSECL_INLINE Floats pick(const float* values) const {
    return from_each<Floats>([&](int lane) { return values[places[lane]]; });
  }
};

// One sample's winners at a time.
class Firings {
 public:
  explicit Firings(i64 k) : room_(k + kPadding), places_(room_), words_(3 * room_) {}

  // Takes the wanted ones among the places from `begin` to `end`.
  template <class UnitAt, class IsWanted>
  void take(const Layer& layer, i64 begin, i64 end, UnitAt unit_at, IsWanted is_wanted) {
    i64* const places = places_.data();
    uint32_t* const units = words_.data();
    i64 count = 0;
    for (i64 place = begin; place < end; place++) {
      places[count] = place, units[count] = unit_at(place);
      count += is_wanted(place);
    }
    count_ = count;
    if (!count) return;
    std::fill_n(places + count, kPadding, i64(places[count - 1]));
    std::fill_n(units + count, kPadding, uint32_t(units[count - 1]));
    for (i64 i = 0; i < count; i += kLanes) {
      const Keyed<Words> keys = layer.keyed(load(units + i));
      store(units + room_ + i, keys.first), store(units + 2 * room_ + i, keys.second);
    }
  }

  // Those whose value is not zero.
  void take_active(const Layer& layer, i64 begin, i64 end, const i64* units, const float* values) {
    take(
        layer, begin, end, [=](i64 place) { return units[place]; },
        [=](i64 place) { return values[place] != 0; });
  }

  bool empty() const { return !count_; }

  // Calls `body(firing, one that comes later)`. The second has no keys.
  template <class Body>
  SPARSECL_INLINE void visit(Body&& body) const {
    const i64* const places = places_.data();
    const uint32_t *const units = words_.data(), *const firsts = units + room_,
                          *const seconds = firsts + room_;
    for (i64 i = 0, count = count_; i < count; i++)
      body(Firing{{units[i], firsts[i], seconds[i]}, places[i]},
           Firing{{units[i + kAhead], 0, 0}, places[i + kAhead]});
  }

  // For a layer with few stripes.
  template <class Body>
  SPARSECL_INLINE void visit_bundles(const Layer& layer, Body&& body) const {
    for (i64 i = 0; i < count_; i += kLanes) {
      const uint32_t* const units = &words_[i];
      const Words synapses = from_each<Words>([&](int lane) { return layer.kept(units[lane], 0); });
      body(Bundle{{load(units), load(units + room_), load(units + 2 * room_)},
                  units,
                  &places_[i],
                  std::min<i64>(count_ - i, kLanes),
                  select(first_lanes(count_ - i), synapses, Words{})});
    }
  }

 private:
  static constexpr i64 kPadding = std::max<i64>(kAhead, kLanes);
  const i64 room_;
  const Scratch<i64> places_;
  const Scratch<uint32_t> words_;  // the units, then each of their keys
  i64 count_ = 0;
};

// Terms on their way to their outputs. Adding them one at a time from a short queue beats a vector scatter.
class Queue {
 public:
  static constexpr i64 kRoom = 256;

  // Returns the new length.
  SPARSECL_INLINE i64 push(i64 length, LaneBits kept, Words targets, Floats terms) {
    if (kept != kAllLanes) targets = compress(kept, targets), terms = compress(kept, terms);
    store(targets_ + length, targets), store(terms_ + length, terms);
    return length + __builtin_popcount(kept);
  }

  template <class Add>
  SPARSECL_INLINE void drain(i64 length, Add add) const {
#pragma GCC unroll 8
    for (i64 i = 0; i < length; i++) add(targets_[i], terms_[i]);
  }

 private:
  alignas(64) uint32_t targets_[kRoom + kLanes];
  alignas(64) float terms_[kRoom + kLanes];
};

// Calls `add(output, term)` for the synapses in the stripes from `first` to `last`.
template <class Weights, class Add>
void spread_block(const Layer& layer, const Weights weights, const Firings& firings, const float* values,
                  i64 first, i64 last, const Add add) {
  Queue queue;
  i64 length = 0;
  const auto push = [&](LaneBits kept, Words targets, Floats terms) __attribute__((always_inline)) {
    length = queue.push(length, kept, targets, terms);
    if (length >= Queue::kRoom) queue.drain(std::exchange(length, 0), add);
  };
  if (layer.stripes <= kFewStripes) {
    firings.visit_bundles(layer, [&](const Bundle& bundle) {
      const Floats factors = bundle.pick(values);
      for (i64 stripe = first; stripe < last; stripe++) {
        const Words words = bundle.keys.words(layer.key(stripe));
        push(bundle.kept(stripe), layer.targets_within(words, stripe),
             factors * weights.of_units(words, bundle.units, stripe));
      }
    });
    return queue.drain(length, add);
  }
  firings.visit([&](const Firing& firing, const Firing& later) {
    const Unit unit = firing.unit;
    const float value = values[firing.place];
    layer.prefetch_mask(later.unit.index, first);
    for (i64 stripe = first; stripe < last; stripe += kLanes) {
      weights.prefetch(later.unit.index, stripe);
      const Words words = layer.words(unit, stripe);
      push(layer.kept(unit.index, stripe), layer.targets(words, stripe),
           weights.times(value, words, unit.index, stripe));
    }
  });
  queue.drain(length, add);
}

}  // namespace sparsecl::wide
