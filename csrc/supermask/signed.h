// A matrix of -scale, 0 and scale, read at 2 bits a weight.
#pragma once

#include "tables.h"

namespace sparsecl {

constexpr i64 kSignedWeightsPerThread = 1 << 17;

struct SignedRows {
  SignedRows(const Buffer& words, const Buffer& signs, i64 rows, i64 columns)
      : kept(bit_rows(words, rows, columns)), negative(bit_rows(signs, rows, columns)) {}

  BitRows kept, negative;

 private:
  static BitRows bit_rows(const Buffer& words, i64 rows, i64 columns) {
    const i64 size = ceil_div(rows * columns, kWordBits);
    return {words.as<const uint32_t>(size), size, columns};
  }
};

}  // namespace sparsecl
