// One sample against thin rows. A window of the sample waits in registers, and a row's columns pick from it
// by shuffles, so a step serves all of the row's entries in the window. The bitmap says how many those are.
#pragma once

#include "bitmap.h"

namespace sparsecl::sparse {

constexpr int kWindow = 64;  // a bitmap's word

#ifdef __AVX512F__
constexpr bool kCanLookUp = true;

// `sum + weights * window[index % kWindow]`, in the first `count` lanes.
SPARSECL_INLINE Floats add_looked_up(Floats sum, Floats weights, const Floats* window, Words index,
                                     int count) {
  const Floats low = _mm512_permutex2var_ps(window[0], (__m512i)index, window[1]);
  const Floats high = _mm512_permutex2var_ps(window[2], (__m512i)index, window[3]);
  const Floats found = select(_mm512_test_epi32_mask((__m512i)index, (__m512i)splat(32)), high, low);
  return _mm512_mask3_fmadd_ps(weights, found, sum, _bzhi_u32(kAllLanes, count));
}
#else
constexpr bool kCanLookUp = false;
Floats add_looked_up(Floats sum, Floats weights, const Floats* window, Words index, int count);
#endif

// Whether these rows seldom have more than a vector of entries in a window. A step reads whole vectors, so
// the last rows of all never qualify.
inline bool are_thin(const Bitmap& bitmap, i64 row, i64 rows) {
  bool thin = bitmap.offset[row + rows] + kLanes <= bitmap.nnz();
  for (i64 r = row; r < row + rows; r++)
    thin &= 11 * (bitmap.offset[r + 1] - bitmap.offset[r]) <= 2 * bitmap.columns;
  return thin;
}

// Sets the `sums` of R rows. `x` has room for whole windows.
template <int R, class Index, class T>
__attribute__((noinline)) void look_up_rows(const Bitmap& bitmap, const Index* col, const T* values, i64 row,
                                            const Floats* x, float* sums) {
  const i64 stride = bitmap.stride, next_rows = bitmap.offset[row + R] - bitmap.offset[row];
  Floats sum[R] = {};
  i64 entry[R];
  unrolled<R>([&](auto r) SPARSECL_INLINE_LAMBDA { entry[r] = bitmap.offset[row + r]; });
  for (const uint64_t *word = bitmap.row_words(row), *end = word + stride; word < end; word++) {
    Floats window[kWindow / kLanes];
    for (Floats& vector : window) vector = in_register(*x++);
    unrolled<R>([&](auto r) SPARSECL_INLINE_LAMBDA {
      const auto step = [&](int count) SPARSECL_INLINE_LAMBDA {
        sum[r] = add_looked_up(sum[r], load(values + entry[r]), window, load_columns(col + entry[r]), count);
      };
      i64 count = __builtin_popcountll(word[r * stride]);
      fetch_ahead(values + entry[r], next_rows);
      fetch_ahead(col + entry[r], next_rows);
      while (__builtin_expect(count > kLanes, 0)) {
        step(kLanes);
        entry[r] += kLanes, count -= kLanes;
        asm("" : "+r"(entry[r]), "+r"(count));  // or the compiler keeps copies, for which there is no room
      }
      step(count);
      entry[r] += count;
    });
  }
  unrolled<R>([&](auto r) SPARSECL_INLINE_LAMBDA { sums[r] = sum_lanes(sum[r]); });
}

}  // namespace sparsecl::sparse
