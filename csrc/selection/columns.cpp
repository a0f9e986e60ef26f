#include "columns.h"

namespace sparsecl::selection {
namespace {

constexpr int kBlock = kRegisters / 2;  // vectors that are sorted in registers

SPARSECL_INLINE void order(Ints& first, Ints& second) {
  const Ints larger = maximum(first, second);
  second = minimum(first, second);
  first = larger;
}

// Sorts a bitonic sequence, largest first.
template <int kSize>
SPARSECL_INLINE void sort_bitonic(Ints* v) {
  if constexpr (kSize > 1) {
#pragma GCC unroll 16
    for (int i = 0; i < kSize / 2; i++) order(v[i], v[i + kSize / 2]);
    sort_bitonic<kSize / 2>(v);
    sort_bitonic<kSize / 2>(v + kSize / 2);
  }
}

// Batcher's odd-even merge of two sorted halves, on every kStep-th element.
template <int kSize, int kStep = 1>
SPARSECL_INLINE void merge_halves(Ints* v) {
  if constexpr (2 * kStep == kSize) {
    order(v[0], v[kStep]);
  } else {
    merge_halves<kSize, 2 * kStep>(v);
    merge_halves<kSize, 2 * kStep>(v + kStep);
#pragma GCC unroll 16
    for (int i = kStep; i + kStep < kSize; i += 2 * kStep) order(v[i], v[i + kStep]);
  }
}

template <int kSize>
SPARSECL_INLINE void sort(Ints* v) {
  if constexpr (kSize > 1) {
    sort<kSize / 2>(v);
    sort<kSize / 2>(v + kSize / 2);
    merge_halves<kSize>(v);
  }
}

template <int kSize>
SPARSECL_INLINE void copy_flipped(const Ints* from, Key flip, Ints* to) {
#pragma GCC unroll 16
  for (int i = 0; i < kSize; i++) to[i] = from[i] ^ flip;
}

// Sorts the kSize largest of `keys ^ flip` into `out`, in registers.
template <int kSize>
void keep_few(const Ints* keys, i64 count, Key flip, Ints* out) {
  Ints best[kSize], next[kSize];
  copy_flipped<kSize>(keys, flip, best);
  sort<kSize>(best);
  for (i64 first = kSize; first < count; first += kSize) {
    copy_flipped<kSize>(keys + first, flip, next);
    sort<kSize>(next);
#pragma GCC unroll 16
    for (int i = 0; i < kSize; i++) best[i] = maximum(best[i], next[kSize - 1 - i]);
    sort_bitonic<kSize>(best);
  }
  copy_flipped<kSize>(best, 0, out);
}

void sort_bitonic(Ints* v, i64 size) {
  for (i64 half = size / 2; half >= kBlock; half /= 2)
    for (Ints* pair = v; pair < v + size; pair += 2 * half)
      for (i64 i = 0; i < half; i++) order(pair[i], pair[i + half]);
  for (Ints* block = v; block < v + size; block += kBlock) {
    Ints held[kBlock];
    copy_flipped<kBlock>(block, 0, held);
    sort_bitonic<kBlock>(held);
    copy_flipped<kBlock>(held, 0, block);
  }
}

void sort_flipped(const Ints* keys, i64 size, Key flip, Ints* out) {
  if (size == kBlock) return keep_few<kBlock>(keys, kBlock, flip, out);
  const i64 half = size / 2;
  sort_flipped(keys, half, flip, out);
  sort_flipped(keys + half, half, flip, out + half);
  for (i64 i = 0; i < half; i++) order(out[i], out[size - 1 - i]);
  sort_bitonic(out, half);
  sort_bitonic(out + half, half);
}

// As `keep_few`, through memory. `best` has room for two runs.
void keep_many(const Ints* keys, i64 count, i64 size, Key flip, Ints* best) {
  Ints* next = best + size;
  sort_flipped(keys, size, flip, best);
  for (i64 first = size; first < count; first += size) {
    sort_flipped(keys + first, size, flip, next);
    for (i64 i = 0; i < size; i++) best[i] = maximum(best[i], next[size - 1 - i]);
    sort_bitonic(best, size);
  }
}

// As many as `size`, a power of two, of the largest.
template <int kSize = 1>
void keep_best(const Ints* keys, i64 count, i64 size, Key flip, Ints* best) {
  if constexpr (kSize > kBlock)
    keep_many(keys, count, size, flip, best);
  else if (size == kSize)
    keep_few<kSize>(keys, count, flip, best);
  else
    keep_best<2 * kSize>(keys, count, size, flip, best);
}

}  // namespace

Ints find_thresholds(Ints* keys, i64 count, i64 k) {
  if (k == 0 || k == count) return splat(k == 0 ? kAboveAll : kBelowAll);
  const i64 rank = std::min(k, count - k), size = network_size(count, k);
  const Key flip = rank == k ? 0 : ~0;
  Ints* best = keys + ((count + size - 1) & -size);
  std::fill(keys + count, best, splat(kBelowAll ^ flip));
  keep_best(keys, count, size, flip, best);
  return best[rank - 1] ^ flip;
}

void mark_columns(Ints* keys, i64 count, i64 k, Words* words) {
  const Ints threshold = find_thresholds(keys, count, k);
  Ints reached = {};
  for (i64 first = 0; first < count; first += kWordBits) {
    Words word = {}, bit = splat(1u);
    for (i64 i = first; i < std::min(count, first + kWordBits); i++, bit += bit) {
      word = keys[i] >= threshold ? word | bit : word;
      reached = keys[i] >= threshold ? reached + 1 : reached;
    }
    words[first / kWordBits] = word;
  }

  // Ties beyond the k-th winner are dropped from the end.
  Ints excess = reached - Key(k);
  for (i64 w = word_count(count) - 1; greater_bits(excess, Ints{}); w--) {
    const i64 first = w * kWordBits, last = std::min(count, first + kWordBits) - 1;
    Words word = words[w], bit = splat(1u << (last - first));
    for (i64 i = last; i >= first; i--, bit >>= 1) {
      word = keys[i] == threshold ? (excess > 0 ? word ^ bit : word) : word;
      excess = keys[i] == threshold ? excess - 1 : excess;
    }
    words[w] = word;
  }
}

}  // namespace sparsecl::selection
