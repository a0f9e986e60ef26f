// A matrix whose rows are read in any order, and strips of its columns that are copied to stay in cache.
#pragma once

#include "parallel.h"
#include "simd.h"

namespace sparsecl::winners {

constexpr i64 kProductsPerThread = 1 << 16;
constexpr size_t kCacheLine = 64;
constexpr int kStripVectors = kLanes == 16 ? 4 : 8;
constexpr i64 kStripColumns = kStripVectors * kLanes, kStripRowBytes = kStripColumns * sizeof(float);
constexpr i64 kReadsOfPackedRow = 4;  // the fewest that repay the copy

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

  // Whether packing could pay: not for a table that is in cache as it lies, or that has too few strips.
  bool suits_strips() const {
    constexpr i64 kCached = 768 << 10;
    return rows * columns * i64(sizeof(T)) > kCached && columns >= kStripColumns * thread_count();
  }
};

}  // namespace sparsecl::winners
