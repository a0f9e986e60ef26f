#include "packing.h"

namespace sparsecl::dense {
namespace {

using namespace sparse;

// Only a pair of rows may be picked. It prefetches the row that is `rows_ahead` further on.
template <class T>
auto opener(const Matrix& matrix, i64 rows_ahead) {
  return [=](Range rows, i64) SPARSECL_INLINE_LAMBDA {
    const T* const data = static_cast<const T*>(matrix.data);
    const i64 first = matrix.start(rows.begin), ahead = rows_ahead * matrix.columns;
    const i64 stride = matrix.start(rows.begin + (rows.size() > 1)) - first;
    return [=, mask = matrix.mask](int r, i64 column, i64 count) SPARSECL_INLINE_LAMBDA {
      const i64 at = first + r * stride + column;
      fetch_ahead(data + at, ahead);
      return mask.apply(load(data + at, count), at);
    };
  };
}

}  // namespace

bool in_pairs(DType dtype) { return kMayPair && dtype == DType::kBFloat16 && cpu_pairs(); }

void pack_rows(const Matrix& matrix, Range terms, Range outputs, Floats* panels) {
  with_steps(matrix.dtype, [&](auto element, auto pairs) {
    pack_rows_from<pairs()>(opener<decltype(element)>(matrix, kRowsAhead), terms, outputs, panels);
  });
}

void pack_columns(const Matrix& matrix, Range terms, Range outputs, Floats* panels) {
  with_steps(matrix.dtype, [&](auto element, auto pairs) {
    pack_columns_from<pairs()>(opener<decltype(element)>(matrix, std::max(kLanes, kRowsAhead)), terms,
                               outputs, panels);
  });
}

const char* steps_of_row(const Matrix& matrix, i64 row, Range terms, float* room) {
  const i64 start = matrix.start(row) + terms.begin, count = terms.size();
  const char* const bytes = static_cast<const char*>(matrix.data);
  if (matrix.dtype == DType::kFloat32) return bytes + start * sizeof(float);
  if (count % 2 == 0 && in_pairs(matrix.dtype)) return bytes + start * sizeof(BFloat16);
  with_steps(matrix.dtype, [&](auto element, auto pairs) {
    const auto* data = static_cast<const decltype(element)*>(matrix.data);
    for (i64 i = 0; i < count; i += (1 + pairs) * kLanes)
      if constexpr (pairs)
        store(room + i / 2,
              load_halves((uint64_t(1) << std::min<i64>(count - i, 2 * kLanes)) - 1, data + start + i));
      else
        store(room + i, load(data + start + i, count - i));
  });
  return reinterpret_cast<const char*>(room);
}

}  // namespace sparsecl::dense
