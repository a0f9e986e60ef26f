// Dense products of a weight that is stored compressed, and is only ever dense in the panels.
#include <utility>

#include "blocked.h"
#include "exported.h"
#include "packing.h"
#include "sparse/bitmap.h"
#include "supermask/tables.h"

namespace sparsecl::dense {
namespace {

using namespace sparse;

void product(const Buffer& x, const Pack& pack, const Buffer& bias, i64 batch, i64 inputs, i64 outputs,
             bool transposed, const Buffer& out) {
  require(batch > 0 && inputs > 0 && outputs > 0, "a blocked product needs samples and weights");
  require(x.dtype == out.dtype, "a kernel got a tensor of the wrong dtype");
  const Matrix samples(x, batch, inputs);
  share_product(batch, outputs, inputs, 1, writer(out, batch, outputs, nullptr, bias),
                [&](Part part, const Take& take) { multiply(samples, pack, transposed, part, take); });
}

// Where the value at any row and column lies among a bitmap's packed values.
class Positions {
 public:
  explicit Positions(const Bitmap& bitmap) : bitmap(bitmap), before_(bitmap.words.size()) {
    parallel_for(bitmap.rows, kEntriesPerThread / (bitmap.stride + 1), [&](i64 begin, i64 end) {
      for (i64 row = begin, word = begin * bitmap.stride; row < end; row++)
        for (uint32_t count = 0; word < (row + 1) * bitmap.stride; word++)
          before_[word] = std::exchange(count, count + __builtin_popcountll(bitmap.words[word]));
    });
  }

  SPARSECL_INLINE i64 operator()(i64 row, uint64_t column) const {
    const i64 word = row * bitmap.stride + column / 64;
    const uint64_t earlier = bitmap.words[word] & ((uint64_t(1) << column % 64) - 1);
    return bitmap.offset[row] + before_[word] + __builtin_popcountll(earlier);
  }

  const Bitmap& bitmap;

 private:
  const Scratch<uint32_t> before_;  // each word, in its row
};

// Reads up to kMostRows rows of packed values from left to right.
template <int kMostRows, class T>
class Expander {
 public:
  SPARSECL_INLINE Expander(const Positions& at, const T* values, Range rows, i64 column)
      : words_(at.bitmap.row_words(rows.begin)), end_(values + at.bitmap.nnz()), stride_(at.bitmap.stride) {
    for (int r = 0; r < kMostRows && r < rows.size(); r++) next_[r] = values + at(rows.begin + r, column);
    const i64 later = std::min(rows.begin + std::max(kMostRows, kRowsAhead), at.bitmap.rows - 1);
    ahead_ = values + at(later, column) - next_[0];
  }

  SPARSECL_INLINE Floats operator()(int r, i64 column, i64) {
    const LaneBits bits = lane_bits(words_ + r * stride_, column);
    const T* const from = std::exchange(next_[r], next_[r] + count_lanes(bits));
    fetch_ahead(from, ahead_);
    return expand(bits, load(from, end_ - from));
  }

 private:
  const uint64_t* const words_;
  const T *const end_, *next_[kMostRows] = {};
  i64 stride_, ahead_;
};

// `out = x @ W.T + bias`, or `x @ W + bias` when transposed, where W has `values` at the bitmap's entries.
void blocked_sparse_product(const Bitmap& bitmap, i64 batch, Buffer x, Buffer values, Buffer bias,
                            bool transposed, Buffer out) {
  const Positions at(bitmap);
  const i64 inputs = transposed ? bitmap.rows : bitmap.columns,
            outputs = transposed ? bitmap.columns : bitmap.rows;
  with_steps(x.dtype, [&](auto element, auto pairs) {
    using T = decltype(element);
    const T* const data = values.as<const T>(bitmap.nnz());
    const auto pair = [&](Range rows, i64 column)
                          SPARSECL_INLINE_LAMBDA { return Expander<2, T>(at, data, rows, column); };
    const auto square = [&](Range rows, i64 column) { return Expander<kLanes, T>(at, data, rows, column); };
    const Pack pack = [&](Range terms, Range outputs, Floats* panels) {
      constexpr bool kPairs = decltype(pairs)::value;
      transposed ? pack_rows_from<kPairs>(pair, terms, outputs, panels)
                 : pack_columns_from<kPairs>(square, terms, outputs, panels);
    };
    product(x, pack, bias, batch, inputs, outputs, transposed, out);
  });
}

// `values = (a.T @ b)[pattern]`.
void blocked_sampled_product(const Bitmap& bitmap, i64 batch, Buffer a, Buffer b, Buffer values) {
  require(batch > 0 && bitmap.nnz() > 0, "a blocked product needs samples and weights");
  require(a.dtype == b.dtype, "a kernel got a tensor of the wrong dtype");
  const Positions at(bitmap);
  const Matrix left(a, batch, bitmap.rows), right(b, batch, bitmap.columns);
  const Take take = with_float_type(a, [&](auto element) -> Take {
    return
        [&, data = values.as<decltype(element)>(bitmap.nnz())](const Tile& tile, Range rows, Range columns) {
          for (i64 row = rows.begin; row < rows.end; row++) {
            auto* to = data + at(row, columns.begin);
            for (i64 c = 0; c < columns.size(); c += kLanes) {
              const LaneBits bits = lane_bits(bitmap.row_words(row), columns.begin + c);
              store(to, compress(bits, tile[row - rows.begin][c / kLanes]), count_lanes(bits));
              to += count_lanes(bits);
            }
          }
        };
  });
  share_product(bitmap.rows, bitmap.columns, batch, 1, take,
                [&](Part part, const Take& take) { sum_outer(left, right, {{{0, batch}, {}}}, part, take); });
}

auto signs_opener(Mask kept, Mask negative, i64 columns, float scale) {
  return [=](Range rows, i64) {
    return [=](int r, i64 column, i64 count) SPARSECL_INLINE_LAMBDA {
      const i64 at = (rows.begin + r) * columns + column;
      const Floats weights = select(negative.bits(at), splat(-scale), splat(scale));
      return select(kept.bits(at) & first_lanes(count), weights, Floats{});
    };
  };
}

// `out = x @ W.T`, or `x @ W` when transposed, where W has `scale` at `words`, negated at `negative`.
void blocked_signed_product(Buffer x, Buffer words, Buffer negative, i64 batch, i64 inputs, i64 outputs,
                            float scale, bool transposed, Buffer out) {
  const i64 size = ceil_div(inputs * outputs, kWordBits);
  const Mask kept{words.as<const uint32_t>(size), size}, signs{negative.as<const uint32_t>(size), size};
  with_steps(x.dtype, [&](auto element, auto pairs) {
    const auto open =
        signs_opener(kept, signs, transposed ? outputs : inputs, rounded<decltype(element)>(scale));
    const Pack pack = [&](Range terms, Range outputs, Floats* panels) {
      constexpr bool kPairs = decltype(pairs)::value;
      transposed ? pack_rows_from<kPairs>(open, terms, outputs, panels)
                 : pack_columns_from<kPairs>(open, terms, outputs, panels);
    };
    product(x, pack, {}, batch, inputs, outputs, transposed, out);
  });
}

const Exported exported[] = {
    {"blocked_sparse_product", blocked_sparse_product},
    {"blocked_sampled_product", blocked_sampled_product},
    {"blocked_signed_product", blocked_signed_product},
};

}  // namespace
}  // namespace sparsecl::dense
