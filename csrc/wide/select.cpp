// The wide product's k largest outputs, picked from each block while it is in cache. No whole row is held,
// and where synapses are few, outputs that none reaches cost almost nothing.
#include <mutex>

#include "exported.h"
#include "selection/row.h"
#include "spread.h"

namespace sparsecl::wide {
namespace {

using namespace selection;

// The k largest positive (or NaN) outputs so far, among others that have not been weeded out yet.
class RunningTopK {
 public:
  explicit RunningTopK(i64 k)
      : k_(k),
        most_(3 * k + 256),
        keys_(key_room(most_ + kLanes)),
        outputs_(key_room(most_ + kLanes)),
        work_(work_room(most_ + kLanes)),
        marks_(word_count(most_ + kLanes)) {}

  void clear() { count_ = 0, threshold_ = 0; }

  // Offers a vector of outputs. They come in ascending order, so one that ties with the threshold has lost.
  SPARSECL_INLINE void offer(Floats values, i64 first) {
    const Ints keys = value_keys(values);
    const LaneBits ahead = greater_bits(keys, splat(threshold_));
    if (ahead && (count_ = append(count_, ahead, keys, uint32_t(first) + (Words)kLane)) >= most_) weed();
  }

  // Writes the winners, unless there are fewer than k.
  template <class T>
  bool finish(T* values, i64* indices) {
    if (count_ < k_) return false;
    weed();
    std::copy_n(outputs_.data(), k_, indices);
    for_each_vector(k_, [&](i64 i, i64 left) {
      const Floats value = (Floats)load(&keys_[i]);  // a positive float's key is its bits
      store(values + i, value == value ? value : splat(__builtin_nanf("")), left);
    });
    return true;
  }

 private:
  SPARSECL_INLINE i64 append(i64 at, LaneBits lanes, Ints keys, Words outputs) {
    store(&keys_[at], compress(lanes, keys)), store(&outputs_[at], compress(lanes, outputs));
    return at + __builtin_popcount(lanes);
  }

  void weed() {
    pad_keys(keys_.data(), count_);
    threshold_ = kth_largest(keys_.data(), count_, k_, work_.data());
    mark_to(keys_.data(), count_, k_, threshold_, marks_.data());
    for (i64 i = 0, kept = 0; i < count_; i += kLanes)
      kept = append(kept, marks_[i / kWordBits] >> i % kWordBits & kAllLanes, load(&keys_[i]),
                    load(&outputs_[i]));
    count_ = k_;
  }

  const i64 k_, most_;
  const Scratch<Key> keys_;
  const Scratch<uint32_t> outputs_;
  const Scratch<Key> work_;
  const Scratch<uint32_t> marks_;
  i64 count_ = 0;
  Key threshold_ = 0;
};

// The sums of one block's outputs. A sparse block tracks which vectors of them were reached, and neither
// clears nor reads the others.
class Block {
 public:
  Block(i64 most, bool sparse)
      : sparse_(sparse), sums_(ceil_div(most, kLanes)), reached_(ceil_div(most, kLanes * 64)) {}

  // `spread(add)` must call `add(output, term)` for outputs from `start` to `stop`. Then this calls
  // `take(sums, first output)` on vectors of them, in order. Those that it leaves out are zero.
  template <class Spread, class Take>
  SPARSECL_INLINE void sum(i64 start, i64 stop, Spread spread, Take take) const {
    const i64 vectors = ceil_div(stop - start, kLanes), words = ceil_div(vectors, 64);
    Floats* const sums = sums_.data();
    float* const lanes = reinterpret_cast<float*>(sums);
    uint64_t* const reached = reached_.data();
    if (!sparse_) {
      std::memset(sums, 0, vectors * sizeof(Floats));
      spread([=](i64 output, float term) { lanes[output - start] += term; });
      for (i64 v = 0; v < vectors; v++) take(sums[v], start + v * kLanes);
      return;
    }
    std::fill_n(reached, words, 0);
    spread([=](i64 output, float term) {
      const uint64_t place = output - start, v = place / kLanes, bit = uint64_t(1) << v % 64;
      const Floats before = reached[v / 64] & bit ? sums[v] : Floats{};
      sums[v] = select(1u << place % kLanes, before + term, before);
      reached[v / 64] |= bit;
    });
    for (i64 word = 0; word < words; word++)
      for (uint64_t bits = reached[word]; bits; bits &= bits - 1) {
        const i64 v = word * 64 + __builtin_ctzll(bits);
        take(sums[v], start + v * kLanes);
      }
  }

 private:
  const bool sparse_;
  const Scratch<Floats> sums_;
  const Scratch<uint64_t> reached_;
};

// Outputs rank as they would be stored.
template <class T>
SPARSECL_INLINE Floats rounded(Floats v) {
  if constexpr (std::is_same_v<T, float>)
    return v;
  else
    return decode(encode(v, T{}), T{});
}

// Returns the samples that have fewer than k positive outputs, whose winners are left unwritten.
std::vector<i64> wide_select(Buffer values, Buffer indices, Buffer weight, Buffer mask, Buffer seed,
                             Sizes sizes, i64 batch, i64 active, i64 k, Buffer chosen, Buffer positions) {
  constexpr i64 kOutputsPerSparseSynapse = 48;
  const Layer layer(sizes, seed, mask);
  require(0 < k && k <= layer.width(), "k must be between 1 and the number of outputs");
  const i64* unit = checked_indices(indices, batch * active, layer.units);
  const float* value = values.as<const float>(batch * active);
  i64* winners = positions.as<i64>(batch * k);
  const i64 synapses = active * layer.stripes, step = std::min(block_stripes(layer), layer.stripes);
  std::vector<i64> short_rows;
  std::mutex short_rows_lock;
  with_float_type(chosen, [&](auto element) {
    using T = decltype(element);
    T* out = chosen.as<T>(batch * k);
    const auto run = [&](auto weights) {
      parallel_for(batch, kSynapsesPerThread / (4 * synapses + 1), [&](i64 begin, i64 end) {
        const Block block(layer.start(step) + 1, synapses * kOutputsPerSparseSynapse < layer.width());
        Firings firings(active);
        RunningTopK top(k);
        for (i64 row = begin; row < end; row++) {
          firings.take_active(layer, row * active, (row + 1) * active, unit, value);
          top.clear();
          for (i64 first = 0; first < layer.stripes; first += step) {
            const i64 last = std::min(first + step, layer.stripes);
            block.sum(
                layer.start(first), layer.start(last),
                [&](auto add) { spread_block(layer, weights, firings, value, first, last, add); },
                [&](Floats sums, i64 output) { top.offer(rounded<T>(sums), output); });
          }
          if (top.finish(out + row * k, winners + row * k)) continue;
          const std::lock_guard lock(short_rows_lock);
          short_rows.push_back(row);
        }
      });
    };
    if (!weight.present) return run(SeededWeights{layer.scale});
    run(StoredWeights<T>(layer, weight));
  });
  return short_rows;
}

const Exported exported{"wide_select", wide_select};

}  // namespace
}  // namespace sparsecl::wide
