// The SpMM microkernel with samples on its lanes. Interleaving any four columns of a panel gives the operands
// of four dot products, so an unstructured weight needs no blocks to use them.
#pragma once

#include "levels.h"
#include "lookahead.h"

namespace sparsecl::int8 {

// A row's sums for a panel, a vector a group.
using RowSums = Ints[4];

// A panel's levels, a vector a column.
class Columns {
 public:
  // Loading ahead may pass the last column, but not the last tile.
  explicit Columns(const Plan& plan) : vectors_(round_up(plan.patch.bytes(), plan.tile)) {}
  Columns(const Plan& plan, const Levels& levels);

  Bytes* data() const { return vectors_.data(); }

 private:
  Scratch<Bytes> vectors_;
};

// The exact sums of a band, less what the zero points add.
void sum_band(const Plan& plan, i64 band, const Columns& columns, const Grid* grids, Lookahead lookahead,
              RowSums* sums);

// Multiplies some bands by a panel, and hands the sums to the epilogue, a row a sample.
void multiply_panel(const Plan& plan, i64 begin, i64 end, const Columns& columns, const Grid* grids,
                    i64 samples, const Epilogue<float>& epilogue, const Runs& next_inputs);

}  // namespace sparsecl::int8
