#include "global.h"

#include <cmath>
#include <numeric>

#include "exported.h"
#include "parallel.h"
#include "row.h"

namespace sparsecl::selection {
namespace {

constexpr i64 kChunk = 2048, kChunksPerThread = 16;

// A miss costs a copy of every key on one side of the bracket, so it is made very rare.
constexpr float kDeviations = 4;

class GlobalSelection {
 public:
  explicit GlobalSelection(const std::vector<Scores>& all) : all_(all) {
    for (const Scores& scores : all) {
      for (i64 begin = 0; begin < scores.size; begin += kChunk)
        chunks_.push_back({&scores, begin, std::min(kChunk, scores.size - begin)});
      size_ += scores.size;
    }
    parts_ = part_count(size_, kChunk * kChunksPerThread);
  }

  void mark(i64 k) {
    require(0 <= k && k <= size_, "k must be between 0 and the number of scores");
    const Key threshold = k == 0 ? kAboveAll : k == size_ ? kBelowAll + 1 : find_threshold(k);
    std::vector<i64> marked(chunks_.size()), ties(chunks_.size());
    for_each_chunk([&](i64, i64 c, const Key* keys) {
      uint32_t above[kChunk / kWordBits];
      marked[c] = mark_from(keys, chunks_[c].size, threshold, chunks_[c].words());
      ties[c] = k ? marked[c] - mark_from(keys, chunks_[c].size, threshold + 1, above) : 0;
    });

    // Ties beyond the k-th winner are dropped from the end.
    std::vector<std::pair<i64, i64>> drops;
    i64 excess = std::accumulate(marked.begin(), marked.end(), -k);
    for (i64 c = i64(chunks_.size()) - 1; c >= 0 && excess > 0; excess -= ties[c--])
      if (ties[c]) drops.emplace_back(c, std::min(ties[c], excess));
    parallel_for(drops.size(), kChunksPerThread, [&](i64 begin, i64 end) {
      alignas(64) Key keys[key_room(kChunk)];
      for (i64 i = begin; i < end; i++) {
        const Chunk& chunk = chunks_[drops[i].first];
        drop_ties(chunk.read(keys), chunk.size, threshold, drops[i].second, chunk.words());
      }
    });
  }

 private:
  struct Chunk {
    const Scores* scores;
    i64 begin, size;

    uint32_t* words() const { return scores->words + begin / kWordBits; }
    const Key* read(Key* keys) const {
      scores->write(begin, size, keys);
      pad_keys(keys, size);
      return keys;
    }
  };

  // Calls `visit(part, chunk's number, its keys)`.
  template <class Visit>
  void for_each_chunk(Visit visit) const {
    const i64 count = chunks_.size();
    parallel_parts(parts_, [&](i64 part) {
      alignas(64) Key keys[key_room(kChunk)];
      for (i64 c = count * part / parts_; c < count * (part + 1) / parts_; c++)
        visit(part, c, chunks_[c].read(keys));
    });
  }

  Bracket sample_bracket(i64 k) const {
    if (size_ <= kChunk) return {kBelowAll, kAboveAll};
    const i64 stretch = 6 * std::cbrt(size_), size = size_ / stretch;
    const Scratch<Key> sample(key_room(size)), work(work_room(size));
    const Scores* scores = all_.data();
    for (i64 i = 0, passed = 0; i < size; i++) {
      const i64 position = sample_position(i, stretch);
      while (position >= passed + scores->size) passed += scores++->size;
      scores->write(position - passed, 1, &sample[i]);
    }
    pad_keys(sample.data(), size);
    return bracket_from(sample.data(), size, size_, k, kDeviations, work.data());
  }

  // Leaves the keys inside the bracket in `found_`.
  Band gather(Bracket bracket) {
    found_.assign(parts_, {});
    for_each_chunk([&](i64 part, i64 c, const Key* keys) {
      alignas(64) Key inside[key_room(kChunk)];
      const Band band = sift(keys, chunks_[c].size, bracket, inside);
      found_[part].keys.insert(found_[part].keys.end(), inside, inside + band.inside);
      found_[part].above += band.above;
    });
    Band total{};
    for (const Found& each : found_) total.inside += each.keys.size(), total.above += each.above;
    return total;
  }

  i64 count_reaching(Key key) { return gather({key, key}).above; }

  Key find_threshold(i64 k) {
    const Bracket bracket = sample_bracket(k);
    Band band = gather(bracket);
    if (k <= band.above) {
      if (k > count_reaching(bracket.high + 1)) return bracket.high;
      band = gather({bracket.high, kAboveAll});
    } else if (k > band.above + band.inside) {
      if (k <= count_reaching(bracket.low)) return bracket.low;
      band = gather({kBelowAll, bracket.low});
    }
    const Scratch<Key> keys(key_room(band.inside)), work(work_room(band.inside));
    Key* end = keys.data();
    for (const Found& each : found_) end = std::copy(each.keys.begin(), each.keys.end(), end);
    pad_keys(keys.data(), band.inside);
    return kth_largest(keys.data(), band.inside, k - band.above, work.data());
  }

  struct alignas(64) Found {
    std::vector<Key> keys;
    i64 above = 0;
  };

  const std::vector<Scores>& all_;
  std::vector<Chunk> chunks_;
  std::vector<Found> found_;
  i64 size_ = 0, parts_;
};

void topk_mask(std::vector<Buffer> scores, i64 k, bool magnitude, std::vector<Buffer> masks) {
  require(scores.size() == masks.size(), "topk_mask needs one mask for each tensor of scores");
  std::vector<Scores> all;
  for (size_t t = 0; t < scores.size(); t++)
    with_float_type(scores[t], [&](auto element) {
      const i64 size = scores[t].size;
      const auto* x = scores[t].as<const decltype(element)>(size);
      const auto write = [=](i64 begin, i64 count, Key* keys) {
        if (!magnitude) return write_keys(x + begin, count, keys);
        for_each_vector(count, [=, from = x + begin](i64 i, i64 left) {
          store(keys + i, magnitude_keys(load(from + i, left)));
        });
      };
      all.push_back({size, write, masks[t].as<uint32_t>(word_count(size))});
    });
  mark_globally(all, k);
}

const Exported exported{"topk_mask", topk_mask};

}  // namespace

void mark_globally(const std::vector<Scores>& all, i64 k) { GlobalSelection(all).mark(k); }

}  // namespace sparsecl::selection
