// Products for a few samples. Dense rows are rebuilt in registers from a bitmap, so only kept bytes are read.
#include "exported.h"
#include "lookup.h"
#include "pairs.h"

namespace sparsecl::sparse {
namespace {

// Rows that are walked together, and so share each load of a sample.
constexpr int kRows = kRegisters >= 32 ? 4 : 2;
constexpr int kMostSamples = kRegisters >= 32 ? 6 : 4;  // whose sums fit in registers
constexpr i64 kVectorsPerThread = 1 << 13;

// Samples, interleaved a vector at a time so that a row's walk reads them as one stream. They are float32, or
// with kPaired stay in bfloat16.
template <bool kPaired>
class Samples {
 public:
  template <class T>
  Samples(const T* x, i64 count, i64 columns) : vectors_(count * round_up(columns, kWindow) / kLanes) {
    constexpr i64 kStep = kPaired ? 2 * kLanes : kLanes;
    for (i64 n = 0; n < count; n++)
      for (i64 column = 0; column < columns; column += kStep) {
        const T* from = x + n * columns + column;
        Floats& to = vectors_[column / kStep * count + n];
        if constexpr (kPaired)
          to = (Floats)load_halves((uint64_t(1) << std::min(columns - column, kStep)) - 1, from);
        else
          to = load(from, columns - column);
      }
  }
  const Floats* data() const { return vectors_.data(); }

