// Packs a weight for the microkernels that will be quickest on it.
#include "plan.h"

#include "exported.h"
#include "parallel.h"

namespace sparsecl::int8 {
namespace {

struct Entry {
  int32_t place;  // among a sample's levels
  int32_t weight;
};
using Row = std::vector<Entry>;

// The weight as given: dense, or in compressed rows whose indices are yet to be checked.
struct Matrix {
  const int8_t* values;
  const i64* crow;
  const int32_t* col;
  i64 nnz, rows;
  Patch patch;

  // Its nonzero entries by place. Rows beyond the last are empty.
  void read(i64 row, Row& entries) const {
    entries.clear();
    if (row >= rows) return;
    const i64 columns = patch.columns(),
              first_channel = row / (rows / patch.groups) * (patch.channels / patch.groups);
    const i64 begin = crow ? crow[row] : row * columns, end = crow ? crow[row + 1] : begin + columns;
    if (begin < 0 || begin > end || end > nnz)
      throw std::out_of_range("a pattern's row offsets are out of order");
    for (i64 i = begin, previous = -1; i < end; i++) {
      const i64 column = crow ? col[i] : i - begin;
      if (column <= previous || column >= columns)
        throw std::out_of_range("a pattern's columns must ascend in each row, and lie inside its shape");
      previous = column;
      if (values[i]) entries.push_back({int32_t(first_channel + place_of(column)), values[i]});
    }
    if (patch.taps > 1)
      std::sort(entries.begin(), entries.end(), [](Entry a, Entry b) { return a.place < b.place; });
  }

  i64 place_of(uint32_t column) const {
    if (patch.taps == 1) return column;
    const uint32_t taps = patch.taps, run = patch.run, tap = column % taps;
    return tap / run * patch.run_bytes() + tap % run * patch.channels + column / taps;
  }
};

// Hands out a row's entries from left to right.
struct Cursor {
  const Entry *at, *end;

  Cursor() = default;
  explicit Cursor(const Row& row) : at(row.data()), end(at + row.size()) {}
  i64 next_place() const { return at == end ? INT32_MAX : at->place; }

  // Those before `limit`, ordered so that no pair saturates, with zeros where they are needed for that.
  void take(i64 limit, Row& taken) {
    const Entry* first = at;
    while (next_place() < limit) at++;
    taken.assign(first, at);
    if constexpr (kPairsSaturate) pair_exactly(taken);
  }

  // Those in the four columns from `place` on, as a dot product takes them.
  uint32_t take_quad(i64 place) {
    uint32_t quad = 0;
    for (; next_place() < place + 4; at++) quad |= uint32_t(uint8_t(at->weight)) << 8 * (at->place - place);
    return quad;
  }

