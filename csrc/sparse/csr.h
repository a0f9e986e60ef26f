// Compressed sparse rows as Python hands them over, and how rows are shared among threads.
#pragma once

#include <memory>
#include <vector>

#include "parallel.h"

namespace sparsecl::sparse {

// Entries that are worth a thread in a pass that spends a cycle or so on each.
constexpr i64 kEntriesPerThread = 1 << 14;

// Uninitialised, since zeroing would cost as much as filling.
template <class T>
using Array = std::unique_ptr<T[]>;
template <class T>
Array<T> new_array(i64 count) {
  return Array<T>(new T[count]);
}

inline void require_index(bool condition) {
  if (__builtin_expect(!condition, 0))
    throw std::out_of_range(
        "crow and col do not describe a sparse matrix of this shape. After to_empty, call reset_parameters "
        "or load a state dict");
}

struct Range {
  i64 begin, end;
  i64 size() const { return end - begin; }
};

inline Range overlap(Range a, Range b) {
  const i64 begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

// Calls `body(run)` on `all` in runs of `size`.
template <class Body>
__attribute__((always_inline)) inline void for_each_run(Range all, i64 size, Body&& body) {
  for (i64 first = all.begin; first < all.end; first += size)
    body(Range{first, std::min(first + size, all.end)});
}

inline Range share(i64 count, i64 part, i64 parts) {
  return {count * part / parts, count * (part + 1) / parts};
}

// The first of `count` items whose rising `cost_before` reaches `part / parts` of the whole.
template <class Cost>
i64 balanced_start(i64 count, i64 part, i64 parts, Cost cost_before) {
  if (part == parts) return count;
  const i64 wanted = cost_before(count) * part / parts;
  i64 low = 0, high = count;
  while (low < high) {
    const i64 middle = (low + high) / 2;
    cost_before(middle) < wanted ? low = middle + 1 : high = middle;
  }
  return low;
}

template <class Cost>
Range balanced_share(i64 count, i64 part, i64 parts, Cost cost_before) {
  return {balanced_start(count, part, parts, cost_before),
          balanced_start(count, part + 1, parts, cost_before)};
}

// Calls `body` with a pointer to the columns, of their own type.
template <class Body>
void with_columns(const Buffer& col, i64 nnz, Body&& body) {
  col.dtype == DType::kInt16 ? body(col.as<const int16_t>(nnz)) : body(col.as<const int32_t>(nnz));
}

// A view of the caller's tensors. Offsets are checked as they are read; columns are the reader's to check.
class Csr {
 public:
  const i64 rows, columns, nnz;

  Csr(const Buffer& crow, const Buffer& col, i64 columns)
      : rows(crow.size - 1), columns(columns), nnz(col.size), col_(col) {
    require(rows >= 0 && rows <= INT32_MAX && columns >= 0 && columns <= INT32_MAX,
            "a sparse matrix has from 0 to 2**31 - 1 rows and columns");
    if (crow.dtype == DType::kInt64)
      wide_ = crow.as<const i64>(rows + 1);
    else
      narrow_ = crow.as<const int32_t>(rows + 1);
    require_index(offset(0) == 0 && offset(rows) == nnz);
  }

  Range entries(i64 row) const {
    const Range found{offset(row), offset(row + 1)};
    require_index(0 <= found.begin && found.begin <= found.end && found.end <= nnz);
    return found;
  }

  // Threads share rows by their entries, plus `row_cost` for each.
  i64 part_count(i64 row_cost) const {
    return sparsecl::part_count(nnz + rows * row_cost, kEntriesPerThread);
  }
  Range share(i64 part, i64 parts, i64 row_cost) const {
    return balanced_share(rows, part, parts,
                          [&](i64 row) { return std::clamp<i64>(offset(row), 0, nnz) + row * row_cost; });
  }

  template <class Body>
  void with_columns(Body&& body) const {
    sparse::with_columns(col_, nnz, body);
  }

  // Calls `body(row, entries, col)` on every row, on several threads.
  template <class Body>
  void for_each_row(i64 row_cost, Body&& body) const {
    const i64 parts = part_count(row_cost);
    parallel_parts(parts, [&](i64 part) {
      const Range mine = share(part, parts, row_cost);
      with_columns([&](const auto* col) {
        for (i64 row = mine.begin; row < mine.end; row++) body(row, entries(row), col);
      });
    });
  }

  // A row's columns must rise strictly and lie inside the matrix.
  template <class Index>
  void check_row(Range entries, const Index* col) const {
    if (!entries.size()) return;
    int disordered = 0;
    for (i64 e = entries.begin + 1; e < entries.end; e++) disordered |= col[e] <= col[e - 1];
    require_index(!disordered && col[entries.begin] >= 0 && col[entries.end - 1] < columns);
  }

 private:
  i64 offset(i64 row) const { return narrow_ ? narrow_[row] : wide_[row]; }

  const int32_t* narrow_ = nullptr;
  const i64* wide_ = nullptr;
  const Buffer col_;
};

}  // namespace sparsecl::sparse
