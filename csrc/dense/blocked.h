// Dense products, blocked for the caches. A mask is applied as its matrix is packed, and samples
// are picked as they are read, so neither costs a pass of its own.
#pragma once

#include <functional>

#include "panels.h"

namespace sparsecl::dense {

// The rows that an outer product finishes before it goes on to the next.
constexpr i64 kBlockRows = 256;

// Takes the finished sums of some rows and columns of the result. Each row's come from left to right.
using Take = std::function<void(const Tile&, Range rows, Range columns)>;

// Some rows and columns of a result, summed over some of the terms.
struct Part {
  Range rows, columns, terms;
};

// Writes tiles, plus the bias, to `out`, which is `(count, width)`. Row i goes to `picked[i]`, if given.
Take writer(const Buffer& out, i64 count, i64 width, const i64* picked, const Buffer& bias);

// Packs some terms and outputs of a weight as panels. The terms start at a multiple of kWordBits.
using Pack = std::function<void(Range terms, Range outputs, Floats* panels)>;

// A part of `x @ W.T`, or of `x @ W` when transposed.
void multiply(const Matrix& x, const Pack& pack, bool transposed, Part part, const Take& take);

// Samples whose outer products share a mask.
struct Group {
  Range samples;
  Mask mask;
};

// A part of the sum of each group's `a.T @ b`, under its mask.
void sum_outer(const Matrix& a, const Matrix& b, const std::vector<Group>& groups, Part part,
               const Take& take);

// Has threads `run` equal parts of a product. It packs its right operand `packings` times.
void share_product(i64 rows, i64 columns, i64 terms, i64 packings, const Take& take,
                   const std::function<void(Part, const Take&)>& run);

}  // namespace sparsecl::dense
