// The values that are ranked, as the rows or lanes that a selector takes.
#pragma once

#include "keep.h"
#include "selector.h"

namespace sparsecl::selection {

template <class T>
class Ranking {
 public:
  const Shape shape;
  const T* const x;

  Ranking(Shape shape, Buffer values, Buffer factors, i64 k)
      : shape(shape),
        x(values.as<const T>(shape.size())),
        k_(k),
        boost_(factors.as_optional<const float>(factors.size)),
        boost_each_(factors.size == shape.size()),
        run_(!factors.size || boost_each_ ? 1 : shape.n / factors.size) {
    require(!factors.present || boost_each_ || run_ * factors.size == shape.n,
            "the factors must divide the competitors");
    require(0 <= k && k <= shape.n, "k must be between 0 and the number of competitors");
  }

  // Where `inner` is 1. Calls `finish(first row, rows, selector)` on rows [begin, end), while they are still
  // in cache.
  template <class Finish>
  void mark_rows(i64 begin, i64 end, Finish finish) const {
    const i64 n = shape.n;
    Selector selector(n, k_);
    Room<float> boosted;
    for (i64 first = begin, together = selector.rows_together(); first < end; first += together) {
      const i64 rows = std::min(together, end - first);
      if (boost_) {
        float* ranks = boosted.of(rows * n);
        for (i64 row = 0; row < rows; row++) boost_row(first + row, ranks + row * n);
        selector.mark_rows(ranks, n, rows);
      } else {
        selector.mark_rows(x + first * n, n, rows);
      }
      finish(first, rows, selector);
    }
  }

  // Where `inner` is more than 1, among threads.
  void mark_side_by_side(uint32_t* words) const {
    const i64 n = shape.n;
    if (3 * shape.inner < kLanes + 3)  // beyond that, a transposition is quicker
      return parallel_for(shape.outer, kElementsPerThread / (n * shape.inner),
                          [&](i64 begin, i64 end) { mark_interleaved(begin, end, words); });
    parallel_for(shape.outer * ceil_div(shape.inner, kLanes), kElementsPerThread / (n * kLanes),
                 [&](i64 begin, i64 end) { mark_strips(begin, end, words); });
  }

 private:
  void boost_row(i64 row, float* ranks) const {
    const i64 n = shape.n, run = run_;
    const T* from = x + row * n;
    const float* factors = boost_ + (boost_each_ ? row * n : 0);
    const auto multiply = [=](i64 begin, i64 end) {
      if (run == 1)
        return cover_with_vectors(end - begin, [=](i64 i, i64 left) {
          store(ranks + begin + i, load(from + begin + i, left) * load(factors + begin + i, left), left);
        });
      for (i64 unit = begin; unit < end; unit++)
        cover_with_vectors(run, [=, at = unit * run, factor = factors[unit]](i64 i, i64 left) {
          store(ranks + at + i, load(from + at + i, left) * factor, left);
        });
    };
    const i64 units = run == 1 ? n : n / run;
    n < kLongRow ? multiply(0, units) : parallel_for(units, kElementsPerThread / run, multiply);
  }

  // Competitor j of up to kLanes segments, from element `at` on, with `left` elements to the tensor's end.
  SPARSECL_INLINE Floats lane_ranks(i64 at, i64 left, i64 j) const {
    const Floats v = load(x + at, left);
    if (!boost_) return v;
    return v * (boost_each_ ? load(boost_ + at, left) : splat(boost_[run_ == 1 ? j : j / run_]));
  }

  // Marks `count` rows of ranks. Word w of row r goes to `words(r)[w * inner]`.
  template <class WordsOf>
  void mark_turned(Selector& selector, const float* ranks, i64 count, WordsOf words) const {
    const i64 inner = shape.inner, row_words = word_count(shape.n);
    for (i64 first = 0, together = selector.rows_together(); first < count; first += together) {
      const i64 rows = std::min(together, count - first);
      selector.mark_rows(ranks + first * key_stride(shape.n), key_stride(shape.n), rows);
      for (i64 row = 0; row < rows; row++) {
        uint32_t* to = words(first + row);
        for (i64 w = 0; w < row_words; w++) to[w * inner] = selector.marked()[row * row_words + w];
      }
    }
  }