 private:
  Scratch<Floats> vectors_;
};

i64 part_count_for(const Bitmap& bitmap, i64 batch) {
  return std::min(
      part_count(bitmap.rows * ceil_div(bitmap.columns, kLanes) * (2 + batch) / 2, kVectorsPerThread),
      ceil_div(bitmap.rows, kRows));
}

// Calls `body(row, rows)` over a thread's share, with `rows` a constant: kRows, or 1 for those left over.
template <class Body>
void for_row_sets(const Bitmap& bitmap, i64 part, i64 parts, Body&& body) {
  const Range sets = share(ceil_div(bitmap.rows, kRows), part, parts);
  const i64 end = std::min(sets.end * kRows, bitmap.rows);
  i64 row = sets.begin * kRows;
  for (; row + kRows <= end; row += kRows) body(row, std::integral_constant<int, kRows>{});
  for (; row < end; row++) body(row, std::integral_constant<int, 1>{});
}

// Like `walk_rows`, for a reader of bfloat16 that takes two columns in each lane.
template <int R, bool kPacked, class T, class Body>
SPARSECL_INLINE void walk_paired_rows(const Bitmap& bitmap, const T* weight, i64 row, Body&& body) {
  const auto start = [&](i64 row) { return weight + (kPacked ? bitmap.offset[row] : row * bitmap.columns); };
  const i64 next_rows = start(row + R) - start(row), stride = 8 * bitmap.stride;
  const char* bits = reinterpret_cast<const char*>(bitmap.row_words(row));
  const T* at[R];
  unrolled<R>([&](auto r) SPARSECL_INLINE_LAMBDA { at[r] = start(row + r); });
  for (i64 column = 0, columns = bitmap.columns; column < columns; column += 32, bits += 4) {
    Floats pairs[R];
    unrolled<R>([&](auto r) SPARSECL_INLINE_LAMBDA {
      const uint32_t kept = load_as<uint32_t>(bits + r * stride);
      const T* from = kPacked ? at[r] : at[r] + column;
      fetch_ahead(from, next_rows);
      pairs[r] = (Floats)(kPacked ? expand_halves(kept, from) : load_halves(kept, from));
      if (kPacked) at[r] += __builtin_popcount(kept);
    });
    body(column, pairs);
  }
}

// Sets `sums[n * stride + r]` for R rows and N samples.
template <int R, int N, bool kPacked, bool kPaired, class T>
__attribute__((noinline)) void dot_rows(const Bitmap& bitmap, const T* weight, i64 row, const Floats* x,
                                        i64 batch, float* sums, i64 stride) {
  Floats sum[N][R] = {};
  const auto add = [&](i64, const Floats(&w)[R]) SPARSECL_INLINE_LAMBDA {
    unrolled<N>([&](auto n) SPARSECL_INLINE_LAMBDA {
      const Floats input = in_register(x[n]);
      unrolled<R>([&](auto r) SPARSECL_INLINE_LAMBDA {
        if constexpr (kPaired)
          add_pair_products(sum[n][r], (Words)w[r], (Words)input);
        else
          sum[n][r] += w[r] * input;
      });
    });
    x += batch;
  };
  if constexpr (kPaired)
    walk_paired_rows<R, kPacked>(bitmap, weight, row, add);
  else
    walk_rows<R, kPacked>(bitmap, weight, row, add);
#pragma GCC unroll 8
  for (int n = 0; n < N; n++)
#pragma GCC unroll 4
    for (int r = 0; r < R; r++) sums[n * stride + r] = sum_lanes(sum[n][r]);
}

template <class T>
void finish(const float* sums, const T* bias, i64 count, T* out) {
  for (i64 i = 0; i < count; i += kLanes)
    store(out + i, load(sums + i, count - i) + (bias ? load(bias + i, count - i) : Floats{}), count - i);
}

template <bool kPacked, bool kPaired = false, class T>
void product(const Bitmap& bitmap, i64 batch, const T* x, const T* weight, const Buffer& col, const T* bias,
             T* out) {
  if constexpr (kMayPair && !kPaired && std::is_same_v<T, BFloat16>)
    if (cpu_pairs()) return product<kPacked, true>(bitmap, batch, x, weight, col, bias, out);
  const i64 rows = bitmap.rows, parts = part_count_for(bitmap, batch);
  const i64 passes = ceil_div(batch, kMostSamples), each = batch / passes, longer = batch % passes;
  const Scratch<float> sums(batch * rows);
  parallel_parts(parts, [&](i64 part) {
    const Samples<kPaired> samples(x, batch, bitmap.columns);
    for_row_sets(bitmap, part, parts, [&](i64 row, auto set) {
      constexpr int R = decltype(set)::value;
      if constexpr (kCanLookUp && kPacked && !kPaired && R > 1)
        if (batch == 1 && are_thin(bitmap, row, R))
          return with_columns(col, bitmap.nnz(), [&](const auto* columns) {
            look_up_rows<R>(bitmap, columns, weight, row, samples.data(), &sums[row]);
          });
      for (i64 n = 0, left = passes; left; left--)
        with_constant<kMostSamples>(each + (left <= longer), [&](auto count) {
          dot_rows<R, count(), kPacked, kPaired>(bitmap, weight, row, samples.data() + n, batch,
                                                 &sums[n * rows + row], rows);
          n += count();
        });
    });
  });
  for (i64 n = 0; n < batch; n++) finish(&sums[n * rows], bias, rows, out + n * rows);
}

// `factors[n * R + r] = x[n, row + r]`.
template <int R, class T>
void gather_factors(const T* x, i64 batch, i64 rows, i64 row, float* factors) {
  for (i64 n = 0; n < batch; n++)
    for (int r = 0; r < R; r++) factors[n * R + r] = to_float(x[n * rows + row + r]);
}

template <bool kPacked, class T>
void transposed_product(const Bitmap& bitmap, i64 batch, const T* x, const T* weight, const T* bias, T* out) {
  const i64 columns = bitmap.columns, size = batch * ceil_div(columns, kLanes),
            parts = part_count_for(bitmap, batch);
  const Scratch<Floats> partial(parts * size);
  parallel_parts(parts, [&](i64 part) {
    std::memset(&partial[part * size], 0, size * sizeof(Floats));
    const Scratch<float> scratch(batch * kRows);
    for_row_sets(bitmap, part, parts, [&](i64 row, auto set) {
      constexpr int R = decltype(set)::value;
      float *const factors = scratch.data(), *const factors_end = factors + batch * R;
      gather_factors<R>(x, batch, bitmap.rows, row, factors);
      Floats* sums = &partial[part * size];
      walk_rows<R, kPacked>(bitmap, weight, row, [&](i64, const Floats(&w)[R]) SPARSECL_INLINE_LAMBDA {
        const float* factor = factors;
        do {
          Floats sum = *sums;
          for (int r = 0; r < R; r++) sum += w[r] * factor[r];
          *sums++ = sum;
        } while ((factor += R) < factors_end);
      });
    });
  });
  for (i64 column = 0, at = 0; column < columns; column += kLanes)
    for (i64 n = 0; n < batch; n++, at++) {
      Floats sum = bias ? load(bias + column, columns - column) : Floats{};
      for (i64 part = 0; part < parts; part++) sum += partial[part * size + at];
      store(out + n * columns + column, sum, columns - column);
    }
}

template <bool kPacked, class T>
void outer(const Bitmap& bitmap, i64 batch, const T* a, const T* b, T* out) {
  const i64 parts = part_count_for(bitmap, batch);
  parallel_parts(parts, [&](i64 part) {
    const Samples<false> samples(b, batch, bitmap.columns);
    const Scratch<float> scratch(batch * kRows);
    for_row_sets(bitmap, part, parts, [&](i64 row, auto set) {
      constexpr int R = decltype(set)::value;
      float *const factors = scratch.data(), *const factors_end = factors + batch * R;
      gather_factors<R>(a, batch, bitmap.rows, row, factors);
      const Floats* x = samples.data();
      walk_rows<R, kPacked>(bitmap, out, row, [&](i64, Floats(&sum)[R]) SPARSECL_INLINE_LAMBDA {
        for (int r = 0; r < R; r++) sum[r] = Floats{};
        const float* factor = factors;
        do {
          const Floats input = *x++;
          for (int r = 0; r < R; r++) sum[r] += input * factor[r];
        } while ((factor += R) < factors_end);
      });
    });
  });
}

// `out = x @ W.T + bias`, or `x @ W + bias` when transposed. A packed weight comes with its pattern's `col`.
void bitmap_product(const Bitmap& bitmap, i64 batch, Buffer x, Buffer weight, Buffer col, Buffer bias,
                    bool transposed, Buffer out) {
  require(batch > 0 && bitmap.rows > 0, "bitmap_product needs samples and rows");
  const i64 inputs = transposed ? bitmap.rows : bitmap.columns,
            outputs = transposed ? bitmap.columns : bitmap.rows;
  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    const T *samples = x.as<const T>(batch * inputs), *shift = bias.as_optional<const T>(outputs);
    const T* weights = weight.as<const T>(weight_size(bitmap, col.present));
    T* to = out.as<T>(batch * outputs);
    with_flag(col.present, [&](auto is_packed) {
      transposed ? transposed_product<is_packed>(bitmap, batch, samples, weights, shift, to)
                 : product<is_packed>(bitmap, batch, samples, weights, col, shift, to);
    });
  });
}

// `out = a.T @ b`, packed or masked.
void bitmap_outer(const Bitmap& bitmap, i64 batch, Buffer a, Buffer b, bool packed, Buffer out) {
  require(batch > 0 && bitmap.rows > 0, "bitmap_outer needs samples and rows");
  with_float_type(a, [&](auto element) {
    using T = decltype(element);
    with_flag(packed, [&](auto is_packed) {
      outer<is_packed>(bitmap, batch, a.as<const T>(batch * bitmap.rows),
                       b.as<const T>(batch * bitmap.columns), out.as<T>(weight_size(bitmap, packed)));
    });
  });
}

const Exported exported[] = {
    {"bitmap_product", bitmap_product},
    {"bitmap_outer", bitmap_outer},
};

}  // namespace
}  // namespace sparsecl::sparse
