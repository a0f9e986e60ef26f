// The gathering product and its outer product.
#include <numeric>

#include "binding.h"
#include "indices.h"
#include "tiled.h"

namespace sparsecl::winners {
namespace {

// `to = from + the weighted sum of kCount entries`, over `columns`. A null `from` stands for zeros.
template <int kCount, class T, class From, class To>
SPARSECL_INLINE void add_rows(const Bags<T>& bags, i64 entry, const Table<T>& table, i64 first, i64 columns,
                              const From* from, To* to) {
  std::array<const T*, kCount> rows;
  std::array<Floats, kCount> factors;
  for (int i = 0; i < kCount; i++)
    rows[i] = table.row(bags.rows[entry + i]) + first, factors[i] = splat(to_float(bags.factors[entry + i]));
  const auto add = [&](i64 c, i64 left) {
    Floats sum = from ? load(from + c, left) : Floats{};
    for (int i = 0; i < kCount; i++) sum += factors[i] * load(rows[i] + c, left);
    store(to + c, sum, left);
  };
  i64 c = 0;
  for (; c + kLanes <= columns; c += kLanes) add(c, kLanes);
  if (c < columns) add(c, columns - c);
}

constexpr int kRowsTogether = 4;

template <int kCount = kRowsTogether, class... Arguments>
SPARSECL_INLINE void add_last_rows(i64 count, const Arguments&... arguments) {
  if (count == kCount) return add_rows<kCount>(arguments...);
  if constexpr (kCount > 0) add_last_rows<kCount - 1>(count, arguments...);
}

// Reads a few whole rows side by side, which the hardware prefetches well.
template <class T>
void sum_by_rows(const Bags<T>& bags, i64 begin, i64 end, const Table<T>& table, i64 first, i64 columns,
                 const T* bias, T* out) {
  const Scratch<float> sums(columns);
  for (i64 bag = begin; bag < end; bag++) {
    i64 entry = bags.start(bag);
    const i64 stop = bags.start(bag + 1);
    T* to = out + bag * table.columns;
    if (stop - entry <= kRowsTogether) {
      add_last_rows(stop - entry, bags, entry, table, first, columns, bias, to);
      continue;
    }
    add_rows<kRowsTogether>(bags, entry, table, first, columns, bias, sums.data());
    while (stop - (entry += kRowsTogether) > kRowsTogether)
      add_rows<kRowsTogether>(bags, entry, table, first, columns, sums.data(), sums.data());
    add_last_rows(stop - entry, bags, entry, table, first, columns, sums.data(), to);
  }
}

// Rows so short that a bag's sums stay in registers.
constexpr int kShortVectors = kRegisters * 5 / 8;

template <int kVectors = 1, class T>
void sum_short_rows(const Bags<T>& bags, i64 begin, i64 end, const Table<T>& table, const T* bias, T* out) {
  constexpr i64 kLast = (kVectors - 1) * kLanes;
  const i64 columns = table.columns;
  if constexpr (kVectors < kShortVectors)
    if (columns > kLast + kLanes) return sum_short_rows<kVectors + 1>(bags, begin, end, table, bias, out);
  const T* const table_end = table.row(table.rows);
  for (i64 bag = begin; bag < end; bag++) {
    Floats sums[kVectors] = {};
    for (i64 entry = bags.start(bag), stop = bags.start(bag + 1); entry < stop; entry++) {
      const float factor = to_float(bags.factors[entry]);
      const T* row = table.row(bags.rows[entry]);
#pragma GCC unroll 32
      for (int v = 0; v < kVectors - 1; v++) sums[v] += factor * load(row + v * kLanes);
      // What is read from the next row is never stored.
      sums[kVectors - 1] += factor * load(row + kLast, table_end - row - kLast);
    }
#pragma GCC unroll 32
    for (i64 c = 0; c <= kLast; c += kLanes) {
      const i64 left = c < kLast ? kLanes : columns - c;
      store(out + bag * columns + c, bias ? sums[c / kLanes] + load(bias + c, left) : sums[c / kLanes], left);
    }
  }
}

template <class T>
void sum_bags(const Bags<T>& bags, const Table<T>& table, const T* bias, T* out) {
  const i64 entries = bags.start(bags.count), columns = table.columns;
  if (const i64 rows = tile_rows(bags, table)) return sum_by_tiles(bags, table, rows, bias, out);

  const i64 parts = part_count((entries + bags.count) * round_up(columns, kLanes), kProductsPerThread);
  const auto column = [&](i64 part) { return std::min(round_up(columns * part / parts, kLanes), columns); };
  parallel_parts(parts, [&](i64 part) {
    const i64 begin = bags.boundary(part, parts), end = bags.boundary(part + 1, parts), first = column(part);
    if (columns <= kShortVectors * kLanes)
      sum_short_rows(bags, begin, end, table, bias, out);
    else if (bags.count >= 4 * parts)
      sum_by_rows(bags, begin, end, table, 0, columns, bias, out);
    else
      sum_by_rows(bags, 0, bags.count, table, first, column(part + 1) - first, bias ? bias + first : nullptr,
                  out + first);
  });
}

void winners_product(Buffer values, Buffer indices, Buffer weight, Buffer bias, i64 batch, i64 k, i64 units,
                     i64 features, Buffer out) {
  with_float_type(values, [&](auto element) {
    using T = decltype(element);
    const Bags<T> bags{batch, k, nullptr, checked_indices(indices, batch * k, units),
                       values.as<const T>(batch * k)};
    const Table<T> table{weight.as<const T>(units * features), units, features};
    sum_bags(bags, table, bias.as_optional<const T>(features), out.as<T>(batch * features));
  });
}

void winners_outer(Buffer values, Buffer indices, Buffer a, i64 batch, i64 k, i64 units, i64 features,
                   Buffer out) {
  with_float_type(values, [&](auto element) {
    using T = decltype(element);
    const i64 entries = batch * k, *unit = checked_indices(indices, entries, units);
    const T* value = values.as<const T>(entries);

    // A stable counting sort, so each unit sums its samples in one order.
    const Scratch<i64> starts(units + 2), samples(entries);
    const Scratch<T> factors(entries);
    std::fill_n(starts.data(), units + 2, 0);
    for (i64 entry = 0; entry < entries; entry++) starts[unit[entry] + 2]++;
    std::partial_sum(starts.data(), starts.data() + units + 2, starts.data());
    for (i64 sample = 0; sample < batch; sample++)
      for (i64 entry = sample * k; entry < (sample + 1) * k; entry++) {
        const i64 place = starts[unit[entry] + 1]++;
        samples[place] = sample, factors[place] = value[entry];
      }

    const Bags<T> bags{units, 0, starts.data(), samples.data(), factors.data()};
    const Table<T> table{a.as<const T>(batch * features), batch, features};
    sum_bags<T>(bags, table, nullptr, out.as<T>(units * features));
  });
}

const Exports exports([](py::module_& module) {
  module.def("winners_product", winners_product, Kernel());
  module.def("winners_outer", winners_outer, Kernel());
});

}  // namespace
}  // namespace sparsecl::winners