  // A strip is up to kLanes neighbouring segments.
  void mark_strips(i64 begin, i64 end, uint32_t* words) const {
    const Ranking self = *this;  // a local copy stays in registers across the stores
    const i64 n = shape.n, inner = shape.inner, strips = ceil_div(inner, kLanes), stride = key_stride(n);
    Selector selector(n, k_);
    Room<float> turned;
    for (i64 task = begin; task < end; task++) {
      const i64 sample = task / strips, first = task % strips * kLanes,
                lanes = std::min<i64>(inner - first, kLanes);
      const auto ranks_of = [&self, inner, at = sample * n * inner + first, size = shape.size()](i64 j) {
        return self.lane_ranks(at + j * inner, size - at - j * inner, j);
      };
      uint32_t* to = words + sample * word_count(n) * inner + first;
      if (selector.suits_lanes(lanes)) {
        Ints* keys = selector.lane_keys();
        for (i64 j = 0; j < n; j++) keys[j] = value_keys(ranks_of(j));
        const Words* marked = selector.mark_lanes();
        for (i64 w = 0; w < word_count(n); w++) store(to + w * inner, marked[w], lanes);
        continue;
      }
      float* ranks = turned.of(lanes * stride);
      for (i64 j = 0; j < n; j += kLanes) {
        Floats square[kLanes];
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; i++) square[i] = ranks_of(std::min(j + i, n - 1));
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; i++)
          if (i < lanes) store(ranks + i * stride + j, square[i]);
      }
      mark_turned(selector, ranks, lanes, [=](i64 lane) { return to + lane; });
    }
  }

  // Turns a sample of a few segments into a row for each.
  void deinterleave(i64 sample, float* ranks) const {
    const int inner = shape.inner;
    const i64 n = shape.n, stride = key_stride(shape.n), size = shape.size();
    for (i64 j = 0, at = sample * n * inner; j < n; j += kLanes) {
      Floats block[kLanes];
      for (int v = 0; v < inner; v++, at += kLanes) {
        block[v] = at < size ? load(x + at, size - at) : Floats{};
        if (boost_each_ && at < size) block[v] *= load(boost_ + at, size - at);
      }
      Floats factors = splat(1.f);
      if (boost_ && !boost_each_ && run_ == 1) factors = load(boost_ + j, n - j);
      for (int i = 0; run_ > 1 && i < std::min<i64>(kLanes, n - j); i++) factors[i] = boost_[(j + i) / run_];
      for (int segment = 0; segment < inner; segment++) {
        const Ints place = kLane * inner + segment, source = (Ints)((Words)place / kLanes);
        Floats row = {};
        for (int v = 0; v < inner; v++) row = source == v ? permute(block[v], place) : row;
        store(ranks + segment * stride + j, boost_ ? row * factors : row);
      }
    }
  }

  void mark_interleaved(i64 begin, i64 end, uint32_t* words) const {
    const i64 inner = shape.inner, sample_words = word_count(shape.n) * inner;
    Selector selector(shape.n, k_);
    const i64 together = std::max<i64>(selector.rows_together() / inner, 1);
    const Scratch<float> ranks(together * inner * key_stride(shape.n));
    for (i64 first = begin; first < end; first += together) {
      const i64 samples = std::min(together, end - first);
      for (i64 i = 0; i < samples; i++) deinterleave(first + i, &ranks[i * inner * key_stride(shape.n)]);
      mark_turned(selector, ranks.data(), samples * inner, [=](uint32_t row) {
        return words + (first + row / uint32_t(inner)) * sample_words + row % uint32_t(inner);
      });
    }
  }

  const i64 k_;
  const float* const boost_;
  const bool boost_each_;  // a factor for each element, and not for each run of competitors
  const i64 run_;
};

}  // namespace sparsecl::selection
