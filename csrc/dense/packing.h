// Packs a weight, however it is stored, as the panels of a dense product.
//
// Each function packs `(terms, outputs)` as panels of kColumns outputs, one after another. A panel has
// kVectors vectors for each step, and zeros pad its last vector.
//
// `open(rows, column)` starts reading up to kLanes rows at a column. It returns `read(r, column, count)`,
// which gives the next vector of the r-th of them, with zeros after `count` elements.
#pragma once

#include "panels.h"
#include "sparse/pairs.h"

namespace sparsecl::dense {

constexpr int kRowsAhead = 8;  // between a prefetch and its use, at the least

// Two vectors that were bfloat16, in one.
SPARSECL_INLINE Floats paired(Floats first, Floats second) {
  return (Floats)((Words)first >> 16 | (Words)second);
}

// Calls `body(element, pairs)` with a value of the type, and with `in_pairs` as a constant.
template <class Body>
void with_steps(DType dtype, Body&& body) {
  if constexpr (sparse::kMayPair)
    if (in_pairs(dtype)) return body(BFloat16{}, std::true_type{});
  with_float_type(Buffer{nullptr, 0, dtype}, [&](auto element) { body(element, std::false_type{}); });
}

// The terms are the weight's rows.
template <bool kPairs, class Open>
void pack_rows_from(const Open open, Range terms, Range outputs, Floats* panels) {
  const i64 panel_size = ceil_div(terms.size(), 1 + kPairs) * kVectors, count = outputs.size();
  for (i64 term = terms.begin, step = 0; term < terms.end; term += 1 + kPairs, step++) {
    const bool has_second = kPairs && term + 1 < terms.end;
    auto read = open(Range{term, term + 1 + has_second}, outputs.begin);
    const auto pack = [&](uint64_t i, i64 left) SPARSECL_INLINE_LAMBDA {
      Floats v = read(0, outputs.begin + i, left);
      if constexpr (kPairs) v = paired(v, has_second ? read(1, outputs.begin + i, left) : Floats{});
      panels[i / kColumns * panel_size + step * kVectors + i / kLanes % kVectors] = v;
    };
    i64 i = 0;
    for (; i + kLanes <= count; i += kLanes) pack(i, kLanes);
    if (i < count) pack(i, count - i);
  }
}

// The terms are the weight's columns.
template <bool kPairs, class Open>
void pack_columns_from(const Open open, Range terms, Range outputs, Floats* panels) {
  constexpr int kTermsInStep = 1 + kPairs;
  const i64 panel_size = ceil_div(terms.size(), kTermsInStep) * kVectors, count = terms.size();
  for (i64 done = 0; done < outputs.size(); done += kLanes) {
    const i64 rows = std::min<i64>(kLanes, outputs.size() - done);
    Floats* const panel = panels + done / kColumns * panel_size + done / kLanes % kVectors;
    auto read = open(Range{outputs.begin + done, outputs.begin + done + rows}, terms.begin);
    const auto turn = [&](i64 i, i64 height, i64 width) SPARSECL_INLINE_LAMBDA {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int r = 0; r < kLanes; r++) square[r] = r < height ? read(r, terms.begin + i, width) : Floats{};
      transpose(square);
#pragma GCC unroll 16
      for (int t = 0; t < kLanes; t += kTermsInStep)
        if (t < width)
          panel[(i + t) / kTermsInStep * kVectors] =
              kPairs ? paired(square[t], square[t + kPairs]) : square[t];
    };
    for (i64 i = 0; i < count; i += kLanes) {
      const bool is_whole = rows == kLanes && i + kLanes <= count;
      is_whole ? turn(i, kLanes, kLanes) : turn(i, rows, count - i);
    }
  }
}

}  // namespace sparsecl::dense
