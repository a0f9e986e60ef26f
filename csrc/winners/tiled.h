// Sums of bags that read each row many times. The table is copied a tile at a time, some rows of one strip,
// and every bag takes what it needs from a tile while that is in cache.
#pragma once

#include <numeric>

#include "bags.h"
#include "sparse/machine.h"

namespace sparsecl::winners {

// Bags are sorted in groups, and a band of groups keeps its sums in the second-level cache.
constexpr i64 kFewestInGroup = 16, kMostInGroup = 128, kBandBags = 1024;
constexpr i64 kTallestTable = 1 << 23;  // so that a row's tile is found without a division

inline bool tiles_can_hold(i64 entries, i64 rows) { return entries <= UINT32_MAX && rows <= kTallestTable; }

// The height of a tile, or 0 where tiles do not pay.
template <class T>
i64 tile_rows(const Bags<T>& bags, const Table<T>& table) {
  constexpr i64 kTallest = (512 << 10) / kStripRowBytes, kEntriesPerVisit = 8;
  constexpr double kSorting = 17, kVisit = 6, kStart = 30000;  // cycles: an entry, a bag at a tile, a call
  const i64 entries = bags.entries();
  if (!entries || !tiles_can_hold(entries, table.rows)) return 0;
  const double density = double(entries) / bags.count / table.rows;
  const i64 wanted = std::clamp<double>(kEntriesPerVisit / density,
                                        sparse::level1_cache_bytes() * 3 / 4 / kStripRowBytes, kTallest);
  // A short table is best taken whole, which spares the partial sums.
  const i64 tiles = table.rows <= std::min(4 * wanted, kTallest) ? 1 : ceil_div(table.rows, wanted);
  const double visits = double(bags.count) * tiles * ceil_div(table.columns, kStripColumns);
  const double extra = kStart + kSorting * entries + kVisit * visits;
  const bool pays = table.is_transposed || table.strips_pay(entries, ceil_div(bags.count, kBandBags), extra);
  return pays ? ceil_div(table.rows, tiles) : 0;
}

// A group's entries by tile, and its bags by their number of entries there, so that loop exits are predicted.
struct TiledGroup {
  struct Entry {
    uint32_t offset;  // of its row in the tile
    float factor;
  };
  struct Visit {
    uint32_t bag, length;  // the bag counts from its band's first
  };

  i64 size;
  Entry* entries;
  Visit* visits;          // `size` a tile
  uint32_t* tile_starts;  // in `entries`

  template <class T>
  void fill(const Bags<T>& bags, i64 first_bag, uint32_t rows, i64 tiles) {
    constexpr uint32_t kLongest = 127;
    const uint64_t reciprocal = ceil_div(i64(1) << 40, rows);
    const auto for_each_entry = [&, size = size](auto body) {
      for (i64 bag = 0; bag < size; bag++)
        for (i64 e = bags.start(first_bag + bag), end = bags.start(first_bag + bag + 1); e < end; e++) {
          const uint32_t tile = bags.rows[e] * reciprocal >> 40;
          body(e, tile * size + bag, bags.rows[e] - tile * rows);
        }
    };
    const Scratch<uint32_t> cells(tiles * size);  // lengths at first, then cursors
    std::fill_n(cells.data(), tiles * size, 0);
    for_each_entry([&](i64, i64 cell, uint32_t) { cells[cell]++; });
    for (uint32_t tile = 0, next = 0; tile < tiles; tile++) {
      uint32_t *own = &cells[tile * size], places[kLongest + 2] = {};
      Visit* sorted = visits + tile * size;
      for (i64 bag = 0; bag < size; bag++) places[std::min(own[bag], kLongest) + 1]++;
      std::partial_sum(places, places + kLongest + 1, places);
      for (i64 bag = 0; bag < size; bag++)
        sorted[places[std::min(own[bag], kLongest)]++] = {uint32_t((first_bag + bag) % kBandBags), own[bag]};
      tile_starts[tile] = next;
      for (i64 i = 0; i < size; i++) next += std::exchange(own[sorted[i].bag - first_bag % kBandBags], next);
    }
    for_each_entry([&](i64 e, i64 cell, uint32_t row) {
      entries[cells[cell]++] = {uint32_t(row * kStripRowBytes), to_float(bags.factors[e])};
    });
  }

