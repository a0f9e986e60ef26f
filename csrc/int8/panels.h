// The SpMM microkernel with samples on its lanes. Interleaving any four columns of a panel gives the operands
// of four dot products, so an unstructured weight needs no blocks to use them.
#pragma once

#include "epilogue.h"
#include "levels.h"

namespace sparsecl::int8 {

// A row's sums for a panel, a vector a group.
using RowSums = Ints[4];

// Writes the columns of a panel that one vector of its levels holds.
void transpose_levels(const Levels& levels, i64 panel, i64 vector, bool quads, Bytes* to);

// The exact sums of a band, less what the zero points add. `upcoming` is fetched into the cache meanwhile.
void sum_band(const Plan& plan, i64 band, const Bytes* columns, const Grid* grids, RowSums* sums);

// Scales a band's sums and hands them to the epilogue, a row a sample.
void store_band(const Plan& plan, i64 band, const RowSums* sums, const Grid* grids, const float* scales,
                const Epilogue<float>& epilogue, i64 samples);

}  // namespace sparsecl::int8
