// Weighted sums of a table's rows. The gathering product sums weight rows for each sample, and its outer
// product, once the winners are bucketed by unit, sums samples for each unit: so neither needs atomics.
#pragma once

#include "table.h"

namespace sparsecl::winners {

// Bag b holds the entries from `start(b)` to `start(b + 1)`: without `starts`, `size` of them.
template <class T>
struct Bags {
  i64 count, size;
  const i64 *starts, *rows;
  const T* factors;

  i64 start(i64 bag) const { return starts ? starts[bag] : bag * size; }

  // Where one of `parts` runs of equal work begins. Writing a bag's sum costs about as much as two entries.
  i64 boundary(i64 part, i64 parts) const {
    const auto work_before = [&](i64 bag) { return start(bag) + 2 * bag; };
    const i64 goal = work_before(count) * part / parts;
    i64 low = 0, high = count;
    while (low < high) {
      const i64 middle = (low + high) / 2;
      work_before(middle) < goal ? low = middle + 1 : high = middle;
    }
    return low;
  }
};

}  // namespace sparsecl::winners
