// Moves values between a dense matrix and a pattern's order, checking each index on the way.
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
    {"scatter_values", scatter_values},
    {"gather_values", gather_values},
};

}  // namespace
}  // namespace sparsecl::sparse
