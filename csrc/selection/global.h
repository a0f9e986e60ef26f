// One selection over more keys than a cache holds, shared among threads. Keys are made a chunk at a time.
#pragma once

#include <functional>
#include <vector>

#include "keys.h"

namespace sparsecl::selection {

struct Scores {
  i64 size;
  // `write(begin, count, keys)`, which may spill up to a vector past them.
  std::function<void(i64, i64, Key*)> write;
  uint32_t* words;
};

// Marks the k largest of all. Earlier scores win ties.
void mark_globally(const std::vector<Scores>& all, i64 k);

}  // namespace sparsecl::selection