  // Opposite signs never saturate, so the extremes go together, and only what is left has one sign.
  static void pair_exactly(Row& entries) {
    std::sort(entries.begin(), entries.end(), [](Entry a, Entry b) { return a.weight < b.weight; });
    const i64 count = entries.size();
    for (i64 low = 0, high = count - 1; low <= high;) {
      const Entry a = entries[low], b = entries[high];
      if (low < high && is_exact_pair(a.weight, b.weight)) {
        entries.push_back(a), entries.push_back(b), low++, high--;
      } else {
        const Entry larger = entries[a.weight + b.weight < 0 ? low++ : high--];
        entries.push_back(larger), entries.push_back({larger.place, 0});
      }
    }
    entries.erase(entries.begin(), entries.begin() + count);
  }
};

bool is_exact_quad(uint32_t quad) {
  return is_exact_pair(int8_t(quad), int8_t(quad >> 8)) &&
         is_exact_pair(int8_t(quad >> 16), int8_t(quad >> 24));
}

// A quad that could saturate takes two steps: its even columns, then its odd ones.
constexpr uint32_t kEvenColumns = 0x00ff00ff;

using Band = std::array<Row, kBand>;

void read_band(const Matrix& matrix, i64 band, Band& rows) {
  for (int r = 0; r < kBand; r++) matrix.read(band * kBand + r, rows[r]);
}

// ---- Panels

void take_steps(Cursor& cursor, i64 left, Row& taken, std::vector<Step>& steps) {
  cursor.take(left + kTile, taken);
  steps.assign(ceil_div(taken.size(), 4), {});
  for (size_t i = 0; i < taken.size(); i++) {
    steps[i / 4].weights[i % 4] = taken[i].weight;
    steps[i / 4].offsets[i % 4] = (taken[i].place - left) * kPanel;
  }
}

void take_steps(Cursor& cursor, i64 left, Row&, std::vector<QuadStep>& steps) {
  steps.clear();
  while (cursor.next_place() < left + kTile) {
    const i64 place = cursor.next_place() & -4;
    const auto add = [&](uint32_t quad) {
      steps.push_back({{}, uint16_t((place - left) * kPanel)});
      std::memcpy(steps.back().weights, &quad, 4);
    };
    if (const uint32_t quad = cursor.take_quad(place); is_exact_quad(quad))
      add(quad);
    else
      add(quad & kEvenColumns), add(quad & ~kEvenColumns);
  }
}

// Sorted by length, the rows of a pair need little padding, and the loops' ends are easy to predict.
template <class AnyStep>
void pack_panels(const Band& rows, int count, i64 width, PanelBand& band, std::vector<AnyStep>& stream) {
  std::vector<Cursor> cursors(rows.begin(), rows.begin() + count);
  std::vector<std::vector<AnyStep>> steps(count);
  std::vector<uint32_t> order(count);
  Row taken;
  for (i64 left = 0; left < width; left += kTile) {
    for (int r = 0; r < count; r++)
      take_steps(cursors[r], left, taken, steps[r]), order[r] = steps[r].size() << 8 | r;
    std::sort(order.begin(), order.end());
    for (int i = 0; i < count; i += 2) {
      const RowPair pair{{uint8_t(order[i]), uint8_t(order[i + 1])}, uint16_t(order[i + 1] >> 8)};
      if (left && !pair.steps) continue;
      band.pairs.push_back(pair);
      for (size_t s = 0; s < pair.steps; s++)
        for (const int r : pair.rows) stream.push_back(s < steps[r].size() ? steps[r][s] : AnyStep{});
    }
    band.tile_ends.push_back(band.pairs.size());
  }
  stream.shrink_to_fit();
}

// ---- Slices

using Slice = std::array<Cursor, kLanes>;

Slice slice_at(const Row* rows) {
  Slice slice;
  for (int r = 0; r < kLanes; r++) slice[r] = Cursor(rows[r]);
  return slice;
}

// Calls `body(place)` for each run of `width` columns that holds an entry. It must take that run's entries.
template <class Body>
void for_each_run(Slice& slice, i64 width, Body body) {
  while (true) {
    i64 place = INT32_MAX;
    for (const Cursor& cursor : slice) place = std::min(place, cursor.next_place());
    if (place == INT32_MAX) return;
    body(place & -width);
  }
}

uint32_t offset_in_group(i64 place) { return place / kBytes * kGroup * kBytes + place % kBytes; }

void pack_windows(Slice slice, SliceBand& band) {
  Row taken;
  for_each_run(slice, kWindow, [&](i64 left) {
    const size_t first = band.offsets.size();
    for (int r = 0; r < kLanes; r++) {
      slice[r].take(left + kWindow, taken);
      const size_t steps = std::max<size_t>(band.offsets.size(), first + ceil_div(taken.size(), 4));
      band.offsets.resize(steps, offset_in_group(left)), band.vectors.resize(2 * steps);
      for (size_t i = 0; i < taken.size(); i++) {
        Bytes* step = &band.vectors[2 * (first + i / 4)];
        step[0][4 * r + i % 4] = taken[i].weight, step[1][4 * r + i % 4] = taken[i].place - left;
      }
    }
  });
}

void pack_blocks(Slice slice, SliceBand& band) {
  for_each_run(slice, 4, [&](i64 left) {
    const auto add = [&](Words quads) {
      band.offsets.push_back(offset_in_group(left)), band.vectors.push_back((Bytes)quads);
    };
    Words quads{};
    bool exact = true;
    for (int r = 0; r < kLanes; r++) exact &= is_exact_quad(quads[r] = slice[r].take_quad(left));
    if (exact)
      add(quads);
    else
      add(quads & kEvenColumns), add(quads & ~kEvenColumns);
  });
}

// ---- The choice

// How many steps of each kind a weight would take, but for padding against saturation.
struct Census {
  i64 singles = 0, quads = 0, windows = 0, blocks = 0;

