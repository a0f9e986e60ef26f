// Rows with few winners. A row is cut into slices, and a peak is the largest element in one lane of one
// slice. Peaks are folded into several block maxima for each winner. The k-th largest of these is then a
// floor that every winner reaches and few losers do, and only slices with such a peak are read again.
#pragma once

#include "passes.h"

namespace sparsecl::selection {

constexpr i64 kShortestSlice = std::max(4 * kLanes, kWordBits), kSkippedSlice = 2 * kShortestSlice;

// With fewer slices than winners, or only a handful, too few are skipped to be worth listing the others.
inline bool skips_slices(i64 n, i64 k) { return n >= std::max<i64>(k, 6) * kSkippedSlice; }

inline bool has_few_winners(i64 n, i64 k) {
  return skips_slices(n, k) || (n < kLongRow && n >= (k == 1 ? 64 : 32 * k + 96));
}

template <bool kSkips>
struct Slicing {
  i64 n, length, slices;  // the last slice takes the rest of the row
  i64 groups;             // vectors of block maxima

  // With g block maxima, about k * k / 2g losers reach the floor.
  Slicing(i64 n, i64 k) : n(n) {
    constexpr i64 kMaximaPerWinner = 8;
    const i64 wanted = k == 1 ? 1 : ceil_div(kMaximaPerWinner * k, kLanes);
    length = kSkips ? kSkippedSlice : std::max(n / wanted & -kWordBits, kShortestSlice);
    slices = n / length, groups = std::min(slices, wanted);
  }

  // A NaN is passed over, but in a slice that may be skipped, whose peak it makes infinite.
  template <class T>
  SPARSECL_INLINE void write_peaks(const T* x, Floats* peaks) const {
    const Floats infinity = splat(__builtin_inff());
    const auto write = [=, length = length](i64 begin, i64 end) -> i64 {
      for (const T* from = x + begin * length; begin < end; begin++) {
        Floats even = -infinity, odd = even;
        Numbers numbers;
        for (i64 i = 0; i < (kSkips ? kSkippedSlice : length); i += 2 * kLanes, from += 2 * kLanes) {
          const auto [first, second] = load_in_any_order(from);
          even = maximum(first, even), odd = maximum(second, odd);
          if (kSkips) numbers.see(first, second);
        }
        peaks[begin] = kSkips ? numbers.choose(maximum(even, odd), infinity) : maximum(even, odd);
      }
      return 0;
    };
    kSkips ? sum_over_row(n, slices, write) : write(0, slices);
    i64 i = slices * length;
    if (i == n) return;
    Floats peak = peaks[slices - 1];
    for (; i + kLanes < n; i += kLanes) peak = maximum(load(x + i), peak);
    peaks[slices - 1] = select(kAllLanes << (i + kLanes - n), maximum(load(x + n - kLanes), peak), peak);
  }

  SPARSECL_INLINE void write_maxima(const Floats* peaks, Key* keys) const {
    for (i64 group = 0; group < groups; group++) {
      Floats largest = peaks[group];
      for (i64 slice = group + groups; slice < slices; slice += groups)
        largest = maximum(largest, peaks[slice]);
      store(keys + group * kLanes, value_keys(largest));
    }
  }

  // Sets the bits of the elements that reach the floor or, with kStrict, exceed it. Returns their number.
  template <bool kStrict, class T>
  SPARSECL_INLINE i64 mark(const T* x, const Floats* peaks, Floats floor, uint32_t* words) const {
    const auto test = [=](Floats v) { return kStrict ? exceeding(v, floor) : reaching(v, floor); };
    const auto mark_words = [=](i64 first, i64 size) {
      i64 count = 0;
      for (i64 w = 0; w < size; w++)
        count += __builtin_popcount(words[first + w] = word_of(x + (first + w) * kWordBits, test));
      return count;
    };
    const i64 last = size_t(n - 1) / kWordBits, step = kSkippedSlice / kWordBits;
    i64 count = __builtin_popcount(words[last] = last_word(x, test));
    if (!kSkips) return count + mark_words(0, last);

    constexpr i64 kBatch = 256;  // slices are listed first, which spares a misprediction for each
    std::fill_n(words, (slices - 1) * step, 0);
    for (i64 first = 0; first < slices - 1; first += kBatch) {
      i64 listed[kBatch], visits = 0;
      for (i64 slice = first; slice < std::min(first + kBatch, slices - 1); slice++)
        listed[visits] = slice, visits += reaching(peaks[slice], floor) != 0;
      for (i64 i = 0; i < visits; i++) count += mark_words(listed[i] * step, step);
    }
    return count + mark_words((slices - 1) * step, last - (slices - 1) * step);
  }

  // Sets the bits of the first `count` elements that reach the floor and have none yet. So many must exist.
  template <class T>
  void add_ties(const T* x, Floats floor, i64 count, uint32_t* words) const {
    const auto test = [=](Floats v) { return reaching(v, floor); };
    for (i64 w = 0; count > 0; w++) {
      const bool whole = (w + 1) * kWordBits <= n;
      const uint32_t ties = (whole ? word_of(x + w * kWordBits, test) : last_word(x, test)) & ~words[w];
      const int found = __builtin_popcount(ties);
      words[w] |= found > count ? ties ^ without_lowest(ties, count) : ties;
      count -= found;
    }
  }

 private:
  // The lanes in which no NaN was seen.
  struct Numbers {
#ifdef __AVX512F__
    __mmask16 lanes = kAllLanes;
    SPARSECL_INLINE void see(Floats a, Floats b) { lanes = _mm512_mask_cmp_ps_mask(lanes, a, b, _CMP_ORD_Q); }
    SPARSECL_INLINE Floats choose(Floats a, Floats b) const { return select(lanes, a, b); }
#else
    Ints lanes = splat(-1);
#ifdef __AVX2__
    SPARSECL_INLINE void see(Floats a, Floats b) { lanes &= (Ints)_mm256_cmp_ps(a, b, _CMP_ORD_Q); }
#else
    SPARSECL_INLINE void see(Floats a, Floats b) { lanes &= (a == a) & (b == b); }
#endif
    SPARSECL_INLINE Floats choose(Floats a, Floats b) const { return lanes ? a : b; }
#endif
  };

  // Two vectors of elements. Those of bfloat16 are widened where they lie, without a shuffle.
  template <class T>
  static SPARSECL_INLINE std::array<Floats, 2> load_in_any_order(const T* from) {
    if constexpr (!std::is_same_v<T, BFloat16>) return {load(from), load(from + kLanes)};
    const Words pairs = load_as<Words>(from);
    return {(Floats)(pairs << 16), (Floats)(pairs & 0xffff0000)};
  }

  // Read so as to end where the row does.
  template <class T, class Test>
  SPARSECL_INLINE uint32_t last_word(const T* x, Test test) const {
    return word_of(x + n - kWordBits, test) >> (-n & (kWordBits - 1));
  }
};

}  // namespace sparsecl::selection
