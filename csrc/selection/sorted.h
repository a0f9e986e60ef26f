// Rows that are sorted already, constant ones among them, whose winners lie at one end.
#pragma once

#include "passes.h"

namespace sparsecl::selection {

// Whether no element is above the one before it or, with kRising, below it. A NaN is out of any order.
// The row is longer than a word.
template <bool kRising, class T>
SPARSECL_INLINE bool is_sorted(const T* x, i64 n) {
  const auto breaks_in_word = [=](const T* from) {
    LaneBits found = 0;
#pragma GCC unroll 8
    for (int i = 0; i < kWordBits; i += kLanes) {
      const Floats first = load(from + i), second = load(from + i + 1);
      found |= kRising ? exceeding(first, second) : exceeding(second, first);
    }
    return found;
  };
  const auto breaks = [=](i64 begin, i64 end) -> i64 {
    for (i64 w = begin; w < end; w++)
      if (breaks_in_word(x + w * kWordBits)) return true;
    return false;
  };
  return !sum_over_row(n, size_t(n - 2) / kWordBits, breaks) && !breaks_in_word(x + n - 1 - kWordBits);
}

// Marks the winners of a rising row whose last k begin among equals: the first of those win in their place.
template <class T>
void mark_rising_with_ties(const T* x, i64 n, i64 k, uint32_t* words) {
  const i64 start = n - k;
  const float least = to_float(x[start]);
  i64 low = std::max<i64>(start - kLanes, 0), high = start;
  while (low && to_float(x[low]) == least) low = std::max<i64>(low - kLanes, 0);
  while (high + kLanes < n && to_float(x[high + kLanes]) == least) high += kLanes;
  high = std::min(high + 1, n - kLanes);
  low += kLanes - __builtin_popcount(reaching(load(x + low), splat(least)));
  high += kLanes - __builtin_popcount(exceeding(load(x + high), splat(least)));
  std::fill_n(words, word_count(n), 0);
  set_bits(words, low, low + high - start);
  set_bits(words, high, n);
}

}  // namespace sparsecl::selection
