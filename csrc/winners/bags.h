// Weighted sums of a table's rows. The gathering product sums weight rows for each sample, and its outer
// product, once the winners are bucketed by unit, sums samples for each unit: so neither needs atomics.
#pragma once

#include <numeric>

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

  // The bag that holds an entry.
  i64 owner(i64 entry) const {
    return starts ? std::upper_bound(starts, starts + count, entry) - starts - 1 : entry / size;
  }

  // One of `parts` runs of equal work. Writing a bag's sum costs about as much as two entries.
  sparse::Range share(i64 part, i64 parts) const {
    return sparse::balanced_share(count, part, parts, [&](i64 bag) { return start(bag) + 2 * bag; });
  }
};

// A caller's winners, checked. Sample s has `lengths[s]` of them or, without `lengths`, an equal share.
class Samples {
 public:
  Samples(Buffer indices, Buffer lengths, i64 batch, i64 units)
      : batch_(batch),
        entries_(indices.size),
        is_ragged_(lengths.present),
        units_(checked_indices(indices, entries_, units)),
        starts_(is_ragged_ ? lengths.size + 1 : 0) {
    if (!is_ragged_) {
      require(batch > 0 ? entries_ % batch == 0 : !batch && !entries_, "samples must share the winners");
      return;
    }
    constexpr const char* kMessage = "lengths must be at least 0 and add up to the number of winners";
    const i64* length = lengths.as<const i64>(batch);
    starts_[0] = 0;
    for (i64 sample = 0; sample < batch; sample++) {
      require(0 <= length[sample] && length[sample] <= entries_ - starts_[sample], kMessage);
      starts_[sample + 1] = starts_[sample] + length[sample];
    }
    require(starts_[batch] == entries_, kMessage);
  }

  template <class T>
  Bags<T> bags(const T* factors = nullptr) const {
    return {batch_, batch_ ? entries_ / batch_ : 0, is_ragged_ ? starts_.data() : nullptr, units_, factors};
  }

 private:
  const i64 batch_, entries_;
  const bool is_ragged_;
  const i64* const units_;
  const Scratch<i64> starts_;
};

// Calls `body(bags, table)`. The few rows that are read from a transposed table are first copied together.
template <class T, class Body>
void with_rows_in_reach(const Bags<T>& bags, const Table<T>& table, Body&& body) {
  constexpr i64 kRowsPerGathered = 16;  // a cache line holds one feature of so many rows
  const i64 entries = bags.entries();
  if (!table.is_transposed || entries * kRowsPerGathered > table.rows) return body(bags, table);
  const Scratch<T> gathered(entries * table.columns);
  const Scratch<i64> rows(entries);
  table.gather(bags.rows, entries, gathered.data());
  std::iota(rows.data(), rows.data() + entries, 0);
  body(Bags<T>{bags.count, bags.size, bags.starts, rows.data(), bags.factors},
       Table<T>{gathered.data(), entries, table.columns});
}

// Adds `factor` times a sample's winners to a dense row.
template <class T>
SPARSECL_INLINE void add_winners(const Bags<T>& bags, i64 sample, float factor, float* row) {
  for (i64 i = bags.start(sample), end = bags.start(sample + 1); i < end; i++)
    row[bags.rows[i]] += factor * to_float(bags.factors[i]);
}

template <class T>
void round_row(const float* row, i64 count, T* out) {
  for (i64 i = 0; i < count; i += kLanes) store(out + i, load(row + i, count - i), count - i);
}

}  // namespace sparsecl::winners
