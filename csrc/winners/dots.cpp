// Each sample's dot products with the weight rows of its winners.
#include "exported.h"
#include "indices.h"
#include "sparse/panel.h"
#include "table.h"

namespace sparsecl::winners {
namespace {

// The dots of `sample` with up to kLanes rows, a few at a time so that they share its loads.
template <class T>
Floats dot_rows(const T* sample, const Table<T>& table, const i64* rows, i64 count) {
  constexpr int kTogether = kLanes / 2;
  Floats sums[kLanes] = {};
  for (i64 first = 0; first < count; first += kTogether) {
    const T* from[kTogether];
    Floats own[kTogether] = {};
    for (int i = 0; i < kTogether; i++) from[i] = table.row(rows[std::min(first + i, count - 1)]);
    const auto add = [&](i64 c, i64 left) {
      const Floats x = load(sample + c, left);
#pragma GCC unroll 8
      for (int i = 0; i < kTogether; i++) own[i] += x * load(from[i] + c, left);
    };
    i64 c = 0;
    for (; c + kLanes <= table.columns; c += kLanes) add(c, kLanes);
    if (c < table.columns) add(c, table.columns - c);
    std::copy_n(own, kTogether, sums + first);
  }
  return sparse::sum_each(sums);
}

template <class T>
void dots_by_rows(const Table<T>& samples, const Table<T>& table, const i64* indices, i64 k, T* out) {
  const i64 groups = ceil_div(k, kLanes), work = std::min<i64>(k, kLanes) * (table.columns + kLanes);
  parallel_for(samples.rows * groups, kProductsPerThread / std::max<i64>(work, 1), [&](i64 begin, i64 end) {
    for (i64 group = begin; group < end; group++) {
      const i64 sample = group / groups, first = group % groups * kLanes, at = sample * k + first;
      const i64 count = std::min<i64>(k - first, kLanes);
      store(out + at, dot_rows(samples.row(sample), table, indices + at, count), count);
    }
  });
}

// Adds one strip's share of a sample's k dots to `totals`, which has room for whole vectors.
SPARSECL_INLINE void add_strip(const Floats (&x)[kStripVectors], const float* strip, const i64* rows, i64 k,
                               float* totals) {
  for (i64 first = 0; first < k; first += kLanes) {
    Floats sums[kLanes] = {};
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; i++) {
      if (first + i >= k) break;
      const float* row = strip + rows[first + i] * kStripColumns;
#pragma GCC unroll 8
      for (int v = 0; v < kStripVectors; v++) sums[i] += x[v] * load(row + v * kLanes);
    }
    store(totals + first, load(totals + first) + sparse::sum_each(sums));
  }
}

// Each thread takes some strips, and keeps its own totals.
template <class T>
void dots_by_strips(const Table<T>& samples, const Table<T>& table, const i64* indices, i64 k, T* out) {
  const i64 strips = ceil_div(table.columns, kStripColumns), parts = part_count(strips, 1);
  const i64 padded = round_up(k, kLanes), room = samples.rows * padded;
  const Scratch<float> totals(parts * room);
  parallel_parts(parts, [&](i64 part) {
    const Scratch<float> strip(table.rows * kStripColumns);
    float* own = totals.data() + part * room;
    std::fill_n(own, room, 0.f);
    for (i64 s = strips * part / parts; s < strips * (part + 1) / parts; s++) {
      const i64 first = s * kStripColumns, left = table.columns - first;
      table.pack_strip(0, table.rows, first, strip.data());
      for (i64 sample = 0; sample < samples.rows; sample++) {
        Floats x[kStripVectors];
        for (int v = 0; v < kStripVectors; v++)
          x[v] = load(samples.row(sample) + first + v * kLanes, left - v * kLanes);
        add_strip(x, strip.data(), indices + sample * k, k, own + sample * padded);
      }
    }
  });
  parallel_for(samples.rows, kProductsPerThread / (parts * padded), [&](i64 begin, i64 end) {
    for (i64 sample = begin; sample < end; sample++)
      for (i64 first = 0; first < k; first += kLanes) {
        Floats sum = {};
        for (i64 part = 0; part < parts; part++) sum += load(&totals[part * room + sample * padded + first]);
        store(out + sample * k + first, sum, k - first);
      }
  });
}

// A whole strip must stay in the second-level cache.
template <class T>
bool strips_pay(const Table<T>& table, i64 batch, i64 k) {
  constexpr double kSummingLanes = .7;  // cycles for an entry in each strip
  const double strips = ceil_div(table.columns, kStripColumns);
  return table.rows * kStripRowBytes <= 1 << 20 &&
         table.strips_pay(batch * k, 1, kSummingLanes * batch * round_up(k, kLanes) * strips);
}

void winners_dots(Buffer a, Buffer indices, Buffer weight, i64 batch, i64 k, i64 units, i64 features,
                  Buffer out) {
  if (!out.size) return;
  with_float_type(a, [&](auto element) {
    using T = decltype(element);
    const Table<T> samples{a.as<const T>(batch * features), batch, features};
    const Table<T> table{weight.as<const T>(units * features), units, features};
    const auto dots = strips_pay(table, batch, k) ? dots_by_strips<T> : dots_by_rows<T>;
    dots(samples, table, checked_indices(indices, batch * k, units), k, out.as<T>(batch * k));
  });
}

const Exported exported{"winners_dots", winners_dots};

}  // namespace
}  // namespace sparsecl::winners
