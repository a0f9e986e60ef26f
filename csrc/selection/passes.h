// Passes over one row of floats, which threads share when it is long.
#pragma once

#include <atomic>

#include "parallel.h"
#include "words.h"

namespace sparsecl::selection {

constexpr i64 kLongRow = 1 << 16;

// Rows whose keys would spill from a core's cache, or that are too few to share out, go one at a time.
inline bool rows_are_long(i64 rows, i64 n) { return n >= (rows < thread_count() ? kLongRow : 4 * kLongRow); }

template <class Body>
__attribute__((noinline)) i64 sum_among_threads(i64 n, i64 count, Body body) {
  std::atomic<i64> total = 0;
  parallel_for(count, count / (2 * n / kLongRow), [&](i64 begin, i64 end) { total += body(begin, end); });
  return total;
}

// The sum of `body(begin, end)` over shares of the `count` steps that make one pass over a row of n.
template <class Body>
SPARSECL_INLINE i64 sum_over_row(i64 n, i64 count, Body body) {
  return __builtin_expect(n < kLongRow, 1) ? body(0, count) : sum_among_threads(n, count, body);
}

}  // namespace sparsecl::selection
