// The k-winners ops.
#include "exported.h"
#include "ranking.h"

namespace sparsecl::selection {
namespace {

// How many rows are worth a thread. Threads share each long row instead.
i64 row_grain(Shape shape) {
  return rows_are_long(shape.outer, shape.n) ? shape.outer : kElementsPerThread / shape.n;
}

template <bool kRelu, class T>
void keep_each(const T* x, uint32_t* words, i64 rows, i64 n, i64 room, T* out) {
  for (i64 row = 0; row < rows; row++, x += n, out += n, room -= n, words += word_count(n))
    keep_row<kRelu>(x, words, n, room, out);
}

// The same from the positions of a few winners.
template <bool kRelu, class T>
void scatter_each(const T* x, uint32_t* words, i64 rows, i64 n, i64 k, const i64* positions, T* out) {
  std::memset(out, 0, rows * n * sizeof(T));
  for (i64 row = 0; row < rows; row++, x += n, out += n, words += word_count(n))
    for (i64 i = 0; i < k; i++) {
      const size_t at = *positions++;
      if (kRelu && to_float(x[at]) <= 0)
        words[at / kWordBits] ^= 1u << at % kWordBits;
      else
        out[at] = x[at];
    }
}

template <bool kRelu, class T>
void compete_in_rows(const Ranking<T>& ranking, i64 k, T* out, uint32_t* words, Tally::Totals& totals) {
  constexpr i64 kElementsPerScattered = 256;
  const i64 n = ranking.shape.n;
  const bool scatters = k * kElementsPerScattered <= n;
  parallel_for(ranking.shape.outer, row_grain(ranking.shape), [&](i64 begin, i64 end) {
    Tally tally(totals);
    const Scratch<i64> positions(scatters ? kLanes * k : 0);
    ranking.mark_rows(begin, end, [&](i64 first, i64 rows, const Selector& selector) {
      const T* x = ranking.x + first * n;
      uint32_t* own = words + first * word_count(n);
      std::copy_n(selector.marked(), rows * word_count(n), own);
      if (scatters) {
        selector.list(rows, positions.data());
        scatter_each<kRelu>(x, own, rows, n, k, positions.data(), out + first * n);
      } else {
        keep_each<kRelu>(x, own, rows, n, (end - first) * n, out + first * n);
      }
      if (totals.counts)
        for (i64 row = first; row < first + rows; row++) tally.add(out + row * n, 0, n);
    });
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
    if (inner > 1)
      ranking.mark_side_by_side(words);
    else if (rows_are_long(outer, n))
      ranking.mark_rows(0, outer, [=](i64 row, i64, const Selector& selector) {
        std::copy_n(selector.marked(), word_count(n), words + row * word_count(n));
      });
    else
      return (relu ? compete_in_rows<true, T> : compete_in_rows<false, T>)(ranking, k, y, words, totals);
    keep_all(shape, ranking.x, words, relu, y, totals);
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
    const auto list = [=, from = ranking.x](i64 first, i64 rows, const Selector& selector) {
      selector.list(rows, positions + first * k);
      for (i64 row = first; row < first + rows; row++)
        for (i64 i = row * k; i < (row + 1) * k; i++) chosen[i] = from[row * n + positions[i]];
      if (!relu) return;
      for_each_vector(rows * k, [own = chosen + first * k](i64 i, i64 left) {
        const Floats v = load(own + i, left);
        store(own + i, v <= 0 ? Floats{} : v, left);
      });
    };
    parallel_for(shape.outer, row_grain(shape),
                 [&](i64 begin, i64 end) { ranking.mark_rows(begin, end, list); });
  });
}

const Exported exported[] = {
    {"k_winners", k_winners},
    {"keep_winners", keep_winners},
    {"select_winners", select_winners},
};

}  // namespace
}  // namespace sparsecl::selection
