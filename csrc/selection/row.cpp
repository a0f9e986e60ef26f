#include "row.h"

#include <cmath>

#include "words.h"

namespace sparsecl::selection {
namespace {

constexpr int kFew = 32, kFewer = 16;  // so few keys are ranked by comparing every pair

// For each of up to kSize keys, how many reach it.
template <int kSize>
struct Ranks {
  static constexpr int kVectors = kSize / kLanes;
  Ints own[kVectors], reached[kVectors] = {};

  SPARSECL_INLINE explicit Ranks(const Key* keys) {
    for (int v = 0; v < kVectors; v++) own[v] = load(keys + v * kLanes);
    Ints second_half[kVectors] = {};
#pragma GCC unroll 16
    for (int i = 0; i < kSize / 2; i++)
      for (int v = 0; v < kVectors; v++) {
        reached[v] = keys[i] >= own[v] ? reached[v] + 1 : reached[v];
        second_half[v] = keys[i + kSize / 2] >= own[v] ? second_half[v] + 1 : second_half[v];
      }
    for (int v = 0; v < kVectors; v++) reached[v] += second_half[v];
  }

  SPARSECL_INLINE Key kth_largest(int k) const {
    Ints best = splat(kBelowAll);
    for (int v = 0; v < kVectors; v++) best = reached[v] >= k ? maximum(best, own[v]) : best;
    return reduce(best, maximum<Ints>);
  }
};

// A larger sample narrows the bracket, and costs more to rank.
i64 sample_size(i64 count) { return count < 256 ? kFewer : count < 2048 ? kFew : count / 32; }

}  // namespace

Band sift(const Key* keys, i64 count, Bracket bracket, Key* out) {
  const Ints low = splat(bracket.low), high = splat(bracket.high);
  i64 inside = 0, below = 0, i = 0;
  for (; i < count; i += kLanes) {
    const Ints key = load(keys + i);
    const LaneBits under = greater_bits(high, key), chosen = under & greater_bits(key, low);
    store(out + inside, compress(chosen, key));
    inside += __builtin_popcount(chosen);
    below += __builtin_popcount(under);
  }
  pad_keys(out, inside);
  return {inside, i - below};
}

Bracket bracket_from(const Key* sample, i64 size, i64 count, i64 k, float deviations, Key* work) {
  const float share = float(k) / float(count + 1), expected = share * float(size + 1);
  const float margin = deviations * std::sqrt(expected * (1 - share)) + .5f;
  const i64 upper = std::min(i64(expected - margin + .5f), size);
  const i64 lower = std::max<i64>(i64(expected + margin + .5f), 1);
  const auto between = [&](auto kth) {
    return Bracket{lower > size ? kBelowAll : kth(lower), upper < 1 ? kAboveAll : kth(upper)};
  };
  if (size > kFew) return between([&](i64 rank) { return kth_largest(sample, size, rank, work); });
  const auto by_ranks = [&](const auto& ranks) {
    return between([&](i64 rank) { return ranks.kth_largest(rank); });
  };
  return size > kFewer ? by_ranks(Ranks<kFew>(sample)) : by_ranks(Ranks<kFewer>(sample));
}

Key kth_largest(const Key* keys, i64 count, i64 k, Key* work) {
  if (k == 1) {
    Ints largest = load(keys);
    for (i64 i = kLanes; i < count; i += kLanes) largest = maximum(largest, load(keys + i));
    return reduce(largest, maximum<Ints>);
  }
  if (count <= kFewer) return Ranks<kFewer>(keys).kth_largest(k);
  // A miss goes back to the keys that were sifted, so the rounds alternate between two arrays.
  Key *out = work, *other = work + work_room(count) / 2;
  for (; count > kFew; keys = out, std::swap(out, other)) {
    const i64 size = sample_size(count), stretch = count / size;
    for (i64 i = 0; i < size; i++) out[i] = keys[sample_position(i, stretch)];
    if (size > kFew) pad_keys(out, size);
    const Bracket bracket = bracket_from(out, size, count, k, size > kFew ? 2.f : 1.f, out + key_room(size));

    Band band = sift(keys, count, bracket, out);
    if (k <= band.above) {
      band = sift(keys, count, {bracket.high, kAboveAll}, out);
      if (k > band.inside) return bracket.high;
    } else if (k > band.above + band.inside) {
      band = sift(keys, count, {kBelowAll, bracket.low}, out);
      if (k <= band.above) return bracket.low;
    }
    count = band.inside, k -= band.above;
  }
  return Ranks<kFew>(keys).kth_largest(k);
}

i64 mark_from(const Key* keys, i64 count, Key threshold, uint32_t* words) {
  const Ints bound = splat(threshold - 1);
  i64 marked = 0;
  for (i64 w = 0; w < word_count(count); w++) {
    words[w] = word_of(keys + w * kWordBits, [=](Ints key) { return greater_bits(key, bound); });
    marked += __builtin_popcount(words[w]);
  }
  return marked;
}

i64 drop_ties(const Key* keys, i64 count, Key threshold, i64 excess, uint32_t* words) {
  const Ints bound = splat(threshold);
  for (i64 w = word_count(count) - 1; w >= 0 && excess > 0; w--) {
    const uint32_t ties =
        words[w] & ~word_of(keys + w * kWordBits, [=](Ints key) { return greater_bits(key, bound); });
    excess -= __builtin_popcount(ties);
    words[w] ^= excess < 0 ? without_lowest(ties, -excess) : ties;
  }
  return std::max<i64>(excess, 0);
}

void mark_row(const Key* keys, i64 count, i64 k, Key* work, uint32_t* words) {
  const Key threshold = k == 0 ? kAboveAll : k == count ? kBelowAll + 1 : kth_largest(keys, count, k, work);
  mark_to(keys, count, k, threshold, words);
}

void list_marked(const uint32_t* words, i64 count, i64* positions) {
  constexpr i64 kBatch = 64;  // words
  int32_t occupied[kBatch + kLanes], offsets[kBatch * kWordBits + kLanes];
  for (i64 first = 0; first < word_count(count); first += kBatch) {
    const i64 size = std::min(kBatch, word_count(count) - first);
    i64 visits = 0, found = 0;
    for (int w = 0; w < size; w += kLanes) {
      const LaneBits some = to_bits(load(words + first + w) != 0) & first_lanes(size - w);
      store(occupied + visits, compress(some, kLane + w));
      visits += __builtin_popcount(some);
    }
    for (i64 visit = 0; visit < visits; visit++) {
      const uint32_t word = words[first + occupied[visit]];
      const Ints start = kLane + occupied[visit] * kWordBits;
      for (int i = 0; i < kWordBits; i += kLanes) {
        store(offsets + found, compress(word >> i & kAllLanes, start + i));
        found += __builtin_popcount(word >> i & kAllLanes);
      }
    }
    for (i64 i = 0; i < found; i++) *positions++ = first * kWordBits + offsets[i];
  }
}

}  // namespace sparsecl::selection
