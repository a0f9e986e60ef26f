// Products for a few samples that follow a pattern's own indices. They check each index as they go, and read
// and write values in their own order, so they need no plan.
#include <limits>

#include "csr.h"
#include "exported.h"
#include "granules.h"
#include "panel.h"

namespace sparsecl::sparse {
namespace {

constexpr i64 kEntriesPerRow = 16;  // that cost as much as starting and finishing one
constexpr i64 kEntriesAhead = 512;  // the hardware's own fetching stops at every page

// kLanes checked columns. Loads bound these kernels, so one brings as many as a register holds.
template <class Index>
class Columns {
 public:
  SPARSECL_INLINE Columns(const Index* from, uint32_t limit) {
    require_index(!to_bits(load_columns(from) >= limit));
    for (int i = 0; i < kLanes / kPerWord; i++) words_[i] = load_as<uint64_t>(as_base(from) + i * kPerWord);
  }
  SPARSECL_INLINE i64 operator[](int i) const {
    return std::make_unsigned_t<Index>(words_[i / kPerWord] >> i % kPerWord * 8 * sizeof(Index));
  }

 private:
  static constexpr int kPerWord = 8 / sizeof(Index);
  uint64_t words_[kLanes / kPerWord];
};

// Reads a row kLanes entries at a time. Running into the next rows is quicker than stopping short, so the
// last step has their columns, under weights of zero.
template <class Index, class T>
class Entries {
 public:
  // `values` may be null, if no weights are asked for.
  Entries(const Csr& csr, const Index* col, const T* values)
      : col_(col),
        values_(values),
        nnz_(csr.nnz),
        limit_(std::min<i64>(csr.columns, i64(std::numeric_limits<Index>::max()) + 1)) {}

  SPARSECL_INLINE Columns<Index> columns(i64 entry) const {
    const Index* from = col_ + entry;
    Index padded[kLanes];
    if (__builtin_expect(entry + kLanes > nnz_, 0)) from = pad(from, nnz_ - entry, padded);
    fetch_ahead(from, kEntriesAhead);
    return {from, limit_};
  }

  SPARSECL_INLINE Floats weights(i64 entry, i64 end) const {
    const T* from = values_ + entry;
    T padded[kLanes];
    if (__builtin_expect(entry + kLanes > nnz_, 0)) from = pad(from, nnz_ - entry, padded);
    fetch_ahead(from, kEntriesAhead);
    return kLane < int32_t(end - entry) ? load(from) : Floats{};
  }

 private:
  template <class Element>
  SPARSECL_INLINE static const Element* pad(const Element* from, i64 count, Element* padded) {
#pragma GCC unroll 1
    for (int i = 0; i < kLanes; i++) padded[i] = from[std::min<i64>(i, count - 1)];
    return padded;
  }

