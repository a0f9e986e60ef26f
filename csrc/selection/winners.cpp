// k-winners over a tensor seen as (outer, n, inner). ops/selection/reference.py defines the bits.
#include <mutex>

#include "exported.h"
#include "global.h"
#include "selector.h"

namespace sparsecl::selection {
namespace {

constexpr i64 kElementsPerThread = 1 << 13;
constexpr i64 kPiece = 4096;  // elements of a long row that are finished at a time

struct Shape {
  i64 outer, n, inner;

  i64 size() const { return outer * n * inner; }
  i64 words() const { return outer * word_count(n) * inner; }
};

// The values that are ranked.
template <class T>
struct Ranking {
  Shape shape;
  const T* x;
  const float* boost;
  bool boost_each;  // a factor for each element, and not for each `run` of competitors
  i64 run;

  Ranking(Shape shape, Buffer values, Buffer factors, i64 k)
      : shape(shape),
        x(values.as<const T>(shape.size())),
        boost(factors.as_optional<const float>(factors.size)),
        boost_each(factors.size == shape.size()),
        run(!factors.size || boost_each ? 1 : shape.n / factors.size) {
    require(!factors.present || boost_each || run * factors.size == shape.n,
            "the factors must divide the competitors");
    require(0 <= k && k <= shape.n, "k must be between 0 and the number of competitors");
  }

  // Where `inner` is 1.
  SPARSECL_INLINE void write_row(i64 row, i64 begin, i64 count, Key* keys) const {
    const i64 first = row * shape.n + begin;
    if (run == 1)
      return write_keys(x + first, boost ? boost + (boost_each ? first : begin) : nullptr, count, keys);
    for (i64 unit = begin / run, done = 0; done < count; unit++) {
      const i64 end = std::min(count, (unit + 1) * run - begin);
      for_each_vector(end - done,
                      [from = x + first + done, to = keys + done, factor = boost[unit]](i64 i, i64 left) {
                        store(to + i, value_keys(load(from + i, left) * factor));
                      });
      done = end;
    }
  }

  // Competitor j, which is element `at`, in `lanes` contests side by side.
  SPARSECL_INLINE Ints lane_keys(i64 at, i64 j, i64 lanes) const {
    const Floats v = load(x + at, lanes);
    if (!boost) return value_keys(v);
    return value_keys(v * (boost_each ? load(boost + at, lanes) : splat(boost[run == 1 ? j : j / run])));
  }
};

// One thread's count of positive outputs, for each of `units` that hold `run` elements of every sample.
class Tally {
 public:
  struct Totals {
    i64 *counts, units, run;
    std::mutex lock;
  };

  explicit Tally(Totals& totals) : totals_(totals), singles_(totals.run == 1 ? key_room(totals.units) : 0) {
    if (totals.run > 1) runs_.resize(totals.units);
  }

