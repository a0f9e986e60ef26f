// The gathering product and its outer product.
#include "exported.h"
#include "spread.h"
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
  const bool fetches = kVectors >= 4 || table.bytes() > 4 << 20;  // loads of short rows overlap anyway
  const auto add = [&](i64 entry, Floats(&sums)[kVectors]) __attribute__((always_inline)) {
    const float factor = to_float(bags.factors[entry]);
    const T* row = table.row(bags.rows[entry]) + first;
    const T* later = fetches ? table.row(bags.rows[std::min(entry + kAhead, last_entry)]) + first : row;
#pragma GCC unroll 32
    for (i64 c = 0; c <= kLast; c += kLanes) {
      if (fetches && c * sizeof(T) % kCacheLine == 0) __builtin_prefetch(later + c);
      // What the last vector reads beyond the run is never stored.
      sums[c / kLanes] += factor * load(row + c, c < kLast ? kLanes : table_end - row - c);
    }
  };
  for (i64 bag = begin; bag < end; bag++) {
    Floats sums[kVectors] = {};
    i64 entry = bags.start(bag);
    const i64 stop = bags.start(bag + 1);
    if constexpr (kVectors < 4) {  // so few sums would wait on their own additions
      Floats others[kVectors] = {};
      for (; entry + 1 < stop; entry += 2) add(entry, sums), add(entry + 1, others);
      for (int v = 0; v < kVectors; v++) sums[v] += others[v];
    }
    for (; entry < stop; entry++) add(entry, sums);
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
  if (table.is_transposed) {  // and too large for tiles
    const Scratch<T> rows(table.rows * table.columns);
    transpose_block(table.data, table.rows, table.columns, table.rows, rows.data(), table.columns);
    return sum_bags(bags, Table<T>{rows.data(), table.rows, table.columns}, bias, out);
  }

  const i64 vectors = ceil_div(table.columns, kLanes);
  const i64 parts = part_count((bags.entries() + bags.count) * vectors * kLanes, kProductsPerThread);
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
    const sparse::Range own = bags.share(part, parts);
    if (bias || 2 * bags.entries() > bags.count) return sum_block(own.begin, own.end, 0, runs);
    // Most bags are empty, and each run of those is cleared at once.
    for (i64 bag = own.begin; bag < own.end; bag++) {
      const i64 first = bag;
      while (bag < own.end && bags.start(bag + 1) == bags.start(bag)) bag++;
      std::fill_n((char*)(out + first * table.columns), (bag - first) * table.columns * sizeof(T), 0);
      if (bag < own.end) sum_block(bag, bag + 1, 0, runs);
    }
  });
}

// With `transposed`, `weight` is `(features, units)`.
void winners_product(Buffer values, Buffer indices, Buffer lengths, Buffer weight, Buffer bias, i64 batch,
                     i64 units, i64 features, bool transposed, Buffer out) {
  const Samples samples(indices, lengths, batch, units);
  with_float_type(values, [&](auto element) {
    using T = decltype(element);
    const Table<T> whole{weight.as<const T>(units * features), units, features, transposed};
    const T* shifts = bias.as_optional<const T>(features);
    T* sums = out.as<T>(batch * features);
    with_rows_in_reach(
        samples.bags(values.as<const T>(indices.size)), whole,
        [&](const Bags<T>& bags, const Table<T>& table) { sum_bags(bags, table, shifts, sums); });
  });
}

