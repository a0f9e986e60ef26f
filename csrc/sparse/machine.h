// What the sparse kernels ask about the machine.
#pragma once

#include <set>
#include <string>

#include "buffer.h"

namespace sparsecl::sparse {

i64 level1_cache_bytes();

// Those that bear on the speed of matrix products, ours and torch's. A build for a narrower instruction set
// stands for a machine that has no more than that.
std::set<std::string> matrix_features();

}  // namespace sparsecl::sparse
