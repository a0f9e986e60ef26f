// A matrix whose rows are read in any order, and strips of its columns that are copied to stay in cache.
#pragma once

#include "parallel.h"
#include "simd.h"

namespace sparsecl::winners {

constexpr i64 kProductsPerThread = 1 << 16;
constexpr size_t kCacheLine = 64;
constexpr int kStripVectors = kLanes == 16 ? 4 : 8;
constexpr i64 kStripColumns = kStripVectors * kLanes, kStripRowBytes = kStripColumns * sizeof(float);

// Writes the transpose of `rows` by `columns` elements, a square of vectors at a time.
template <class From, class To>
__attribute__((noinline)) void transpose_block(const From* from, i64 from_stride, i64 rows, i64 columns,
                                               To* to, i64 to_stride) {
  const auto turn = [&](i64 r, i64 c, i64 height, i64 width) __attribute__((always_inline)) {
    Floats square[kLanes] = {};
    for (int i = 0; i < height; i++) square[i] = load(from + (r + i) * from_stride + c, width);
    transpose(square);
    for (int i = 0; i < width; i++) store(to + (c + i) * to_stride + r, square[i], height);
  };
  const auto visit = [&](i64 r, i64 c) __attribute__((always_inline)) {
    const i64 height = std::min<i64>(kLanes, rows - r), width = std::min<i64>(kLanes, columns - c);
    height == kLanes&& width == kLanes ? turn(r, c, kLanes, kLanes) : turn(r, c, height, width);
  };
  // The side with the longer stride misses the cache, so it is the one that is walked along its rows.
  const bool along_reads = from_stride >= to_stride;
  for (i64 outer = 0; outer < (along_reads ? rows : columns); outer += kLanes)
    for (i64 inner = 0; inner < (along_reads ? columns : rows); inner += kLanes)
      visit(along_reads ? outer : inner, along_reads ? inner : outer);
}

template <class T>
struct Table {
  const T* data;
  i64 rows, columns;
  bool is_transposed = false;  // it lies column by column, and only `pack_strip` and `gather` read it

  const T* row(i64 index) const { return data + index * columns; }

  // Copies `count` rows of the strip at column `first`, padded with zeros. In place, they would crowd a few
  // of the cache's sets.
  void pack_strip(i64 first_row, i64 count, i64 first, float* strip) const {
    if (is_transposed) {
      const i64 taken = std::min(columns - first, kStripColumns);
      if (taken < kStripColumns) std::fill_n(strip, count * kStripColumns, 0.f);
      return transpose_block(data + first * rows + first_row, rows, taken, count, strip, kStripColumns);
    }
    const T* from = row(first_row) + first;
    const auto copy = [&](i64 left) {
      for (i64 r = 0; r < count; r++, from += columns, strip += kStripColumns)
#pragma GCC unroll 8
        for (i64 c = 0; c < kStripColumns; c += kLanes) store(strip + c, load(from + c, left - c));
    };
    columns - first >= kStripColumns ? copy(kStripColumns) : copy(columns - first);
  }

  // Copies `count` rows of a transposed table to `out`, one after another.
  void gather(const i64* chosen, i64 count, T* out) const {
    constexpr i64 kMissesPerThread = 1 << 11;
    parallel_for(columns, kMissesPerThread / (count + 1), [=, *this](i64 begin, i64 end) {
      for (i64 c = begin; c < end; c++)
        for (i64 i = 0; i < count; i++) out[i * columns + c] = data[c * rows + chosen[i]];
    });
  }

  i64 bytes() const { return rows * columns * sizeof(T); }

  // Whether `reads` of rows take fewer cycles from strips that are packed `copies` times, if that adds
  // `extra`.
  bool strips_pay(double reads, i64 copies, double extra) const {
    constexpr double kFromStrip = kLanes == 16 ? .85 : .7, kPacking = 2.5;  // a vector
    const i64 strips = ceil_div(columns, kStripColumns);
    const double direct = std::max(1., line_cycles() * sizeof(T) * kLanes / kCacheLine);
    const double vectors = double(round_up(strips * copies, thread_count())) / copies * kStripVectors;
    return vectors * (reads * kFromStrip + copies * rows * (direct + kPacking)) + extra <
           reads * ceil_div(columns, kLanes) * direct;
  }

 private:
  // What one core spends on a cache line of the table where it lies.
  double line_cycles() const {
    if (bytes() <= 32 << 10) return 1;
    if (bytes() <= 1 << 20) return kLanes == 16 ? 1.6 : 2;
#ifdef __x86_64__
    if (__builtin_cpu_is("intel") && bytes() > 2 << 20) return 4;  // its third-level cache is further away
#endif
    return 2.5;
  }
};

}  // namespace sparsecl::winners
