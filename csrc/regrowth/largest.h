// The k largest entries of a matrix that threads stream past a rising threshold.
#pragma once

#include <mutex>
#include <numeric>

#include "parallel.h"
#include "selection/row.h"

namespace sparsecl::regrowth {

using selection::Key;

// A row above a column, so that places order as row-major positions do.
using Place = uint64_t;
inline Place place_of(i64 row, i64 column) { return Place(row) << 32 | column; }

// The last of the k best so far. An entry beats it with a larger key, or an equal one at an earlier place.
struct Threshold {
  Key key = -1;
  Place place = 0;

  // What a key must exceed to have a chance, anywhere from `first` on.
  Key bar(Place first) const { return key - (first < place); }
};

class Largest {
 public:
  // No offer may hold more than `most_offered` entries.
  Largest(i64 k, i64 most_offered)
      : k_(k),
        keys_(selection::key_room(2 * k + 2 * most_offered)),
        work_(selection::work_room(2 * k + 2 * most_offered)),
        places_(2 * k + 2 * most_offered),
        full_(2 * k + most_offered) {}

  // From any thread. The entries of a row must arrive in the order of their columns.
  Threshold offer(const Key* keys, const Place* places, i64 count) {
    const std::lock_guard lock(lock_);
    std::copy_n(keys, count, &keys_[count_]);
    std::copy_n(places, count, &places_[count_]);
    if ((count_ += count) >= full_) keep_best();
    return threshold_;
  }

  // Writes the k winners in row-major order, by a counting sort of their rows.
  void finish(i64 rows, i64* row_of, i64* column_of) {
    require(count_ >= k_, "k must be at most the number of absent entries");
    keep_best();
    std::vector<i64> next(rows + 1);
    for (i64 i = 0; i < k_; i++) next[(places_[i] >> 32) + 1]++;
    std::partial_sum(next.begin(), next.end(), next.begin());
    for (i64 i = 0; i < k_; i++) {
      const i64 row = places_[i] >> 32, at = next[row]++;
      row_of[at] = row, column_of[at] = uint32_t(places_[i]);
    }
  }

 private:
  // Drops all but k entries, and keeps their order.
  void keep_best() {
    Key* const keys = keys_.data();
    Place* const places = places_.data();
    const i64 count = count_;
    selection::pad_keys(keys, count);
    const Key least = selection::kth_largest(keys, count, k_, work_.data());
    const i64 above = std::count_if(keys, keys + count, [=](Key key) { return key > least; });
    std::vector<Place> tied;
    for (i64 i = 0; i < count; i++)
      if (keys[i] == least) tied.push_back(places[i]);
    std::nth_element(tied.begin(), tied.begin() + (k_ - above - 1), tied.end());
    const Place last = tied[k_ - above - 1];
    for (i64 i = 0, kept = 0; i < count; i++) {
      const Key key = keys[i];
      const Place place = places[i];
      keys[kept] = key, places[kept] = place;
      kept += key + (place <= last) > least;
    }
    count_ = k_, threshold_ = {least, last};
  }

  const i64 k_;
  const Scratch<Key> keys_, work_;
  const Scratch<Place> places_;
  const i64 full_;
  i64 count_ = 0;
  Threshold threshold_;
  std::mutex lock_;
};

}  // namespace sparsecl::regrowth
