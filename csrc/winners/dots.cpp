// Each sample's dot products with the weight rows of its winners.
#include "bags.h"
#include "exported.h"
#include "sparse/panel.h"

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

// Threads take equal shares of the entries, so they share a long row too.
template <class T>
void dots_by_rows(const Table<T>& samples, const Table<T>& table, const Bags<T>& bags, T* out) {
  const i64 entries = bags.entries(), work = kLanes * (table.columns + kLanes);
  parallel_for(ceil_div(entries, kLanes), kProductsPerThread / work, [&](i64 begin, i64 end) {
    const i64 stop = std::min(end * kLanes, entries);
    for (i64 at = begin * kLanes, sample = bags.owner(at); at < stop; sample++)
      for (const i64 last = std::min(bags.start(sample + 1), stop); at < last;) {
        const i64 count = std::min<i64>(last - at, kLanes);
        store(out + at, dot_rows(samples.row(sample), table, bags.rows + at, count), count);
        at += count;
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
void dots_by_strips(const Table<T>& samples, const Table<T>& table, const Bags<T>& bags, T* out) {
  const i64 strips = ceil_div(table.columns, kStripColumns), parts = part_count(strips, 1);
  // Each sample's totals have room for whole vectors.
  const i64 padding = bags.starts ? kLanes : round_up(bags.size, kLanes) - bags.size;
  const auto place = [&](i64 sample) { return bags.start(sample) + sample * padding; };
  const i64 room = place(samples.rows);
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
        const i64 at = bags.start(sample);
        add_strip(x, strip.data(), bags.rows + at, bags.start(sample + 1) - at, own + place(sample));
      }
    }
  });
  parallel_for(samples.rows, kProductsPerThread / (parts * room / samples.rows), [&](i64 begin, i64 end) {
    for (i64 sample = begin; sample < end; sample++)
      for (i64 at = bags.start(sample), last = bags.start(sample + 1); at < last; at += kLanes) {
        Floats sum = {};
        for (i64 part = 0; part < parts; part++) sum += load(&totals[part * room + at + sample * padding]);
        store(out + at, sum, last - at);
      }
  });
}

// A whole strip must stay in the second-level cache.
template <class T>
bool strips_pay(const Table<T>& table, const Bags<T>& bags) {
  constexpr double kSummingLanes = .7;  // cycles for an entry in each strip
  const double strips = ceil_div(table.columns, kStripColumns);
  return table.rows * kStripRowBytes <= 1 << 20 &&
         table.strips_pay(bags.entries(), 1,
                          kSummingLanes * bags.count * round_up(bags.size, kLanes) * strips);
}

// With `transposed`, `weight` is `(features, units)`.
void winners_dots(Buffer a, Buffer indices, Buffer lengths, Buffer weight, i64 batch, i64 units, i64 features,
                  bool transposed, Buffer out) {
  if (!out.size) return;
  const Samples winners(indices, lengths, batch, units);
  with_float_type(a, [&](auto element) {
    using T = decltype(element);
    const Table<T> samples{a.as<const T>(batch * features), batch, features};
    const Table<T> whole{weight.as<const T>(units * features), units, features, transposed};
    T* dots = out.as<T>(indices.size);
    with_rows_in_reach(winners.bags<T>(), whole, [&](const Bags<T>& bags, const Table<T>& table) {
      const bool by_strips = table.is_transposed || strips_pay(table, bags);
      (by_strips ? dots_by_strips<T> : dots_by_rows<T>)(samples, table, bags, dots);
    });
  });
}

const Exported exported{"winners_dots", winners_dots};

}  // namespace
}  // namespace sparsecl::winners
