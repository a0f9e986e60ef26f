// What the sparse kernels ask about the machine.
#pragma once

#include <unistd.h>

#include <set>
#include <string>

#include "buffer.h"

namespace sparsecl::sparse {

inline i64 level1_cache_bytes() {
#ifdef _SC_LEVEL1_DCACHE_SIZE
  static const i64 reported = sysconf(_SC_LEVEL1_DCACHE_SIZE);
  if (reported >= 16 << 10 && reported <= 256 << 10) return reported;
#endif
  return 32 << 10;
}

// Those that bear on the speed of matrix products, ours and torch's. A build for a narrower instruction set
// stands for a machine that has no more than that.
std::set<std::string> matrix_features();

}  // namespace sparsecl::sparse
