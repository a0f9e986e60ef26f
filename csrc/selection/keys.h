// Integer keys that sort as floats rank, and the words of bits that a selection is returned in.
#pragma once

#include <algorithm>
#include <limits>

#include "simd.h"

namespace sparsecl::selection {

using Key = int32_t;

// No float has either key, so they serve as padding and as open bounds.
constexpr Key kBelowAll = std::numeric_limits<Key>::min(), kAboveAll = std::numeric_limits<Key>::max();

constexpr i64 word_count(i64 bits) { return ceil_div(bits, kWordBits); }

// The room that `count` keys need, since they are written and read a whole word's worth at a time.
constexpr i64 key_room(i64 count) { return round_up(count, kWordBits) + kWordBits; }

// Between rows of them: an odd number of cache lines, so that the rows use different sets.
constexpr i64 key_stride(i64 count) { return key_room(count) + 16; }

// Every NaN gets the one key above infinity's.
SPARSECL_INLINE Ints magnitude_keys(Floats v) { return minimum((Ints)v & 0x7fffffff, splat(0x7f800001)); }

// Both zeros get key 0.
SPARSECL_INLINE Ints value_keys(Floats v) {
  const Ints magnitude = magnitude_keys(v);
  return (Ints)v <= Key(0xff800000) ? -magnitude : magnitude;
}

SPARSECL_INLINE Floats key_values(Ints keys) {
  return (Floats)(keys < 0 ? (Ints)(-(Words)keys) | kBelowAll : keys);
}

// Fills the rest of the last word's worth of keys with losers.
SPARSECL_INLINE void pad_keys(Key* keys, i64 count) {
  for (int i = 0; i < kWordBits; i += kLanes) store(keys + count + i, splat(kBelowAll));
}

// Calls `body(i, left)` for each vector of `count` elements. `left` is a constant but in the last call.
template <class Body>
SPARSECL_INLINE void for_each_vector(i64 count, Body&& body) {
  i64 i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, count - i);
}

// The same for work that may be done twice: the last vector overlaps the one before it, since a partial
// vector is slow without AVX-512.
template <class Body>
SPARSECL_INLINE void cover_with_vectors(i64 count, Body&& body) {
  if (count < kLanes) return body(0, count);
  for (i64 i = 0; i < count - kLanes; i += kLanes) body(i, kLanes);
  body(count - kLanes, kLanes);
}

template <class T>
SPARSECL_INLINE void write_keys(const T* x, i64 count, Key* keys) {
  cover_with_vectors(count, [=](i64 i, i64 left) { store(keys + i, value_keys(load(x + i, left))); });
}

// Moves a square of kLanes by kLanes keys across its diagonal.
SPARSECL_INLINE void transpose_keys(const Key* from, i64 from_stride, Key* to, i64 to_stride) {
  Ints square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; i++) square[i] = load(from + i * from_stride);
  transpose(square);
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; i++) store(to + i * to_stride, square[i]);
}

}  // namespace sparsecl::selection
