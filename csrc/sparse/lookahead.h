// Cache lines that will soon be needed. An inner loop asks for a few at a time, so that memory and arithmetic
// overlap: a tile touches too many short streams for the hardware to foresee.
#pragma once

#include <algorithm>
#include <vector>

#include "simd.h"

namespace sparsecl::sparse {

// Each address stands for kLines lines.
template <int kLines>
class Lookahead {
 public:
  // Spreads the addresses over a loop.
  struct Fetcher {
    SPARSECL_INLINE void step(i64 count = 1) {
      for (count = std::min(count * quota, left), left -= count; count > 0; count--, next++)
        for (int line = 0; line < kLines; line++)
          __builtin_prefetch(reinterpret_cast<const void*>(*next + 64 * line), 0, 2);
    }

    const uintptr_t* next;
    i64 left, quota;
  };

  // Room for `count` more addresses.
  uintptr_t* append(i64 count) {
    if (i64(addresses_.size()) < size_ + count) addresses_.resize(size_ + count);
    return addresses_.data() + std::exchange(size_, size_ + count);
  }

  // `rows` rows of `columns` elements, `stride` apart.
  template <class T>
  void add(const T* corner, i64 rows, i64 columns, i64 stride) {
    const i64 across = ceil_div(columns * sizeof(T), 64 * kLines);
    uintptr_t* to = append(rows * across);
    for (i64 row = 0; row < rows; row++)
      for (i64 i = 0; i < across; i++) *to++ = uintptr_t(corner + row * stride) + i * 64 * kLines;
  }

  Fetcher take(i64 steps) {
    const i64 count = std::exchange(size_, 0);
    return {addresses_.data(), count, ceil_div(count, std::max<i64>(steps, 1))};
  }

 private:
  std::vector<uintptr_t> addresses_;
  i64 size_ = 0;
};

}  // namespace sparsecl::sparse
