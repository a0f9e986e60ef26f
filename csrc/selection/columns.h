// Selection in kLanes short segments at once, one a lane, by a sorting network. It has no branch that
// depends on the data, and those are what a short row otherwise spends its time on.
#pragma once

#include "keys.h"

namespace sparsecl::selection {

// How many of the best keys the network keeps sorted. It ranks the losers when they are fewer.
constexpr i64 network_size(i64 count, i64 k) {
  i64 size = 1;
  while (size < std::min(k, count - k)) size *= 2;
  return size;
}

// In vectors: the keys, their padding, and two sorted runs.
constexpr i64 column_room(i64 count, i64 k) { return key_room(count) + 3 * network_size(count, k); }

// A key that at least k of a lane's `count` keys reach and at most k exceed: the last winner's or, where the
// losers are fewer, the first loser's. `keys` has `column_room`.
Ints find_thresholds(Ints* keys, i64 count, i64 k);

// Sets the bits of the k largest keys in each lane.
void mark_columns(Ints* keys, i64 count, i64 k, Words* words);

}  // namespace sparsecl::selection
