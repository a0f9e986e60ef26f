// The microkernel with rows on its lanes. A shuffle gathers each row's levels from a window of one sample's,
// or, in a dense block, all rows take the same four.
#pragma once

#include "levels.h"
#include "lookahead.h"

namespace sparsecl::int8 {

// Multiplies a band by a panel's samples and hands the sums to the epilogue.
void multiply_slices(const Plan& plan, i64 band, const Levels& levels, const Epilogue<float>& epilogue,
                     Lookahead lookahead);

}  // namespace sparsecl::int8
