// A few samples times the transpose of a signed matrix: a weighted sum of its rows.
#include "bit_tiles.h"
#include "exported.h"
#include "parallel.h"
#include "signed.h"

namespace sparsecl {
namespace {

constexpr int kRowsAtOnce = kGroupsAtOnce / 2 * kTableBits;  // each group is added, then subtracted

// The sums of a tile of columns, from `column` on, under one sample's `values`.
template <class T>
void mix_rows(const SignedRows& matrix, const T* values, i64 rows, i64 column, Floats* sums) {
  std::fill_n(sums, kWordBits, Floats{});
  for (i64 first = 0; first < rows; first += kRowsAtOnce) {
    alignas(64) float factors[kLanes];
    store(factors, load(values + first, rows - first));
    Words nibbles[kGroupsAtOnce][4] = {};
    Floats tables[kGroupsAtOnce];
#pragma GCC unroll 2
    for (int group = 0; group < kGroupsAtOnce; group += 2) {
      const int offset = group / 2 * kTableBits;
#pragma GCC unroll 4
      for (int i = 0; i < kTableBits; i++) {
        const i64 row = first + offset + i;
        matrix.kept.prefetch(row + 4 * kRowsAtOnce, column);
        matrix.negative.prefetch(row + 4 * kRowsAtOnce, column);
        const Words kept = matrix.kept.load_run(row, column), signs = matrix.negative.load_run(row, column);
        nibbles[group][i] = kept & ~signs, nibbles[group + 1][i] = kept & signs;
      }
      interleave(nibbles[group]), interleave(nibbles[group + 1]);
      tables[group] = subset_sums(factors + offset), tables[group + 1] = -tables[group];
    }
    add_groups(nibbles, tables, sums);
  }
  put_in_order(sums);
}

void signed_transposed(Buffer x, Buffer words, Buffer negative, i64 batch, i64 rows, i64 columns, float scale,
                       Buffer out) {
  const SignedRows matrix(words, negative, rows, columns);
  const i64 tiles = ceil_div(columns, kTileBits);
  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    const T* from = x.as<const T>(batch * rows);
    T* to = out.as<T>(batch * columns);
    const float factor = rounded<T>(scale);
    parallel_for(tiles * batch, kSignedWeightsPerThread / (kTileBits * (rows + kRowsAtOnce)),
                 [&](i64 begin, i64 end) {
                   for (i64 item = begin; item < end; item++) {
                     const i64 sample = item % batch, first = item / batch * kTileBits;
                     Floats sums[kWordBits];
                     mix_rows(matrix, from + sample * rows, rows, first, sums);
                     for (i64 i = first; i < std::min(first + kTileBits, columns); i += kLanes)
                       store(to + sample * columns + i, sums[(i - first) / kLanes] * factor, columns - i);
                   }
                 });
  });
}

const Exported exported("signed_transposed", signed_transposed);

}  // namespace
}  // namespace sparsecl