// The entries bucketed by unit. The counting sort is stable, so each unit sums its samples in one order.
template <class T>
class UnitBags {
 public:
  UnitBags(const Bags<T>& by_sample, i64 units)
      : units_(units), starts_(units + 1), samples_(by_sample.entries()), factors_(by_sample.entries()) {
    const i64 batch = by_sample.count, *unit = by_sample.rows;
    const i64 parts =
        std::min(part_count(by_sample.entries(), std::max(sparse::kEntriesPerThread, units)), batch + !batch);
    const Scratch<i64> cursors(parts * units);  // each thread's counts at first
    parallel_parts(parts, [&](i64 part) {
      const sparse::Range own = by_sample.share(part, parts);
      i64* counts = cursors.data() + part * units;
      std::fill_n(counts, units, 0);
      for (i64 entry = by_sample.start(own.begin), end = by_sample.start(own.end); entry < end; entry++)
        counts[unit[entry]]++;
    });
    starts_[0] = 0;
    for (i64 u = 0, next = 0; u < units; starts_[++u] = next)
      for (i64 part = 0; part < parts; part++) next += std::exchange(cursors[part * units + u], next);
    parallel_parts(parts, [&](i64 part) {
      const sparse::Range own = by_sample.share(part, parts);
      i64 *cursor = cursors.data() + part * units, *samples = samples_.data();
      T* factors = factors_.data();
      for (i64 sample = own.begin; sample < own.end; sample++)
        for (i64 entry = by_sample.start(sample), end = by_sample.start(sample + 1); entry < end; entry++) {
          const i64 place = cursor[unit[entry]]++;
          samples[place] = sample, factors[place] = by_sample.factors[entry];
        }
    });
  }

  Bags<T> bags() const { return {units_, 0, starts_.data(), samples_.data(), factors_.data()}; }

 private:
  const i64 units_;
  const Scratch<i64> starts_, samples_;
  const Scratch<T> factors_;
};

// `sum_bags` into an output of `(columns, bags)`. A thread takes a strip, which is whole rows of that.
template <class T>
void sum_bags_transposed(const Bags<T>& bags, const Table<T>& table, T* out) {
  constexpr i64 kBlock = 64;  // bags whose sums are turned while they are in the first-level cache
  const i64 work = (bags.entries() + bags.count + 1) * kStripColumns;
  parallel_for(ceil_div(table.columns, kStripColumns), kProductsPerThread / work, [&](i64 begin, i64 end) {
    const Scratch<float> strip(table.rows * kStripColumns), block(kBlock * kStripColumns);
    for (i64 c = begin * kStripColumns; c < end * kStripColumns; c += kStripColumns) {
      table.pack_strip(0, table.rows, c, strip.data());
      for (i64 first = 0; first < bags.count; first += kBlock) {
        const i64 count = std::min(kBlock, bags.count - first);
        for (i64 bag = 0; bag < count; bag++) {
          Floats sums[kStripVectors] = {};
          for (i64 e = bags.start(first + bag), stop = bags.start(first + bag + 1); e < stop; e++)
            for (int v = 0; v < kStripVectors; v++)
              sums[v] += to_float(bags.factors[e]) * load(&strip[bags.rows[e] * kStripColumns + v * kLanes]);
          for (int v = 0; v < kStripVectors; v++) store(&block[bag * kStripColumns + v * kLanes], sums[v]);
        }
        transpose_block(block.data(), kStripColumns, count, std::min(kStripColumns, table.columns - c),
                        out + c * bags.count + first, bags.count);
      }
    }
  });
}

// With `transposed`, `out` is `(features, units)`.
void winners_outer(Buffer values, Buffer indices, Buffer lengths, Buffer a, i64 batch, i64 units,
                   i64 features, bool transposed, Buffer out) {
  const Samples samples(indices, lengths, batch, units);
  with_float_type(values, [&](auto element) {
    using T = decltype(element);
    const Bags<T> bags = samples.bags(values.as<const T>(indices.size));
    const Table<T> table{a.as<const T>(batch * features), batch, features};
    T* sums = out.as<T>(units * features);
    if (!features) return;
    if (features > 1 && !transposed && spreading_pays(bags, table, units))
      return spread_bags(bags, table, units, sums);
    if (features > 1) {
      const UnitBags<T> by_unit(bags, units);
      return transposed ? sum_bags_transposed(by_unit.bags(), table, sums)
                        : sum_bags<T>(by_unit.bags(), table, nullptr, sums);
    }
    // A bias's gradient would not repay the sort.
    const Scratch<float> row(units);
    std::fill_n(row.data(), units, 0.f);
    for (i64 sample = 0; sample < batch; sample++)
      add_winners(bags, sample, to_float(table.data[sample]), row.data());
    round_row(row.data(), units, sums);
  });
}

const Exported exported[] = {
    {"winners_product", winners_product},
    {"winners_outer", winners_outer},
};

}  // namespace
}  // namespace sparsecl::winners
