// Products for a few samples. Dense rows are rebuilt in registers from a bitmap, so only kept bytes are read.
#include "bitmap.h"
#include "exported.h"

namespace sparsecl::sparse {
namespace {

// Rows that are walked together, and so share each load of a sample.
constexpr int kRows = kRegisters >= 32 ? 4 : 2;
constexpr i64 kVectorsPerThread = 1 << 13;

// Samples as float32, interleaved a vector at a time so that a row's walk reads them as one stream.
class Samples {
 public:
  Samples(i64 count, i64 columns) : count(count), size(count * ceil_div(columns, kLanes)), vectors_(size) {}
  template <class T>
  Samples(const T* x, i64 count, i64 columns) : Samples(count, columns) {
    for (i64 n = 0; n < count; n++)
      for (i64 column = 0; column < columns; column += kLanes)
        at(column)[n] = load(x + n * columns + column, columns - column);
  }
  Floats* at(i64 column) const { return vectors_.data() + column / kLanes * count; }

  const i64 count, size;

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

// Sets `sums[n * stride + r]` for R rows and N samples.
template <int R, int N, bool kPacked, class T>
__attribute__((noinline)) void dot_rows(const Bitmap& bitmap, const T* weight, i64 row, const Floats* x,
                                        i64 batch, float* sums, i64 stride) {
  Floats sum[N][R] = {};
  walk_rows<R, kPacked>(bitmap, weight, row, [&](i64, const Floats(&w)[R]) SPARSECL_INLINE_LAMBDA {
#pragma GCC unroll 4
    for (int n = 0; n < N; n++) {
      const Floats input = in_register(x[n]);
      for (int r = 0; r < R; r++) sum[n][r] += w[r] * input;
    }
    x += batch;
  });
#pragma GCC unroll 4
  for (int n = 0; n < N; n++)
#pragma GCC unroll 4
    for (int r = 0; r < R; r++) sums[n * stride + r] = sum_lanes(sum[n][r]);
}

template <class T>
void finish(const float* sums, const T* bias, i64 count, T* out) {
  for (i64 i = 0; i < count; i += kLanes)
    store(out + i, load(sums + i, count - i) + (bias ? load(bias + i, count - i) : Floats{}), count - i);
}

template <bool kPacked, class T>
void product(const Bitmap& bitmap, i64 batch, const T* x, const T* weight, const T* bias, T* out) {
  const i64 rows = bitmap.rows, parts = part_count_for(bitmap, batch);
  const Scratch<float> sums(batch * rows);
  parallel_parts(parts, [&](i64 part) {
    const Samples samples(x, batch, bitmap.columns);
    for_row_sets(bitmap, part, parts, [&](i64 row, auto set) {
      constexpr int R = decltype(set)::value;
      for (i64 n = 0; n < batch;) {
        const auto run = [&](auto count) {
          dot_rows<R, decltype(count)::value, kPacked>(bitmap, weight, row, samples.at(0) + n, batch,
                                                       &sums[n * rows + row], rows);
          n += count;
        };
        batch - n >= 4   ? run(std::integral_constant<int, 4>{})
        : batch - n == 3 ? run(std::integral_constant<int, 3>{})
        : batch - n == 2 ? run(std::integral_constant<int, 2>{})
                         : run(std::integral_constant<int, 1>{});
      }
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
    const Samples samples(b, batch, bitmap.columns);
    const Scratch<float> scratch(batch * kRows);
    for_row_sets(bitmap, part, parts, [&](i64 row, auto set) {
      constexpr int R = decltype(set)::value;
      float *const factors = scratch.data(), *const factors_end = factors + batch * R;
      gather_factors<R>(a, batch, bitmap.rows, row, factors);
      const Floats* x = samples.at(0);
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

// `out = x @ W.T + bias`, or `x @ W + bias` when transposed.
void bitmap_product(const Bitmap& bitmap, i64 batch, Buffer x, Buffer weight, bool packed, Buffer bias,
                    bool transposed, Buffer out) {
  require(batch > 0 && bitmap.rows > 0, "bitmap_product needs samples and rows");
  const i64 inputs = transposed ? bitmap.rows : bitmap.columns,
            outputs = transposed ? bitmap.columns : bitmap.rows;
  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    with_flag(packed, [&](auto is_packed) {
      (transposed ? transposed_product<is_packed, T>
                  : product<is_packed, T>)(bitmap, batch, x.as<const T>(batch * inputs),
                                           weight.as<const T>(weight_size(bitmap, packed)),
                                           bias.as_optional<const T>(outputs), out.as<T>(batch * outputs));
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
