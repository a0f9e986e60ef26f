// The operands of a dense product, and the panels that its microkernel reads them from.
#pragma once

#include "simd.h"
#include "sparse/csr.h"

namespace sparsecl::dense {

using sparse::Range;

// The microkernel's tile of sums fills three quarters of the registers. A panel is as wide as the tile.
constexpr int kRows = 6, kVectors = kRegisters / 8, kColumns = kVectors * kLanes;
using Tile = Floats[kRows][kVectors];

// A bit for each element of a matrix, in row-major order. Without words, it keeps all.
struct Mask {
  const uint32_t* words = nullptr;
  i64 size = 0;

  // Of a vector of elements from `first` on.
  SPARSECL_INLINE LaneBits bits(uint64_t first) const {
    const i64 word = first / kWordBits;
    const uint64_t two = word + 1 < size ? load_as<uint64_t>(words + word) : words[word];
    return two >> first % kWordBits;
  }
  SPARSECL_INLINE Floats apply(Floats v, uint64_t first) const {
    return words ? select(bits(first), v, Floats{}) : v;
  }
};

// Row-major, in any float type. With `picked`, its row i is row `picked[i]` of the data.
struct Matrix {
  Matrix(const Buffer& buffer, i64 rows, i64 columns) : dtype(buffer.dtype), columns(columns) {
    with_float_type(buffer, [&](auto element) { data = buffer.as<const decltype(element)>(rows * columns); });
  }

  i64 start(i64 row) const { return (picked ? picked[row] : row) * columns; }

  const void* data;
  DType dtype;
  i64 columns;
  const i64* picked = nullptr;
  Mask mask;
};

// A product's terms are summed in steps. A step is one term in float32 or, where the CPU multiplies pairs of
// bfloat16, two neighbours that share a lane.
bool in_pairs(DType dtype);
inline i64 step_count(DType dtype, i64 terms) { return in_pairs(dtype) ? ceil_div(terms, 2) : terms; }

// Panels, as packing.h lays them out. The terms are the matrix's rows, or its columns.
void pack_rows(const Matrix& matrix, Range terms, Range outputs, Floats* panels);
void pack_columns(const Matrix& matrix, Range terms, Range outputs, Floats* panels);

// The steps of some terms along one row. They are read in place if they can be, and else written to `room`.
const char* steps_of_row(const Matrix& matrix, i64 row, Range terms, float* room);

}  // namespace sparsecl::dense
