// Kernels that follow a pattern's own indices, checking each as they go, and so need no plan.
#include "binding.h"
#include "csr.h"
#include "simd.h"

namespace sparsecl::sparse {
namespace {

template <class Index>
SPARSECL_INLINE uint32_t checked(Index column, uint32_t columns) {
  require_index(uint32_t(column) < columns);
  return column;
}

template <class Index>
SPARSECL_INLINE Words load_columns(const Index* from, i64 count) {
  if constexpr (sizeof(Index) == 4)
    return (Words)load(from, count);
  else
    return (Words)((Ints)load(reinterpret_cast<const BFloat16*>(from), count) >> 16);
}

SPARSECL_INLINE Floats gather(const float* from, Words index) {
#if defined(__AVX512F__)
  return _mm512_mask_i32gather_ps(Floats{}, kAllLanes, (__m512i)index, from, 4);
#elif defined(__AVX2__)
  return _mm256_i32gather_ps(from, (__m256i)index, 4);
#else
  return Floats{from[index[0]], from[index[1]], from[index[2]], from[index[3]]};
#endif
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

    const Words last = splat(uint32_t(columns - 1));
    csr.for_each_row(8, [=](i64 row, Range entries, const auto* column) {
      Floats sum = {};
      Words highest = {};
      for (i64 e = entries.begin; e < entries.end; e += kLanes) {
        const i64 left = entries.end - e;
        const Words index = load_columns(column + e, left);
        highest = maximum(highest, index);
        const Floats inputs = gather(wide, minimum(index, last));
        sum +=
            load(weights + e, left) * (left >= kLanes ? inputs : select(first_lanes(left), inputs, Floats{}));
      }
      require_index(!to_bits(highest > last));
      sums[row] = sum_lanes(sum);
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

const Exports exports([](py::module_& module) {
  module.def("indexed_product", indexed_product, Kernel());
  module.def("scatter_values", scatter_values, Kernel());
  module.def("gather_values", gather_values, Kernel());
});

}  // namespace
}  // namespace sparsecl::sparse