  void add(Slice slice) {
    for_each_run(slice, kWindow, [&](i64 left) {
      i64 longest = 0;
      uint32_t any = 0;
      for (Cursor& cursor : slice) {
        const Entry* first = cursor.at;
        uint32_t own = 0;
        for (; cursor.next_place() < left + kWindow; cursor.at++) own |= 1u << (cursor.at->place - left) / 4;
        longest = std::max<i64>(longest, cursor.at - first), any |= own;
        singles += cursor.at - first, quads += __builtin_popcount(own);
      }
      windows += ceil_div(longest, 4), blocks += __builtin_popcount(any);
    });
  }
};

// Costs are in vector instructions for a whole panel. A load that must wait its turn counts as two.
void choose(Plan& plan, const Census& census) {
  constexpr double kDot = kPairsSaturate ? 3 : kHasLookup ? 2 : 6;
  const double rows = plan.rows, width = plan.patch.bytes(), tiles = ceil_div(width, kTile);
  const double singles = (census.singles / 4. + rows * tiles / 2) * (4 * kDot + 6);
  const double quads = census.quads * (4 * kDot + 3);
  const double panels = std::min(singles, quads) + rows * (24 + 16 * tiles) + 16 * width;
  const double windows = census.windows * kPanel * (kDot + 1), blocks = census.blocks * kPanel * kDot;
  const double slices = kHasLookup ? std::min(windows, blocks) : blocks;
  plan.quads = quads < singles, plan.windows = slices < blocks;
  if (panels < slices) plan.fewest_for_panel = panels / slices * kPanel + 1;
  plan.cost = (std::min(panels, slices) + 32 * (rows + width)) / 4;
}

int32_t checked_sum(const Row& row) {
  i64 sum = 0, magnitude = 0;
  for (const Entry entry : row) sum += entry.weight, magnitude += std::abs(entry.weight);
  require(magnitude <= INT32_MAX / 255,
          "an int8 weight has a row whose sum could overflow 32 bits: its magnitudes must total less than "
          "8,421,505");
  return sum;
}

// `values` holds the int8 weights as bytes. Without `crow` and `col`, it holds all of them.
Opaque int8_plan(Buffer values, Buffer crow, Buffer col, i64 rows, i64 channels, i64 taps, i64 run,
                 i64 groups) {
  constexpr i64 kWidest = 1 << 26;
  require(rows > 0 && rows <= INT32_MAX && channels > 0 && run > 0 && taps > 0 && groups > 0 &&
              taps % run == 0 && rows % groups == 0 && channels % groups == 0,
          "an int8 weight's sizes do not fit together");
  Plan plan{rows, {channels, taps, run, groups}};
  require(channels <= kWidest && taps <= kWidest && plan.patch.bytes() <= kWidest,
          "an int8 weight may have at most 67,108,864 inputs");
  const i64 nnz = crow.present ? col.size : rows * plan.patch.columns();
  const Matrix matrix{values.as<const int8_t>(nnz),
                      crow.as_optional<const i64>(rows + 1),
                      crow.present ? col.as<const int32_t>(nnz) : nullptr,
                      nnz,
                      rows,
                      plan.patch};

  // A sample of the bands is enough to choose by.
  Census census;
  Band sampled;
  const i64 stride = ceil_div(plan.bands(), 8);
  for (i64 band = 0; band < plan.bands(); band += stride) {
    read_band(matrix, band, sampled);
    for (int r = 0; r < kBand; r += kLanes) census.add(slice_at(&sampled[r]));
  }
  for (i64* count : {&census.singles, &census.quads, &census.windows, &census.blocks})
    *count = *count * plan.bands() / ceil_div(plan.bands(), stride);
  choose(plan, census);

  plan.row_sums.resize(round_up(rows, kLanes));
  plan.slices.resize(plan.bands());
  if (plan.fewest_for_panel <= kPanel) plan.panels.resize(plan.bands());
  parallel_for(plan.bands(), 1, [&](i64 begin, i64 end) {
    Band entries;
    for (i64 band = begin; band < end; band++) {
      read_band(matrix, band, entries);
      const int count = round_up(plan.rows_in(band), kLanes);
      for (int r = 0; r < count; r++) plan.row_sums[band * kBand + r] = checked_sum(entries[r]);
      SliceBand& slices = plan.slices[band];
      for (int r = 0; r < count; r += kLanes) {
        (plan.windows ? pack_windows : pack_blocks)(slice_at(&entries[r]), slices);
        slices.slice_ends.push_back(slices.offsets.size());
      }
      slices.vectors.shrink_to_fit();
      if (plan.panels.empty()) continue;
      PanelBand& panels = plan.panels[band];
      if (plan.quads)
        pack_panels(entries, count, plan.patch.bytes(), panels, panels.quad_steps);
      else
        pack_panels(entries, count, plan.patch.bytes(), panels, panels.steps);
    }
  });
  return Opaque::of(std::move(plan));
}

const Exported exported("int8_plan", int8_plan);

}  // namespace
}  // namespace sparsecl::int8
