// Weighted sums of a table's rows. The gathering product sums weight rows for each sample, and its outer
// product, once the winners are bucketed by unit, sums samples for each unit: so neither needs atomics.
#pragma once

#include "indices.h"
#include "sparse/csr.h"
#include "table.h"

namespace sparsecl::winners {

// Bag b holds the entries from `start(b)` to `start(b + 1)`: without `starts`, `size` of them.
template <class T>
struct Bags {
  i64 count, size;
  const i64 *starts, *rows;
  const T* factors;

  i64 start(i64 bag) const { return starts ? starts[bag] : bag * size; }
  i64 entries() const { return start(count); }

  // One of `parts` runs of equal work. Writing a bag's sum costs about as much as two entries.
  sparse::Range share(i64 part, i64 parts) const {
    return sparse::balanced_share(count, part, parts, [&](i64 bag) { return start(bag) + 2 * bag; });
  }
};

template <class T>
Bags<T> sample_bags(Buffer values, Buffer indices, i64 batch, i64 k, i64 units) {
  return {batch, k, nullptr, checked_indices(indices, batch * k, units), values.as<const T>(batch * k)};
}

// Adds `factor` times a sample's winners to a dense row.
template <class T>
SPARSECL_INLINE void add_winners(const Bags<T>& bags, i64 sample, float factor, float* row) {
  const i64* unit = bags.rows + sample * bags.size;
  const T* value = bags.factors + sample * bags.size;
  for (i64 i = 0, k = bags.size; i < k; i++) row[unit[i]] += factor * to_float(value[i]);
}

template <class T>
void round_row(const float* row, i64 count, T* out) {
  for (i64 i = 0; i < count; i += kLanes) store(out + i, load(row + i, count - i), count - i);
}

}  // namespace sparsecl::winners
