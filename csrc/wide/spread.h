// Sends a sample's winners along their synapses. All of them visit one block of stripes before the next, so
// that the outputs that they hit at random stay in cache.
#pragma once

#include "layer.h"

namespace sparsecl::wide {

constexpr i64 kAhead = 8;       // winners between a prefetch and its use
constexpr i64 kFewStripes = 4;  // which are followed one by one, since they would leave a vector nearly empty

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

// One sample's winners at a time.
class Firings {
 public:
  explicit Firings(i64 k) : all_(k + kAhead) {}

  // Takes the wanted ones among the places from `begin` to `end`.
  template <class UnitAt, class IsWanted>
  void take(const Layer& layer, i64 begin, i64 end, UnitAt unit_at, IsWanted is_wanted) {
    Firing* const all = all_.data();
    i64 count = 0;
    for (i64 place = begin; place < end; place++) all[count].place = place, count += is_wanted(place);
    for (i64 i = 0; i < count; i++) all[i].unit = layer.unit(unit_at(all[i].place));
    if (count && layer.stripes > kFewStripes) std::fill_n(all + count, kAhead, all[count - 1]);
    count_ = count;
  }

  // Those whose value is not zero.
  void take_active(const Layer& layer, i64 begin, i64 end, const i64* units, const float* values) {
    take(
        layer, begin, end, [=](i64 place) { return units[place]; },
        [=](i64 place) { return values[place] != 0; });
  }

  bool empty() const { return !count_; }

  // Calls `body(firing, one that comes later)`. With few stripes, the second is not to be read.
  template <class Body>
  SPARSECL_INLINE void visit(Body&& body) const {
    for (const Firing *firing = all_.data(), *end = firing + count_; firing < end; firing++)
      body(*firing, firing[kAhead]);
  }

 private:
  Scratch<Firing> all_;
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
  if (layer.stripes <= kFewStripes)
    return firings.visit([&](const Firing& firing, const Firing&) {
      const float value = values[firing.place];
      for (i64 stripe = first; stripe < last; stripe++) {
        const Synapse synapse = layer.synapse(firing.unit, stripe);
        add(synapse.target, synapse.if_kept(value * weights.at(synapse.word, firing.unit.index, stripe)));
      }
    });
  Queue queue;
  i64 length = 0;
  firings.visit([&](const Firing& firing, const Firing& later) {
    const Unit unit = firing.unit;
    const float value = values[firing.place];
    layer.prefetch_mask(later.unit.index, first);
    for (i64 stripe = first; stripe < last; stripe += kLanes) {
      weights.prefetch(later.unit.index, stripe);
      const Words words = layer.words(unit, stripe);
      length = queue.push(length, layer.kept(unit.index, stripe), layer.targets(words, stripe),
                          weights.times(value, words, unit.index, stripe));
      if (length >= Queue::kRoom) queue.drain(std::exchange(length, 0), add);
    }
  });
  queue.drain(length, add);
}

}  // namespace sparsecl::wide
