// The bound on indices that a caller supplies.
#pragma once

#include <algorithm>

#include "parallel.h"

namespace sparsecl {

// The `count` indices in a buffer. Raises IndexError unless all lie in [0, width).
inline const i64* checked_indices(const Buffer& buffer, i64 count, i64 width) {
  const i64* indices = buffer.as<const i64>(count);
  constexpr i64 kIndicesPerThread = 1 << 15;
  const auto is_stray = [width](i64 index) { return uint64_t(index) >= uint64_t(width); };
  parallel_for(count, kIndicesPerThread, [=](i64 begin, i64 end) {
    if (std::count_if(indices + begin, indices + end, is_stray))  // unlike a search, this is vectorised
      throw std::out_of_range("indices must be at least 0 and below the width, " + std::to_string(width) +
                              "; got " + std::to_string(*std::find_if(indices, indices + count, is_stray)));
  });
  return indices;
}

}  // namespace sparsecl
