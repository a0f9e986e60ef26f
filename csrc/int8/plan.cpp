// Packs a weight for the microkernels that will be quickest on it.
#include "plan.h"

#include "exported.h"
#include "parallel.h"
#include "sparse/machine.h"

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

void take_steps(Cursor& cursor, i64 left, i64 right, Row& taken, std::vector<Step>& steps) {
  cursor.take(right, taken);
  steps.assign(ceil_div(taken.size(), 4), {});
  for (size_t i = 0; i < taken.size(); i++) {
    steps[i / 4].weights[i % 4] = taken[i].weight;
    steps[i / 4].offsets[i % 4] = (taken[i].place - left) * kPanel;
  }
}

void take_steps(Cursor& cursor, i64 left, i64 right, Row&, std::vector<QuadStep>& steps) {
  steps.clear();
  while (cursor.next_place() < right) {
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
void pack_panels(const Band& rows, int count, const Plan& plan, Panels& band, std::vector<AnyStep>& stream) {
  std::vector<Cursor> cursors(rows.begin(), rows.begin() + count);
  std::vector<std::vector<AnyStep>> steps(count);
  std::vector<uint32_t> order(count);
  Row taken;
  for (i64 left = 0; left < plan.patch.bytes(); left += plan.tile) {
    for (int r = 0; r < count; r++)
      take_steps(cursors[r], left, left + plan.tile, taken, steps[r]), order[r] = steps[r].size() << 8 | r;
    std::sort(order.begin(), order.end());
    for (int i = 0; i < count; i += 2) {
      const RowPair pair{{uint8_t(order[i]), uint8_t(order[i + 1])}, uint16_t(order[i + 1] >> 8)};
      if (left && !pair.steps) continue;
      band.pairs.push_back(pair);
      for (size_t s = 0; s < pair.steps; s++)
        for (const int r : pair.rows) stream.push_back(s < steps[r].size() ? steps[r][s] : AnyStep{});
    }
    band.starts.push_back({band.pairs.size(), stream.size()});
  }
}

// ---- Slices

using Slice = std::vector<Cursor>;

// Calls `body(place)` for each window of `width` columns that holds an entry. It must take those entries.
template <class Body>
void for_each_window(Slice& slice, i64 width, Body body) {
  while (true) {
    i64 place = INT32_MAX;
    for (const Cursor& cursor : slice) place = std::min(place, cursor.next_place());
    if (place == INT32_MAX) return;
    body(place & -width);
  }
}

uint32_t offset_in_group(i64 place) { return place / kBytes * kGroup * kBytes + place % kBytes; }

void pack_windows(Slice slice, Slices& band) {
  Row taken;
  for_each_window(slice, kWindow, [&](i64 left) {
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

void pack_blocks(Slice slice, Slices& band) {
  for_each_window(slice, 4, [&](i64 left) {
    uint32_t quads[kBlockVectors * kLanes];
    const auto add = [&](uint32_t columns) {
      band.offsets.push_back(offset_in_group(left));
      for (int v = 0; v < kBlockVectors; v++)
        band.vectors.push_back((Bytes)(load(quads + v * kLanes) & columns));
    };
    bool exact = true;
    for (size_t r = 0; r < slice.size(); r++) exact &= is_exact_quad(quads[r] = slice[r].take_quad(left));
    if (exact)
      add(~0u);
    else
      add(kEvenColumns), add(~kEvenColumns);
  });
}

void drop_padding(Slices& band) {
  uint8_t* bytes = reinterpret_cast<uint8_t*>(band.vectors.data());
  size_t step = 0, kept = 0;
  for (Slices::Start& next : band.starts) {
    for (; step < next.step; step++) {
      const Bytes weights = band.vectors[2 * step], indices = band.vectors[2 * step + 1];
      uint64_t places = 0;
      for (int i = 0; i < kBytes; i++) places |= uint64_t(weights[i] != 0) << i;
      for (const Bytes& each : {weights, indices})
        for (uint64_t left = places; left; left &= left - 1) bytes[kept++] = each[__builtin_ctzll(left)];
      band.places.push_back(places);
    }
    next.byte = kept;
  }
  band.vectors.resize(ceil_div(kept, kBytes));
}

Slices pack_slices(const Band& rows, int count, const Plan& plan) {
  Slices band;
  for (auto row = rows.begin(); row < rows.begin() + count; row += plan.slice_rows()) {
    (plan.windows ? pack_windows : pack_blocks)(Slice(row, row + plan.slice_rows()), band);
    band.starts.push_back({band.offsets.size(), band.vectors.size() * kBytes});
  }
  if (plan.compact) drop_padding(band);
  return band;
}

// ---- Joining the bands

// With `spare` zeros after them, for loads that pass the end.
template <class Part, class T>
std::vector<T> concatenated(const std::vector<Part>& bands, std::vector<T> Part::* member, size_t spare = 0) {
  size_t size = spare;
  for (const Part& band : bands) size += (band.*member).size();
  std::vector<T> all(size);
  auto to = all.begin();
  for (const Part& band : bands) to = std::copy((band.*member).begin(), (band.*member).end(), to);
  return all;
}

Slices joined(const std::vector<Slices>& bands) {
  Slices all{{},
             concatenated(bands, &Slices::offsets),
             concatenated(bands, &Slices::places),
             concatenated(bands, &Slices::vectors, 1)};
  Slices::Start first{};
  for (const Slices& band : bands) {
    for (auto own = band.starts.begin(); own + 1 < band.starts.end(); own++)
      all.starts.push_back({first.step + own->step, first.byte + own->byte});
    first.step += band.offsets.size(), first.byte += band.vectors.size() * kBytes;
  }
  all.starts.push_back(first);
  return all;
}

Panels joined(const std::vector<Panels>& bands) {
  Panels all{{Panels::Start()},
             concatenated(bands, &Panels::pairs),
             concatenated(bands, &Panels::steps, kStepsAhead),
             concatenated(bands, &Panels::quad_steps, kStepsAhead)};
  for (const Panels& band : bands) {
    const Panels::Start first = all.starts.back();
    for (auto own = band.starts.begin() + 1; own < band.starts.end(); own++)
      all.starts.push_back({first.pair + own->pair, first.step + own->step});
  }
  return all;
}

// ---- The choice

// How many steps of each kind a weight would take, but for padding against saturation.
struct Census {
  i64 entries = 0, quads = 0, windows = 0, blocks = 0;

  void add(Slice block) {
    for_each_window(block, kWindow, [&](i64 left) {
      i64 longest[kBlockVectors] = {};
      uint32_t any = 0;
      for (size_t r = 0; r < block.size(); r++) {
        i64 count = 0;
        uint32_t own = 0;
        for (; block[r].next_place() < left + kWindow; block[r].at++, count++)
          own |= 1u << (block[r].at->place - left) / 4;
        longest[r / kLanes] = std::max(longest[r / kLanes], count), any |= own;
        entries += count, quads += __builtin_popcount(own);
      }
      for (const i64 count : longest) windows += ceil_div(count, 4);
      blocks += kBlockVectors * __builtin_popcount(any);
    });
  }
};

// Costs are cycles, as measured on Zen 5. A sample of the bands is enough to choose by.
void choose_kernels(Plan& plan, const Matrix& matrix) {
  Census census;
  Band rows;
  const i64 stride = ceil_div(plan.bands(), 8);
  for (i64 band = 0; band < plan.bands(); band += stride) {
    read_band(matrix, band, rows);
    for (auto row = rows.begin(); row < rows.end(); row += kBlockVectors * kLanes)
      census.add(Slice(row, row + kBlockVectors * kLanes));
  }
  const double scale = double(plan.bands()) / ceil_div(plan.bands(), stride), width = plan.patch.bytes();
  const double row_tiles = plan.rows * ceil_div(width, plan.tile);
  constexpr double kDot = kPairsSaturate ? 1 : kHasLookup ? .55 : 1.5;
  const double singles = (scale * census.entries / 4 + row_tiles / 2) * (4 * kDot + 2.6);
  const double quads = scale * census.quads * (4 * kDot + .8);
  // Putting padding back costs a fifth more time, and is worth it where it more than halves what is read.
  plan.compact = kCanExpand && census.entries < .45 * kBytes * census.windows;
  const double windows = scale * census.windows * (kDot + (plan.compact ? .6 : .4)),
               blocks = scale * census.blocks * kDot;
  const double both = (plan.rows + width) * 4 / kLanes;  // quantising a sample and storing its outputs
  plan.quads = quads < singles, plan.windows = kHasLookup && windows < blocks;
  plan.compact &= plan.windows;
  plan.panel_cycles = std::min(singles, quads) + 4 * (row_tiles + plan.rows + width) + kPanel * both;
  plan.sample_cycles = (plan.windows ? windows : blocks) + both + 1;
  plan.reading_cycles = scale *
                        (plan.compact   ? 2.5 * census.entries
                         : plan.windows ? 2 * kBytes * census.windows
                                        : census.blocks * kBytes) /
                        6;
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

  const i64 width = plan.patch.bytes();
  i64 cached = std::min<i64>(sparse::level1_cache_bytes(), 48 << 10) / kPanel;
  if (nnz / rows * cached >= 128 * width)
    cached /= 2;  // long rows can afford more tiles, and then never miss
  plan.tile = round_up(ceil_div(width, ceil_div(width, cached)), 4);

  if (matrix.crow && (matrix.crow[0] || matrix.crow[rows] != nnz))
    throw std::out_of_range("a pattern's row offsets must run from 0 to its number of entries");
  choose_kernels(plan, matrix);

  plan.row_sums.resize(plan.bands() * kBand);
  std::vector<Slices> slices(plan.bands());
  std::vector<Panels> panels(plan.suits_panel(kPanel) ? plan.bands() : 0);
  parallel_for(plan.bands(), 1, [&](i64 begin, i64 end) {
    Band entries;
    for (i64 band = begin; band < end; band++) {
      read_band(matrix, band, entries);
      const int count = round_up(plan.rows_in(band), kLanes);
      for (int r = 0; r < count; r++) plan.row_sums[band * kBand + r] = checked_sum(entries[r]);
      slices[band] = pack_slices(entries, count, plan);
      if (panels.empty()) continue;
      if (plan.quads)
        pack_panels(entries, count, plan, panels[band], panels[band].quad_steps);
      else
        pack_panels(entries, count, plan, panels[band], panels[band].steps);
    }
  });
  plan.slices = joined(slices), plan.panels = joined(panels);
  return Opaque::of(std::move(plan));
}

const Exported exported("int8_plan", int8_plan);

}  // namespace
}  // namespace sparsecl::int8
