// A matrix whose rows are read in any order, and strips of its columns that are copied to stay in cache.
#pragma once

#include "parallel.h"
#include "simd.h"

namespace sparsecl::winners {

constexpr i64 kProductsPerThread = 1 << 16;
constexpr size_t kCacheLine = 64;
constexpr int kStripVectors = kLanes == 16 ? 4 : 8;
constexpr i64 kStripColumns = kStripVectors * kLanes, kStripRowBytes = kStripColumns * sizeof(float);

template <class T>
struct Table {
  const T* data;
  i64 rows, columns;

  const T* row(i64 index) const { return data + index * columns; }

  // Copies `count` rows of the strip at column `first`, padded with zeros. In place, they would crowd a few
  // of the cache's sets.
  void pack_strip(i64 first_row, i64 count, i64 first, float* strip) const {
    const T* from = row(first_row) + first;
    const auto copy = [&](i64 left) {
      for (i64 r = 0; r < count; r++, from += columns, strip += kStripColumns)
#pragma GCC unroll 8
        for (i64 c = 0; c < kStripColumns; c += kLanes) store(strip + c, load(from + c, left - c));
    };
    columns - first >= kStripColumns ? copy(kStripColumns) : copy(columns - first);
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