  // For `count` outputs from position `begin` of a sample.
  template <class T>
  SPARSECL_INLINE void add(const T* out, i64 begin, i64 count) {
    if (!totals_.counts) return;
    const i64 run = totals_.run;
    if (run == 1)
      return for_each_vector(count, [=, to = singles_.data() + begin](i64 i, i64 left) {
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
    for (i64 unit = 0; unit < totals_.units; unit++)
      totals_.counts[unit] += totals_.run == 1 ? singles_[unit] : runs_[unit];
  }

 private:
  Totals& totals_;
  std::vector<uint32_t> singles_;
  std::vector<i64> runs_;
};

// `out` is `x` where the bit is set. With kRelu, the bits of elements that are at most 0 are cleared first.
template <bool kRelu, class T>
SPARSECL_INLINE void keep_row(const T* x, uint32_t* words, i64 count, T* out) {
  const auto keep_word = [=](i64 first, i64 size) {
    uint32_t word = words[first / kWordBits];
#pragma GCC unroll 8
    for (int i = 0; i < kWordBits; i += kLanes) {
      if (i >= size) break;
      const Floats v = load(x + first + i, size - i);
      if (kRelu) word &= ~(to_bits(v <= 0) << i);
      store(out + first + i, select(word >> i, v, Floats{}), size - i);
    }
    if (kRelu) words[first / kWordBits] = word;
  };
  i64 first = 0;
  for (; first + kWordBits <= count; first += kWordBits) keep_word(first, kWordBits);
  if (first < count) keep_word(first, count - first);
}

// The same for one competitor, which has `bit` in each of `count` contests.
template <bool kRelu, class T>
SPARSECL_INLINE void keep_across(const T* x, uint32_t* words, uint32_t bit, i64 count, T* out) {
  for_each_vector(count, [=](i64 i, i64 left) {
    const Floats v = load(x + i, left);
    Words word = load(words + i, left);
    if (kRelu) store(words + i, word = v <= 0 ? word & ~bit : word, left);
    store(out + i, (word & bit) != 0 ? v : Floats{}, left);
  });
}

template <class T>
void keep_all(Shape shape, const T* x, uint32_t* words, bool relu, T* out, Tally::Totals& totals) {
  const i64 n = shape.n, inner = shape.inner, row_words = word_count(n);
  if (inner == 1) {
    const i64 pieces = ceil_div(n, kPiece);
    return parallel_for(
        shape.outer * pieces, 4 * kElementsPerThread / std::min(n, kPiece), [&](i64 begin, i64 end) {
          Tally tally(totals);
          for (i64 task = begin, row = begin / pieces, first = begin % pieces * kPiece; task < end; task++) {
            const i64 at = row * n + first, count = std::min(kPiece, n - first);
            uint32_t* own = words + row * row_words + first / kWordBits;
            relu ? keep_row<true>(x + at, own, count, out + at)
                 : keep_row<false>(x + at, own, count, out + at);
            tally.add(out + at, first, count);
            if ((first += kPiece) >= n) row++, first = 0;
          }
        });
  }
  const i64 pieces = ceil_div(inner, kPiece),
            task_size = std::min<i64>(n, kWordBits) * std::min(inner, kPiece);
  parallel_for(shape.outer * row_words * pieces, 4 * kElementsPerThread / task_size, [&](i64 begin, i64 end) {
    Tally tally(totals);
    for (i64 task = begin; task < end; task++) {
      const i64 word = task / pieces, first = task % pieces * kPiece, count = std::min(kPiece, inner - first);
      const i64 sample = word / row_words, top = word % row_words * kWordBits;
      uint32_t* own = words + word * inner + first;
      for (i64 j = top; j < std::min(n, top + kWordBits); j++) {
        const i64 at = (sample * n + j) * inner + first;
        const uint32_t bit = 1u << (j - top);
        relu ? keep_across<true>(x + at, own, bit, count, out + at)
             : keep_across<false>(x + at, own, bit, count, out + at);
        tally.add(out + at, j * inner + first, count);
      }
    }
  });
}

// Rows whose keys would spill from a core's cache, or that are too few to share out, go one at a time.
bool rows_are_long(Shape shape) {
  constexpr i64 kLong = 1 << 16, kVeryLong = 1 << 18;
  return shape.n >= (shape.outer < thread_count() ? kLong : kVeryLong);
}

template <class T>
void mark_long_row(const Ranking<T>& ranking, i64 row, i64 k, uint32_t* words) {
  const auto write = [&](i64 begin, i64 count, Key* keys) { ranking.write_row(row, begin, count, keys); };
  mark_globally({{ranking.shape.n, write, words}}, k);
}

// Calls `finish(row, its words)` on rows [begin, end), each while it is still in the cache.
template <class T, class Finish>
void mark_rows(const Ranking<T> ranking, i64 begin, i64 end, i64 k, Finish finish) {
  const i64 n = ranking.shape.n;
  Selector selector(n, k);
  const i64 together = selector.rows_together();
  const Scratch<uint32_t> words(together * word_count(n));
  for (i64 first = begin; first < end; first += together) {
    const i64 rows = std::min(together, end - first);
    const auto write = [&](i64 row, i64 from, i64 count, Key* keys) {
      ranking.write_row(first + row, from, count, keys);
    };
    selector.mark_rows(rows, write, words.data());
    for (i64 row = 0; row < rows; row++) finish(first + row, &words[row * word_count(n)]);
  }
}

template <class T>
void mark_side_by_side(const Ranking<T>& shared, i64 k, uint32_t* words) {
  const i64 n = shared.shape.n, inner = shared.shape.inner, strips = ceil_div(inner, kLanes);
  require(n < i64(1) << 31, "k_winners along a dimension other than the last takes fewer than 2^31 units");
  parallel_for(shared.shape.outer * strips, kElementsPerThread / (n * kLanes), [&](i64 begin, i64 end) {
    const Ranking<T> ranking = shared;
    Selector selector(n, k);
    for (i64 task = begin; task < end; task++) {
      const i64 sample = task / strips, first = task % strips * kLanes;
      const i64 lanes = std::min<i64>(kLanes, inner - first), at = sample * n * inner + first;
      const auto keys_at = [&](i64 j) { return ranking.lane_keys(at + j * inner, j, lanes); };
      selector.mark_lanes(lanes, keys_at, words + sample * word_count(n) * inner + first, inner);
    }
  });
}

// `counts` is empty, or has one element for each equal run of the competitors.
void k_winners(Buffer x, Buffer boost, i64 k, i64 outer, i64 n, i64 inner, bool relu, Buffer out, Buffer bits,
               Buffer counts) {
  const Shape shape{outer, n, inner};
  const i64 units = counts.size;
  Tally::Totals totals{units ? counts.as<i64>(units) : nullptr, units, units ? n / units * inner : 0, {}};
  require(!units || (n % units == 0 && outer < i64(1) << 32), "wins are counted over fewer than 2^32 rows");
  std::fill_n(totals.counts, units, 0);
  if (!shape.size()) return;

  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    const Ranking<T> ranking(shape, x, boost, k);
    T* y = out.as<T>(shape.size());
    uint32_t* words = bits.as<uint32_t>(shape.words());
    if (inner > 1) {
      mark_side_by_side(ranking, k, words);
      return keep_all(shape, ranking.x, words, relu, y, totals);
    }
    if (rows_are_long(shape)) {
      for (i64 row = 0; row < outer; row++) mark_long_row(ranking, row, k, words + row * word_count(n));
      return keep_all(shape, ranking.x, words, relu, y, totals);
    }
    parallel_for(outer, kElementsPerThread / n, [&](i64 begin, i64 end) {
      Tally tally(totals);
      mark_rows(ranking, begin, end, k, [=, &tally, from = ranking.x](i64 row, uint32_t* marked) {
        const i64 at = row * n;
        relu ? keep_row<true>(from + at, marked, n, y + at) : keep_row<false>(from + at, marked, n, y + at);
        for (i64 w = 0; w < word_count(n); w++) words[row * word_count(n) + w] = marked[w];
        tally.add(y + at, 0, n);
      });
    });
  });
}

void keep_winners(Buffer x, Buffer bits, i64 outer, i64 n, i64 inner, Buffer out) {
  const Shape shape{outer, n, inner};
  if (!shape.size()) return;
  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    Tally::Totals none{};
    keep_all(shape, x.as<const T>(shape.size()), bits.as<uint32_t>(shape.words()), false,
             out.as<T>(shape.size()), none);
  });
}

