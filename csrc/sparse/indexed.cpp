// Kernels that follow a pattern's own indices, checking each as they go, and so need no plan.
#include <limits>

#include "csr.h"
#include "exported.h"
#include "simd.h"

namespace sparsecl::sparse {
namespace {

template <class Index>
SPARSECL_INLINE uint32_t checked(Index column, uint32_t columns) {
  require_index(uint32_t(column) < columns);
  return column;
}

// Scalar loads, since the gather instruction is no faster on AMD, and much slower on Intel CPUs whose
// microcode guards it.
template <class Index, size_t... I>
SPARSECL_INLINE Floats gather(const float* from, const Index* index, std::index_sequence<I...>) {
  return Floats{from[index[I]]...};
}

template <class Index>
SPARSECL_INLINE Floats checked_gather(const float* from, i64 size, const Index* index) {
  Words wide;
  if constexpr (sizeof(Index) == 4)
    wide = (Words)load(index);
  else
    wide = widen(load_as<Shorts>(index));  // a negative one lands past any int16 column
  require_index(!to_bits(wide >= uint32_t(std::min<i64>(size, i64(std::numeric_limits<Index>::max()) + 1))));
  return gather(from, index, std::make_index_sequence<kLanes>());
}

// `out = W @ x + bias`, for one sample.
void indexed_product(Buffer crow, Buffer col, i64 columns, Buffer x, Buffer values, Buffer bias, Buffer out) {
  const Csr csr(crow, col, columns);
  require(csr.columns > 0, "indexed_product needs columns");
  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    const i64 rows = csr.rows;
    const T *weights = values.as<const T>(csr.nnz), *shift = bias.as_optional<const T>(rows);
    const T* input = x.as<const T>(columns);
    T* output = out.as<T>(rows);
    const Scratch<float> scratch(round_up(columns, kLanes) + rows);
    float *wide = scratch.data(), *sums = wide + round_up(columns, kLanes);
    for (i64 i = 0; i < columns; i += kLanes) store(wide + i, load(input + i, columns - i));

    csr.for_each_row(16, [=, nnz = csr.nnz](i64 row, Range entries, const auto* column) {
      Floats sum = {};
      i64 e = entries.begin;
      for (; e + kLanes <= entries.end; e += kLanes)
        sum += load(weights + e) * checked_gather(wide, columns, column + e);
      if (e < entries.end &&
          e + kLanes <= nnz) {  // running into the next rows is quicker than stopping short
        const Floats terms = load(weights + e) * checked_gather(wide, columns, column + e);
        sum += select(first_lanes(entries.end - e), terms, Floats{});
        e = entries.end;
      }
      float total = sum_lanes(sum);
      for (; e < entries.end; e++) total += to_float(weights[e]) * wide[checked(column[e], columns)];
      sums[row] = total;
    });
    for (i64 i = 0; i < rows; i += kLanes)
      store(output + i, load(sums + i, rows - i) + (shift ? load(shift + i, rows - i) : Floats{}), rows - i);
  });
}

void scatter_values(Buffer crow, Buffer col, i64 columns, Buffer values, Buffer dense) {
  const Csr csr(crow, col, columns);
  with_float_type(values, [&](auto element) {
    using T = decltype(element);
    const T* from = values.as<const T>(csr.nnz);
    T* to = dense.as<T>(csr.rows * columns);
    csr.for_each_row(columns / kLanes + 1, [=](i64 row, Range entries, const auto* column) {
      T* line = to + row * columns;
      std::fill_n(line, columns, T{});
      for (i64 e = entries.begin; e < entries.end; e++) line[checked(column[e], columns)] = from[e];
    });
  });
}

void gather_values(Buffer crow, Buffer col, i64 columns, Buffer dense, Buffer values) {
  const Csr csr(crow, col, columns);
  with_float_type(values, [&](auto element) {
    using T = decltype(element);
    const T* from = dense.as<const T>(csr.rows * columns);
    T* to = values.as<T>(csr.nnz);
    csr.for_each_row(1, [=](i64 row, Range entries, const auto* column) {
      const T* line = from + row * columns;
      for (i64 e = entries.begin; e < entries.end; e++) to[e] = line[checked(column[e], columns)];
    });
  });
}

const Exported exported[] = {
    {"indexed_product", indexed_product},
    {"scatter_values", scatter_values},
    {"gather_values", gather_values},
};

}  // namespace
}  // namespace sparsecl::sparse
