#include "keep.h"

#include "parallel.h"

namespace sparsecl::selection {
namespace {

constexpr i64 kPiece = 4096;  // elements of a long row that are finished at a time

template <bool kRelu, class T>
void keep_rows(Shape shape, const T* x, uint32_t* words, T* out, Tally::Totals& totals) {
  const i64 pieces = ceil_div(shape.n, kPiece), grain = 2 * kElementsPerThread / std::min(shape.n, kPiece);
  parallel_for(shape.outer * pieces, grain, [=, &totals, n = shape.n](i64 begin, i64 end) {
    Tally tally(totals);
    const i64 stop = end / pieces * n + end % pieces * kPiece, row_words = word_count(n);
    for (i64 task = begin, row = begin / pieces, first = begin % pieces * kPiece; task < end; task++) {
      const i64 at = row * n + first, count = std::min(kPiece, n - first);
      uint32_t* own = words + row * row_words + size_t(first) / kWordBits;
      keep_row<kRelu>(x + at, own, count, stop - at, out + at);
      tally.add(out + at, first, count);
      if ((first += kPiece) >= n) row++, first = 0;
    }
  });
}

// Calls `keep(its words, its first element, competitors, segments)` on blocks that share a run of words.
template <class T, class Keep>
void for_each_block(Shape shape, uint32_t* words, const T* out, Tally::Totals& totals, Keep keep) {
  const i64 n = shape.n, inner = shape.inner, row_words = word_count(n), pieces = ceil_div(inner, kPiece);
  const i64 grain = 2 * kElementsPerThread / (std::min<i64>(n, kWordBits) * std::min(inner, kPiece));
  parallel_for(shape.outer * row_words * pieces, grain, [=, &totals](i64 begin, i64 end) {
    Tally tally(totals);
    i64 word = begin / pieces, first = begin % pieces * kPiece;
    i64 sample = word / row_words, top = word % row_words * kWordBits;
    for (i64 task = begin; task < end; task++) {
      const i64 competitors = std::min<i64>(n - top, kWordBits), segments = std::min(kPiece, inner - first);
      const i64 place = top * inner + first, at = sample * n * inner + place;
      keep(words + word * inner + first, at, competitors, segments);
      if (pieces == 1) tally.add(out + at, place, competitors * inner);
      for (i64 j = 0; pieces > 1 && j < competitors; j++)
        tally.add(out + at + j * inner, place + j * inner, segments);
      if ((first += kPiece) < inner) continue;
      first = 0, word++;
      if ((top += kWordBits) >= n) top = 0, sample++;
    }
  });
}

// A vector holds one competitor of kLanes segments.
template <bool kRelu, class T>
void keep_across(Shape shape, const T* x, uint32_t* words, T* out, Tally::Totals& totals) {
  for_each_block(shape, words, out, totals, [=](uint32_t* own, i64 at, i64 competitors, i64 segments) {
    for (uint32_t j = 0, bit = 1; j < competitors; j++, bit += bit, at += shape.inner)
      cover_with_vectors(segments, [=](i64 i, i64 left) {
        const Floats v = load(x + at + i, left);
        Words word = load(own + i, left);
        if (kRelu) store(own + i, word = v <= 0 ? word & ~bit : word, left);
        store(out + at + i, (word & bit) != 0 ? v : Floats{}, left);
      });
  });
}

// With fewer segments than lanes, a vector holds several competitors of each.
template <bool kRelu, class T>
void keep_interleaved(Shape shape, const T* x, uint32_t* words, T* out, Tally::Totals& totals) {
  int32_t segment[kWordBits * kLanes];
  uint32_t bit[kWordBits * kLanes];
  for (int j = 0, i = 0; j < kWordBits; j++)
    for (int c = 0; c < shape.inner; c++, i++) segment[i] = c, bit[i] = 1u << j;
  const uint32_t* end = words + shape.words();
  for_each_block(
      shape, words, out, totals, [&, x, out](uint32_t* own, i64 at, i64 competitors, i64 segments) {
        const Words all = load(own, kRelu ? segments : end - own);
        for_each_vector(competitors * segments, [&](i64 i, i64 left) {
          const Floats v = load(x + at + i, left);
          const Ints won = (permute(all, load(segment + i)) & load(bit + i)) != 0;
          const Ints rectified = kRelu ? won & (v <= 0) : Ints{};
          store(out + at + i, won & ~rectified ? v : Floats{}, left);
          for (LaneBits lanes = kRelu ? to_bits(rectified) & first_lanes(left) : 0; lanes; lanes &= lanes - 1)
            own[segment[i + __builtin_ctz(lanes)]] ^= bit[i + __builtin_ctz(lanes)];
        });
      });
}

template <bool kRelu, class T>
auto* keeper(i64 inner) {
  return inner == 1       ? keep_rows<kRelu, T>
         : inner < kLanes ? keep_interleaved<kRelu, T>
                          : keep_across<kRelu, T>;
}

}  // namespace

template <class T>
void keep_all(Shape shape, const T* x, uint32_t* words, bool relu, T* out, Tally::Totals& totals) {
  (relu ? keeper<true, T>(shape.inner) : keeper<false, T>(shape.inner))(shape, x, words, out, totals);
}

template void keep_all(Shape, const float*, uint32_t*, bool, float*, Tally::Totals&);
template void keep_all(Shape, const BFloat16*, uint32_t*, bool, BFloat16*, Tally::Totals&);
template void keep_all(Shape, const Float16*, uint32_t*, bool, Float16*, Tally::Totals&);

}  // namespace sparsecl::selection
