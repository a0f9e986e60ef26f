// The transpose of a sum of bags: each bag adds its own row of a table to the sums that its entries name. For
// short rows, that takes less time than sorting the entries would.
#pragma once

#include "bags.h"
#include "sparse/registers.h"

namespace sparsecl::winners {

constexpr int kMostSpreadVectors = 8;

template <class T>
bool spreading_pays(const Bags<T>& bags, const Table<T>& table, i64 targets) {
  constexpr i64 kCachedVectors = (512 << 10) / sizeof(Floats);
  const i64 vectors = ceil_div(table.columns, kLanes);
  return vectors <= kMostSpreadVectors && targets * vectors <= kCachedVectors &&
         2 * targets <= bags.entries();
}

// `out` is `(targets, table.columns)`. Each thread keeps its own sums.
template <class T>
void spread_bags(const Bags<T>& bags, const Table<T>& table, i64 targets, T* out) {
  const i64 columns = table.columns, vectors = ceil_div(columns, kLanes), size = targets * vectors;
  const i64 parts = part_count(bags.entries(), std::max(kProductsPerThread / kLanes, 2 * targets));
  const Scratch<Floats> copies(parts * size);
  parallel_parts(parts, [&](i64 part) {
    Floats* const sums = &copies[part * size];
    std::fill_n(sums, size, Floats{});
    const sparse::Range own = bags.share(part, parts);
    sparse::with_constant<kMostSpreadVectors>(vectors, [=](auto count) {
      for (i64 bag = own.begin; bag < own.end; bag++) {
        Floats row[count()];
        for (int v = 0; v < count(); v++) row[v] = load(table.row(bag) + v * kLanes, columns - v * kLanes);
        for (i64 entry = bags.start(bag), end = bags.start(bag + 1); entry < end; entry++) {
          const float factor = to_float(bags.factors[entry]);
          Floats* const sum = sums + bags.rows[entry] * count();
          for (int v = 0; v < count(); v++) sum[v] += factor * row[v];
        }
      }
    });
  });
  parallel_for(targets, kProductsPerThread / (parts * vectors * kLanes), [&](i64 begin, i64 end) {
    for (i64 target = begin; target < end; target++)
      for (i64 v = 0; v < vectors; v++) {
        Floats sum = {};
        for (i64 part = 0; part < parts; part++) sum += copies[part * size + target * vectors + v];
        store(out + target * columns + v * kLanes, sum, columns - v * kLanes);
      }
  });
}

}  // namespace sparsecl::winners
