#include "panels.h"

#include "sparse/pairs.h"

namespace sparsecl::dense {
namespace {

using namespace sparse;

constexpr i64 kRowsAhead = 8;  // between a prefetch and its use

// Two vectors that were bfloat16, in one.
SPARSECL_INLINE Floats paired(Floats first, Floats second) {
  return (Floats)((Words)first >> 16 | (Words)second);
}

// Calls `body(elements, pairs)` with a typed pointer, and with `in_pairs` as a constant.
template <class Body>
void with_elements(const Matrix& matrix, Body&& body) {
  if constexpr (kMayPair)
    if (in_pairs(matrix.dtype)) return body(static_cast<const BFloat16*>(matrix.data), std::true_type{});
  with_float_type(Buffer{nullptr, 0, matrix.dtype}, [&](auto element) {
    body(static_cast<const decltype(element)*>(matrix.data), std::false_type{});
  });
}

}  // namespace

bool in_pairs(DType dtype) { return kMayPair && dtype == DType::kBFloat16 && cpu_pairs(); }

void pack_rows(const Matrix& matrix, Range terms, Range outputs, Floats* panels) {
  const i64 panel_size = step_count(matrix.dtype, terms.size()) * kVectors, count = outputs.size();
  with_elements(matrix, [=](const auto* data, auto pairs) {
    for (i64 term = terms.begin, step = 0; term < terms.end; term += 1 + pairs, step++) {
      const bool has_second = pairs && term + 1 < terms.end;
      const i64 first = matrix.start(term) + outputs.begin,
                second = matrix.start(term + has_second) + outputs.begin;
      const auto pack = [&](uint64_t i, i64 left) SPARSECL_INLINE_LAMBDA {
        const auto read = [&](i64 start) SPARSECL_INLINE_LAMBDA {
          fetch_ahead(data + start + i, kRowsAhead * matrix.columns);
          return matrix.mask.apply(load(data + start + i, left), start + i);
        };
        Floats v = read(first);
        if constexpr (pairs) v = paired(v, has_second ? read(second) : Floats{});
        panels[i / kColumns * panel_size + step * kVectors + i / kLanes % kVectors] = v;
      };
      i64 i = 0;
      for (; i + kLanes <= count; i += kLanes) pack(i, kLanes);
      if (i < count) pack(i, count - i);
    }
  });
}

void pack_columns(const Matrix& matrix, Range terms, Range outputs, Floats* panels) {
  const i64 panel_size = step_count(matrix.dtype, terms.size()) * kVectors, count = terms.size();
  with_elements(matrix, [=](const auto* data, auto pairs) {
    constexpr int kTermsInStep = 1 + pairs;
    for (i64 done = 0; done < outputs.size(); done += kLanes) {
      const i64 rows = std::min<i64>(kLanes, outputs.size() - done);
      Floats* const panel = panels + done / kColumns * panel_size + done / kLanes % kVectors;
      const auto turn = [&](i64 i, i64 height, i64 width) SPARSECL_INLINE_LAMBDA {
        Floats square[kLanes];
        i64 start = (outputs.begin + done) * matrix.columns + terms.begin + i;
#pragma GCC unroll 16
        for (int r = 0; r < kLanes; r++, start += matrix.columns) {
          fetch_ahead(data, start + kLanes * matrix.columns);
          square[r] = r < height ? matrix.mask.apply(load(data + start, width), start) : Floats{};
        }
        transpose(square);
#pragma GCC unroll 16
        for (int t = 0; t < kLanes; t += kTermsInStep)
          if (t < width)
            panel[(i + t) / kTermsInStep * kVectors] =
                pairs ? paired(square[t], square[t + pairs]) : square[t];
      };
      for (i64 i = 0; i < count; i += kLanes)
        rows == kLanes&& i + kLanes <= count ? turn(i, kLanes, kLanes) : turn(i, rows, count - i);
    }
  });
}

const char* steps_of_row(const Matrix& matrix, i64 row, Range terms, float* room) {
  const i64 start = matrix.start(row) + terms.begin, count = terms.size();
  const char* const bytes = static_cast<const char*>(matrix.data);
  if (matrix.dtype == DType::kFloat32) return bytes + start * sizeof(float);
  if (count % 2 == 0 && in_pairs(matrix.dtype)) return bytes + start * sizeof(BFloat16);
  with_elements(matrix, [&](const auto* data, auto pairs) {
    for (i64 i = 0; i < count; i += (1 + pairs) * kLanes)
      if constexpr (pairs)
        store(room + i / 2,
              load_halves((uint64_t(1) << std::min<i64>(count - i, 2 * kLanes)) - 1, data + start + i));
      else
        store(room + i, load(data + start + i, count - i));
  });
  return reinterpret_cast<const char*>(room);
}

}  // namespace sparsecl::dense
