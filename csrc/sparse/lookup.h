// One sample against thin rows. A window of the sample waits in registers, and a row's columns pick from it
// by a shuffle, so a step serves all of the row's entries in the window. The bitmap says how many those are.
#pragma once

#include "bitmap.h"

namespace sparsecl::sparse {

constexpr int kWidestWindow = 64;

#ifdef __AVX512F__
constexpr bool kCanLookUp = true;

// `sum + weights * window[index % kWidth]`, in the first `count` lanes.
template <int kWidth>
SPARSECL_INLINE Floats add_looked_up(Floats sum, Floats weights, const Floats* window, Words index,
                                     int count) {
  Floats found = _mm512_permutex2var_ps(window[0], (__m512i)index, window[1]);
  if constexpr (kWidth == 64)
    found = select(_mm512_test_epi32_mask((__m512i)index, (__m512i)splat(32)),
                   (Floats)_mm512_permutex2var_ps(window[2], (__m512i)index, window[3]), found);
  return _mm512_mask3_fmadd_ps(weights, found, sum, _bzhi_u32(kAllLanes, count));
}
#else
constexpr bool kCanLookUp = false;
template <int kWidth>
Floats add_looked_up(Floats sum, Floats weights, const Floats* window, Words index, int count);
#endif

// The widest window in which these rows seldom have more than a vector of entries, or 0. A step reads whole
// vectors, so the last rows of all have none.
inline int window_for(const Bitmap& bitmap, i64 row, i64 rows) {
  if (bitmap.offset[row + rows] + kLanes > bitmap.nnz()) return 0;
  i64 longest = 0;
  for (i64 r = row; r < row + rows; r++) longest = std::max(longest, bitmap.offset[r + 1] - bitmap.offset[r]);
  return 11 * longest <= 2 * bitmap.columns ? 64 : 11 * longest <= 4 * bitmap.columns ? 32 : 0;
}

// Sets the `sums` of R rows. `x` has room for whole windows.
template <int R, int kWidth, class Index, class T>
__attribute__((noinline)) void look_up_rows(const Bitmap& bitmap, const Index* col, const T* values, i64 row,
                                            const Floats* x, float* sums) {
  using Bits = std::conditional_t<kWidth == 64, uint64_t, uint32_t>;
  const i64 stride = bitmap.stride * 8, next_rows = bitmap.offset[row + R] - bitmap.offset[row];
  const char* bits = reinterpret_cast<const char*>(bitmap.row_words(row));
  Floats sum[R] = {};
  i64 entry[R];
  unrolled<R>([&](auto r) SPARSECL_INLINE_LAMBDA { entry[r] = bitmap.offset[row + r]; });
  for (const char* end = bits + ceil_div(bitmap.columns, kWidth) * sizeof(Bits); bits < end;
       bits += sizeof(Bits)) {
    Floats window[kWidth / kLanes];
    for (Floats& vector : window) vector = in_register(*x++);
    unrolled<R>([&](auto r) SPARSECL_INLINE_LAMBDA {
      const auto step = [&](i64 at, int count) SPARSECL_INLINE_LAMBDA {
        sum[r] = add_looked_up<kWidth>(sum[r], load(values + at), window, load_columns(col + at), count);
      };
      i64 count = __builtin_popcountll(load_as<Bits>(bits + r * stride));
      fetch_ahead(values + entry[r], next_rows);
      if (r % 2) fetch_ahead(col + entry[r], next_rows);
      while (__builtin_expect(count > kLanes, 0)) {
        step(entry[r], kLanes);
        entry[r] += kLanes, count -= kLanes;
        asm("" : "+r"(entry[r]), "+r"(count));  // or the compiler keeps copies, for which there is no room
      }
      step(entry[r], count);
      entry[r] += count;
    });
  }
  unrolled<R>([&](auto r) SPARSECL_INLINE_LAMBDA { sums[r] = sum_lanes(sum[r]); });
}

}  // namespace sparsecl::sparse
