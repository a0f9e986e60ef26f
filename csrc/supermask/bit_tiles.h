// Turns tiles of bits, a vector of words from each of several rows, so that the rows lie along the words.
#pragma once

#include "tables.h"

namespace sparsecl {

// Swaps the high kSize bits of each 2 * kSize in `a` with the low ones in `b`.
template <int kSize>
SPARSECL_INLINE void swap_bits(Words& a, Words& b) {
  constexpr uint32_t kLow = 0xffffffff / ((1u << kSize) + 1);
  const Words low = (a & kLow) | (b << kSize & ~kLow);
  b = (a >> kSize & kLow) | (b & ~kLow);
  a = low;
}

// From a word of each of kRows rows to runs of bits across them: run n of `bits[r]` is bit kRows * n + r.
template <int kRows, int kSize = kRows / 2>
SPARSECL_INLINE void interleave(Words (&bits)[kRows]) {
#pragma GCC unroll 32
  for (int row = 0; row < kRows; row++)
    if (!(row & kSize)) swap_bits<kSize>(bits[row], bits[row + kSize]);
  if constexpr (kSize > 1) interleave<kRows, kSize / 2>(bits);
}

// Reorders kWordBits vectors, in which lane i of `tile[b]` is about bit b of word i, to follow the bits.
template <class V>
SPARSECL_INLINE void put_in_order(V* tile) {
  V blocks[kWordBits / kLanes][kLanes];
  std::memcpy(blocks, tile, sizeof blocks);
  for (int block = 0; block < kWordBits / kLanes; block++) {
    transpose(blocks[block]);
    for (int word = 0; word < kLanes; word++) tile[word * (kWordBits / kLanes) + block] = blocks[block][word];
  }
}

constexpr int kGroupsAtOnce = 4;  // of kTableBits rows

// Adds to each bit's sum the values of the rows that have it set. Each group of rows has its own table, and
// is interleaved. Lane i of `sums[b]` is about bit b of word i.
SPARSECL_INLINE void add_groups(const Words (&nibbles)[kGroupsAtOnce][4],
                                const Floats (&tables)[kGroupsAtOnce], Floats* sums) {
#pragma GCC unroll 32
  for (int bit = 0; bit < kWordBits; bit++) {
    Floats terms[kGroupsAtOnce];
    for (int group = 0; group < kGroupsAtOnce; group++)
      terms[group] = permute(tables[group], (Ints)(nibbles[group][bit % 4] >> (bit & ~3)));
    sums[bit] += (terms[0] + terms[1]) + (terms[2] + terms[3]);
  }
}

}  // namespace sparsecl
