// The gathering product and its outer product.
#include <numeric>

#include "exported.h"
#include "indices.h"
#include "tiled.h"

namespace sparsecl::winners {
namespace {

// A bag's sums over this many vectors of columns stay in registers.
constexpr int kMostVectors = kRegisters * 3 / 4;

// Sums the bags from `begin` to `end` over the columns from `first` to `last`, at most kMostVectors.
template <int kVectors = 1, class T>
void sum_run(const Bags<T>& bags, i64 begin, i64 end, const Table<T>& table, i64 first, i64 last,
             const T* bias, T* out) {
  constexpr i64 kLast = (kVectors - 1) * kLanes, kAhead = kVectors < 4 ? 32 : 12;
  if constexpr (kVectors < kMostVectors)
    if (last - first > kLast + kLanes)
      return sum_run<kVectors + 1>(bags, begin, end, table, first, last, bias, out);
  const T* const table_end = table.row(table.rows);
  const i64 last_entry = bags.start(end) - 1;
  for (i64 bag = begin; bag < end; bag++) {
    Floats sums[kVectors] = {};
    for (i64 entry = bags.start(bag), stop = bags.start(bag + 1); entry < stop; entry++) {
      const float factor = to_float(bags.factors[entry]);
      const T *row = table.row(bags.rows[entry]) + first,
              *later = table.row(bags.rows[std::min(entry + kAhead, last_entry)]) + first;
#pragma GCC unroll 32
      for (i64 c = 0; c <= kLast; c += kLanes) {
        if (c * sizeof(T) % kCacheLine == 0) __builtin_prefetch(later + c);
        // What the last vector reads beyond the run is never stored.
        sums[c / kLanes] += factor * load(row + c, c < kLast ? kLanes : table_end - row - c);
      }
    }
#pragma GCC unroll 32
    for (int v = 0; v < kVectors; v++) {
      const i64 c = first + v * kLanes, left = v + 1 < kVectors ? kLanes : last - c;
      store(out + bag * table.columns + c, bias ? sums[v] + load(bias + c, left) : sums[v], left);
    }
  }
}

template <class T>
void sum_bags(const Bags<T>& bags, const Table<T>& table, const T* bias, T* out) {
  constexpr i64 kBagsTogether = 64;  // few enough that their sums are written while their pages are fresh
  if (const i64 rows = tile_rows(bags, table)) return sum_by_tiles(bags, table, rows, bias, out);

  const i64 vectors = ceil_div(table.columns, kLanes);
  const i64 parts = part_count((bags.start(bags.count) + bags.count) * vectors * kLanes, kProductsPerThread);
  const bool share_columns = bags.count < 4 * parts && vectors >= 4 * parts;
  const i64 runs = round_up(ceil_div(vectors, kMostVectors), share_columns ? parts : 1);
  const auto column = [&](i64 run) { return std::min(vectors * run / runs * kLanes, table.columns); };
  const auto sum_block = [&](i64 begin, i64 end, i64 first_run, i64 last_run) {
    for (i64 bag = begin; bag < end; bag += kBagsTogether)
      for (i64 run = first_run; run < last_run; run++)
        sum_run(bags, bag, std::min(bag + kBagsTogether, end), table, column(run), column(run + 1), bias,
                out);
  };
  parallel_parts(parts, [&](i64 part) {
    if (share_columns) return sum_block(0, bags.count, runs * part / parts, runs * (part + 1) / parts);
    sum_block(bags.boundary(part, parts), bags.boundary(part + 1, parts), 0, runs);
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

const Exported exported[] = {
    {"winners_product", winners_product},
    {"winners_outer", winners_outer},
};

}  // namespace
}  // namespace sparsecl::winners