void select_winners(Buffer x, Buffer boost, i64 k, i64 n, bool relu, Buffer values, Buffer indices) {
  if (!values.size) return;
  require(n > 0, "k must be between 0 and the number of competitors");
  const Shape shape{x.size / n, n, 1};
  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    const Ranking<T> ranking(shape, x, boost, k);
    T* chosen = values.as<T>(shape.outer * k);
    i64* positions = indices.as<i64>(shape.outer * k);
    const auto list = [=, from = ranking.x](i64 row, const uint32_t* marked) {
      list_marked(marked, n, k, positions + row * k);
      for (i64 i = row * k; i < (row + 1) * k; i++) chosen[i] = from[row * n + positions[i]];
      if (!relu) return;
      for_each_vector(k, [own = chosen + row * k](i64 i, i64 left) {
        const Floats v = load(own + i, left);
        store(own + i, v <= 0 ? Floats{} : v, left);
      });
    };
    if (!rows_are_long(shape))
      return parallel_for(shape.outer, kElementsPerThread / n,
                          [&](i64 begin, i64 end) { mark_rows(ranking, begin, end, k, list); });
    const Scratch<uint32_t> words(word_count(n));
    for (i64 row = 0; row < shape.outer; row++) {
      mark_long_row(ranking, row, k, words.data());
      list(row, words.data());
    }
  });
}

const Exported exported[] = {
    {"k_winners", k_winners},
    {"keep_winners", keep_winners},
    {"select_winners", select_winners},
};

}  // namespace
}  // namespace sparsecl::selection