  const Index* col_;
  const T* values_;
  const i64 nnz_;
  const uint32_t limit_;
};

// Each row's products, as granules that are still to be added up.
template <int N, class Index, class T>
__attribute__((noinline)) void sum_rows(const Csr& csr, const Entries<Index, T> entries, Range rows,
                                        const float* inputs, Floats* sums) {
  constexpr int kChains = std::min(N, 4);
  for (i64 row = rows.begin; row < rows.end; row++) {
    Floats sum[kChains] = {};
    for (auto [entry, end] = csr.entries(row); entry < end; entry += kLanes) {
      const Floats weights = entries.weights(entry, end);
      const auto columns = entries.columns(entry);
      unrolled<N>([&](auto n) SPARSECL_INLINE_LAMBDA {
        constexpr int kFirst = n * kLanes / N;
        sum[n % kChains] += stretch<N, kFirst>(weights, kEachLane) * gather<N>(inputs, columns, kFirst);
      });
    }
    for (int chain = 1; chain < kChains; chain++) sum[0] += sum[chain];
    *sums++ = sum[0];
  }
}

// Adds each row's granule of `factors`, times its weights, to those of its columns.
template <int N, class Index, class T>
__attribute__((noinline)) void spread_rows(const Csr& csr, const Entries<Index, T> entries, Range rows,
                                           const float* factors, float* sums) {
  typedef float Granule __attribute__((vector_size(4 * N), may_alias));
  for (i64 row = rows.begin; row < rows.end; row++, factors += N) {
    const Granule factor = *reinterpret_cast<const Granule*>(factors);
    for (auto [entry, end] = csr.entries(row); entry < end; entry += kLanes) {
      float weights[kLanes];
      store(weights, entries.weights(entry, end));
      asm("" : "+m"(weights));  // a load is the cheapest broadcast
      const auto columns = entries.columns(entry);
      unrolled<kLanes>([&](auto i) SPARSECL_INLINE_LAMBDA {
        *reinterpret_cast<Granule*>(as_base(sums + columns[i] * N)) += weights[i] * factor;
      });
    }
  }
}

// For each entry, its row's granule of `factors` dotted with its column's. Writes nothing from `limit` on.
template <int N, class Index, class T>
__attribute__((noinline)) void dot_rows(const Csr& csr, const Entries<Index, T> entries, Range rows,
                                        const float* factors, const float* inputs, T* dots, i64 limit) {
  for (i64 row = rows.begin; row < rows.end; row++, factors += N) {
    const Floats factor = splat_granule<N>(factors);
    for (auto [entry, end] = csr.entries(row); entry < end; entry += kLanes) {
      const auto columns = entries.columns(entry);
      Floats terms[N];
      unrolled<N>([&](auto n) SPARSECL_INLINE_LAMBDA {
        terms[n] = factor * gather<N>(inputs, columns, n * kLanes / N);
      });
      store(dots + entry, sum_granules<N>(terms), limit - entry);
    }
  }
}

const float* floats(const Floats* vectors) { return reinterpret_cast<const float*>(vectors); }

template <int N, class T>
void product(const Csr& csr, i64 batch, const T* x, const T* values, const T* bias, T* out) {
  const i64 parts = csr.part_count(kEntriesPerRow);
  parallel_parts(parts, [&](i64 part) {
    const Scratch<Floats> inputs(ceil_div(csr.columns, kLanes) * N);
    pack_granules<N>(x, csr.columns, batch, csr.columns, inputs.data());
    const Range mine = csr.share(part, parts, kEntriesPerRow);
    Floats sums[kLanes] = {};
    for (i64 row = mine.begin; row < mine.end; row += kLanes) {
      const i64 count = std::min<i64>(kLanes, mine.end - row);
      csr.with_columns([&](const auto* col) {
        sum_rows<N>(csr, Entries(csr, col, values), {row, row + count}, floats(inputs.data()), sums);
      });
      sum_each<N>(sums);
      const Floats shift = bias ? load(bias + row, count) : Floats{};
      for (i64 n = 0; n < batch; n++) store(out + n * csr.rows + row, sums[n] + shift, count);
    }
  });
}

// Those that the work does not need are null.
template <int N, class T>
void gradients(const Csr& csr, i64 batch, const T* grad, const T* values, const T* bias, T* sums, const T* x,
               T* dots) {
  const i64 columns = csr.columns, size = ceil_div(columns, kLanes) * N;
  const i64 parts = std::min(csr.part_count(kEntriesPerRow), 1 + csr.nnz / (8 * size));
  const Scratch<Floats> partial(sums ? parts * size : 0);
  parallel_parts(parts, [&](i64 part) {
    const Scratch<Floats> inputs(dots ? size : 0);
    Floats* const own = sums ? &partial[part * size] : nullptr;
    if (dots) pack_granules<N>(x, columns, batch, columns, inputs.data());
    if (sums) std::memset(own, 0, size * sizeof(Floats));
    const Range mine = csr.share(part, parts, kEntriesPerRow);
    for (i64 row = mine.begin; row < mine.end; row += kLanes) {
      const Range rows{row, std::min(row + kLanes, mine.end)};
      Floats factors[N];
      pack_granules<N>(grad + row, csr.rows, batch, rows.size(), factors);
      csr.with_columns([&](const auto* col) {
        const Entries entries(csr, col, values);
        if (sums) spread_rows<N>(csr, entries, rows, floats(factors), reinterpret_cast<float*>(own));
        if (dots)
          dot_rows<N>(csr, entries, rows, floats(factors), floats(inputs.data()), dots,
                      csr.entries(mine.end - 1).end);
      });
    }
  });
  if (!sums) return;
  parallel_for(size / N, kEntriesPerThread / (4 * N * parts), [&](i64 begin, i64 end) {
    for (i64 column = begin * kLanes; column < end * kLanes; column += kLanes) {
      Floats vectors[N] = {};
      for (i64 part = 0; part < parts; part++)
        for (int n = 0; n < N; n++) vectors[n] += partial[part * size + column / kLanes * N + n];
      regroup<false>(vectors);
      const Floats shift = bias ? load(bias + column, columns - column) : Floats{};
      for (i64 n = 0; n < batch; n++)
        store(sums + n * columns + column, vectors[n] + shift, columns - column);
    }
  });
}

// Calls `body` with a value of the element type and the size of a granule.
template <class Body>
void with_samples(const Csr& csr, i64 batch, const Buffer& samples, Body&& body) {
  require(batch > 0 && batch <= kLanes && csr.columns > 0,
          "an indexed product needs columns, and from one sample to a vector of them");
  with_float_type(samples,
                  [&](auto element) { with_granule(batch, [&](auto size) { body(element, size); }); });
}

// `out = x @ W.T + bias`.
void indexed_product(Buffer crow, Buffer col, i64 columns, i64 batch, Buffer x, Buffer values, Buffer bias,
                     Buffer out) {
  const Csr csr(crow, col, columns);
  with_samples(csr, batch, x, [&](auto element, auto size) {
    using T = decltype(element);
    product<size()>(csr, batch, x.as<const T>(batch * columns), values.as<const T>(csr.nnz),
                    bias.as_optional<const T>(csr.rows), out.as<T>(batch * csr.rows));
  });
}

// `sums = grad @ W + bias` and `dots = (grad.T @ x)[pattern]`, each if it is given.
void indexed_gradients(Buffer crow, Buffer col, i64 columns, i64 batch, Buffer grad, Buffer values,
                       Buffer bias, Buffer sums, Buffer x, Buffer dots) {
  const Csr csr(crow, col, columns);
  with_samples(csr, batch, grad, [&](auto element, auto size) {
    using T = decltype(element);
    gradients<size()>(csr, batch, grad.as<const T>(batch * csr.rows),
                      sums.present ? values.as<const T>(csr.nnz) : nullptr,
                      bias.as_optional<const T>(columns), sums.as_optional<T>(batch * columns),
                      dots.present ? x.as<const T>(batch * columns) : nullptr, dots.as_optional<T>(csr.nnz));
  });
}

const Exported exported[] = {
    {"indexed_product", indexed_product},
    {"indexed_gradients", indexed_gradients},
};

}  // namespace
}  // namespace sparsecl::sparse