  // Calls `take(bag, its sums over the tile)`, and `between()` once for each bag.
  template <class Take, class Between>
  SPARSECL_INLINE void sweep(i64 tile, const float* packed, Take take, Between&& between) const {
    const Entry* entry = entries + tile_starts[tile];
    for (const Visit *visit = visits + tile * size, *last = visit + size; visit < last; visit++) {
      between();
      Floats sums[kStripVectors] = {};
      for (const Entry* end = entry + visit->length; entry < end; entry++) {
        const float* row = packed + entry->offset / sizeof(float);
#pragma GCC unroll 8
        for (int v = 0; v < kStripVectors; v++) sums[v] += entry->factor * load(row + v * kLanes);
      }
      take(visit->bag, sums);
    }
  }
};

// One band's sums over the strip at column `first`. `bias` and `out` start at that column.
template <class T>
void sum_strip(const TiledGroup* groups, const TiledGroup* end, const Table<T>& table, i64 rows, i64 first,
               const T* bias, float* packed, Floats* totals, T* out) {
  const i64 left = table.columns - first, stride = table.columns;
  for (i64 tile = 0, row = 0; row < table.rows; tile++, row += rows) {
    const bool is_last = row + rows >= table.rows;
    table.pack_strip(row, std::min(rows, table.rows - row), first, packed);
    // The next tile is fetched meanwhile. Past the table's end, a prefetch does nothing.
    uintptr_t ahead =
        uintptr_t(table.data) + sizeof(T) * (is_last ? first + kStripColumns : (row + rows) * stride + first);
    const uintptr_t stop = ahead + (table.is_transposed ? 0 : sizeof(T) * rows * stride);
    const auto fetch = [&] {
      if (ahead == stop) return;
      for (size_t byte = 0; byte < kStripColumns * sizeof(T); byte += kCacheLine)
        __builtin_prefetch((const void*)(ahead + byte), 0, 2);
      ahead += sizeof(T) * stride;
    };
    const auto sweep = [&](auto take) {
      for (const TiledGroup* group = groups; group < end; group++)
        group->sweep(
            tile, packed,
            [=](i64 bag, const Floats(&sums)[kStripVectors]) {
#pragma GCC unroll 8
              for (int v = 0; v < kStripVectors; v++)
                take(bag, v * kLanes, sums[v], totals[bag * kStripVectors + v]);
            },
            fetch);
    };
    if (is_last)
      sweep([=](i64 bag, i64 c, Floats sum, Floats& total) {
        if (tile) sum += total;
        store(out + bag * stride + c, bias ? sum + load(bias + c, left - c) : sum, left - c);
      });
    else if (tile)
      sweep([](i64, i64, Floats sum, Floats& total) { total += sum; });
    else
      sweep([](i64, i64, Floats sum, Floats& total) { total = sum; });
  }
}

template <class T>
void sum_by_tiles(const Bags<T>& bags, const Table<T>& table, i64 rows, const T* bias, T* out) {
  i64 group_bags = kMostInGroup;
  while (group_bags > kFewestInGroup && bags.count < 2 * group_bags * thread_count()) group_bags /= 2;
  const i64 tiles = ceil_div(table.rows, rows), count = ceil_div(bags.count, group_bags);
  const i64 band_groups = kBandBags / group_bags;
  const Scratch<TiledGroup::Entry> entries(bags.entries());
  const Scratch<TiledGroup::Visit> visits(bags.count * tiles);
  const Scratch<uint32_t> tile_starts(count * tiles);
  std::vector<TiledGroup> groups(count);
  parallel_parts(count, [&](i64 group) {
    const i64 bag = group * group_bags;
    groups[group] = {std::min(group_bags, bags.count - bag), &entries[bags.start(bag)], &visits[bag * tiles],
                     &tile_starts[group * tiles]};
    groups[group].fill(bags, bag, rows, tiles);
  });

  const i64 bands = ceil_div(count, band_groups), strips = ceil_div(table.columns, kStripColumns);
  parallel_for(bands * strips, 1, [&](i64 begin, i64 end) {
    const Scratch<float> packed(rows * kStripColumns);
    const Scratch<Floats> totals(std::min(bags.count, kBandBags) * kStripVectors);
    for (i64 task = begin; task < end; task++) {
      const i64 first = task % strips * kStripColumns, group = task / strips * band_groups;
      sum_strip(&groups[group], groups.data() + std::min(group + band_groups, count), table, rows, first,
                bias ? bias + first : nullptr, packed.data(), totals.data(),
                out + group * group_bags * table.columns + first);
    }
  });
}

}  // namespace sparsecl::winners
