// Selection in one row of keys, by narrowing a bracket that a sample suggests (after Floyd and Rivest).
// Every array of keys here has `key_room` and is padded.
#pragma once

#include "keys.h"

namespace sparsecl::selection {

// The keys strictly between `low` and `high`.
struct Bracket {
  Key low, high;
};

// How many keys lie inside a bracket, and how many at or above its top.
struct Band {
  i64 inside, above;
};

// Copies the keys inside the bracket to `out`, and pads them.
Band sift(const Key* keys, i64 count, Bracket bracket, Key* out);

constexpr i64 work_room(i64 count) { return 2 * key_room(count) + 8 * kWordBits; }

// For 1 <= k <= count. `work` has `work_room(count)`.
Key kth_largest(const Key* keys, i64 count, i64 k, Key* work);

// Where the sample's key `index` of `size` is taken from: anywhere in its own stretch, so that no period in
// the data can line up with it.
SPARSECL_INLINE i64 sample_position(i64 index, i64 stretch) {
  return index * stretch + (i64(uint32_t(index + 1) * 0x9E3779B9u >> 16) * stretch >> 16);
}

// Two sampled keys that hold the k-th largest of `count` between them, to `deviations` sigma.
Bracket bracket_from(const Key* sample, i64 size, i64 count, i64 k, float deviations, Key* work);

// Sets the bit of each key that reaches `threshold`, and returns their number.
i64 mark_from(const Key* keys, i64 count, Key threshold, uint32_t* words);

// Clears the bits of the last `excess` keys that equal `threshold`. Returns how many it did not find.
i64 drop_ties(const Key* keys, i64 count, Key threshold, i64 excess, uint32_t* words);

// Sets the bits of the k largest keys, given the least of them.
inline void mark_to(const Key* keys, i64 count, i64 k, Key threshold, uint32_t* words) {
  drop_ties(keys, count, threshold, mark_from(keys, count, threshold, words) - k, words);
}

// Sets the bits of the k largest keys, for 0 <= k <= count.
void mark_row(const Key* keys, i64 count, i64 k, Key* work, uint32_t* words);

// Writes the ascending positions of the bits that are set among `count`. Reads up to a vector past them.
void list_marked(const uint32_t* words, i64 count, i64* positions);

}  // namespace sparsecl::selection
