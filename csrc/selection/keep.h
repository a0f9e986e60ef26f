// From a selection's bits to its output. ops/selection/reference.py defines the bits.
#pragma once

#include <mutex>
#include <vector>

#include "words.h"

namespace sparsecl::selection {

constexpr i64 kElementsPerThread = 1 << 14;

// A tensor in which the n elements of the middle dimension compete.
struct Shape {
  i64 outer, n, inner;

  i64 size() const { return outer * n * inner; }
  i64 words() const { return outer * word_count(n) * inner; }
};

// One thread's count of positive outputs, for each of `units` that hold `run` elements of every sample.
class Tally {
 public:
  struct Totals {
    i64 *counts, units, run;
    std::mutex lock;
  };

  explicit Tally(Totals& totals) : totals_(totals), by_element_(totals.run < 4 * kLanes) {
    if (!totals.counts) return;
    by_element_ ? elements_.resize(key_room(totals.units * totals.run)) : runs_.resize(totals.units);
  }

  // For `count` outputs from position `begin` of a sample.
  template <class T>
  SPARSECL_INLINE void add(const T* out, i64 begin, i64 count) {
    if (!totals_.counts) return;
    const i64 run = totals_.run;
    if (by_element_)
      return for_each_vector(count, [=, to = elements_.data() + begin](i64 i, i64 left) {
        store(to + i, load(to + i) - (Words)(load(out + i, left) > 0));
      });
    for (i64 unit = begin / run, done = 0; done < count; unit++) {
      const i64 end = std::min(count, (unit + 1) * run - begin);
      Ints positive = {};
      for_each_vector(end - done, [&](i64 i, i64 left) { positive -= load(out + done + i, left) > 0; });
      runs_[unit] += sum_lanes(positive);
      done = end;
    }
  }

  ~Tally() {
    if (!totals_.counts) return;
    const std::lock_guard<std::mutex> held(totals_.lock);
    const i64 units = totals_.units, run = totals_.run;
    i64* counts = totals_.counts;
    for (i64 i = 0; i < (by_element_ ? run : 1); i++)
      for (i64 unit = 0; unit < units; unit++)
        counts[unit] += by_element_ ? elements_[unit * run + i] : runs_[unit];
  }

 private:
  Totals& totals_;
  const bool by_element_;
  std::vector<uint32_t> elements_;
  std::vector<i64> runs_;
};

// `out` is `x` where a bit is set. With kRelu, the bits of elements that are at most 0 are cleared first.
// Whole words are read and written as far as `room` elements, for the next row to overwrite.
template <bool kRelu, class T>
SPARSECL_INLINE void keep_row(const T* x, uint32_t* words, i64 count, i64 room, T* out) {
  const auto keep_word = [=](i64 w, const T* from, T* to) {
    uint32_t word = words[w];
    if (kRelu) words[w] = word &= word_of(from, [](Floats v) { return exceeding(v, Floats{}); });
    copy_marked(from, word, to);
  };
  const i64 whole = size_t(std::min(count + kWordBits - 1, room)) / kWordBits,
            rest = count - whole * kWordBits;
  for (i64 w = 0; w < whole; w++) {
    // A word of losers is not fetched: the first stands in for it, by a conditional move.
    const bool some = __builtin_expect_with_probability(words[w] != 0, 1, .5);
    keep_word(w, some ? x + w * kWordBits : x, out + w * kWordBits);
  }
  if (__builtin_expect(rest > 0, 0)) {
    T last[kWordBits] = {};
    std::copy_n(x + count - rest, rest, last);
    keep_word(whole, last, last);
    std::copy_n(last, rest, out + count - rest);
  }
}

// The same for a whole tensor, among threads. Only `relu` changes the words.
template <class T>
void keep_all(Shape shape, const T* x, uint32_t* words, bool relu, T* out, Tally::Totals& totals);

}  // namespace sparsecl::selection
