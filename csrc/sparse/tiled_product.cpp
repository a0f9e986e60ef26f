// SpMM and SDDMM over tiles: how the work is shared, and what happens around the microkernel.
#include "exported.h"
#include "microkernel.h"

namespace sparsecl::sparse {
namespace {

constexpr i64 kCyclesPerThread = 12'000;
constexpr size_t kCachedBytes = 384 << 10;  // that stay in a second-level cache, beside all else

// Threads form a grid. Those that share samples each transpose them; those that share rows each keep their
// own dot products, which is why there are few of them.
struct Grid {
  i64 sample_groups = 1, row_groups = 1;
};

Grid choose_grid(const Tiles& tiles, i64 vectors, i64 panel_vectors, bool with_dots) {
  const auto cycles = [&](Grid grid) {
    const i64 mine = ceil_div(vectors, grid.sample_groups), panels = ceil_div(mine, panel_vectors);
    const double multiplying =
        tiles.nnz * (0.9 * panels + 0.6 * mine) * (1 + with_dots) + 5.0 * tiles.rows * mine;
    const i64 bands = std::max<i64>(tiles.bands.size(), 1);
    return multiplying * ceil_div(bands, grid.row_groups) / bands + 4.0 * tiles.columns * mine +
           1.5 * tiles.nnz * with_dots * (grid.sample_groups - 1);
  };
  const i64 threads = part_count(cycles({}), kCyclesPerThread);
  Grid best;
  for (i64 groups = 1; groups <= std::min({threads, vectors, with_dots ? 4 : threads}); groups++)
    if (const Grid grid{groups, threads / groups}; cycles(grid) < cycles(best)) best = grid;
  return best;
}

// A band goes to the group that holds its middle, so one that ends just short of a share drags in no other.
Range bands_of(const Tiles& tiles, i64 group, i64 groups) {
  const auto cost = [](i64 entries, i64 rows) { return entries + rows * kEntriesPerTransposedRow; };
  const auto start = [&](i64 index) {
    const auto before = [&](const Band& band) {
      return cost(band.entries.begin + band.entries.end, band.rows.begin + band.rows.end) * groups <
             2 * cost(tiles.nnz, tiles.rows) * index;
    };
    return std::partition_point(tiles.bands.begin(), tiles.bands.end(), before) - tiles.bands.begin();
  };
  return {start(group), start(group + 1)};
}

// Entries that are permuted at a time, through the stack, so that their conversion is done on vectors.
constexpr i64 kRun = 256;

// The values in the order that the segments of a transpose index.
template <class T, class Weight>
void copy_weights(const Tiles& tiles, const T* values, Weight* weights) {
  const uint32_t* source = tiles.source.get();
  parallel_for(tiles.nnz, kEntriesPerThread, [=](i64 begin, i64 end) {
    if constexpr (std::is_same_v<T, Weight>) {
      for (i64 e = begin; e < end; e++) weights[e] = values[source[e]];
    } else {
      T run[kRun];
      for (i64 e = begin; e < end; e += kRun) {
        const i64 count = std::min(kRun, end - e);
        for (i64 i = 0; i < count; i++) run[i] = values[source[e + i]];
        for (i64 i = 0; i < count; i += kLanes) store(weights + e + i, load(run + i, count - i), count - i);
      }
    }
  });
}

// Adds up the groups' dot products for some entries, and puts them in the pattern's order.
template <class T>
void collect_dots(const Tiles& tiles, const float* dots, i64 groups, Range entries, T* out) {
  T run[kRun];
  for (i64 e = entries.begin; e < entries.end; e += kRun) {
    const i64 count = std::min(kRun, entries.end - e);
    for (i64 i = 0; i < count; i += kLanes) {
      Floats sum = {};
      for (i64 group = 0; group < groups; group++) sum += load(dots + group * tiles.nnz + e + i, count - i);
      store(run + i, sum);
    }
    const uint32_t* source = tiles.source.get() + e;
    for (i64 i = 0; i < count; i++) out[source[i]] = run[i];
  }
}

// Threads must keep to their own cache lines. They take stretches of the pattern's rows if those are long,
// and otherwise whole rows, which are some tiles of every band.
template <class T>
void collect_dots(const Tiles& tiles, const float* dots, i64 groups, T* out) {
  constexpr i64 kStretch = 64;
  const i64 wanted = part_count(tiles.nnz, kEntriesPerThread);
  const i64 by_bands =
      std::min<i64>({wanted, tiles.nnz / (kStretch * tiles.columns), i64(tiles.bands.size())});
  const i64 by_tiles = std::min(wanted, ceil_div(tiles.columns, tiles.width));
  parallel_parts(std::max(by_bands, by_tiles), [&](i64 part) {
    if (by_bands >= by_tiles) return collect_dots(tiles, dots, groups, share(tiles.nnz, part, by_bands), out);
    for (const Band& band : tiles.bands) {
      const Range mine = share(band.entries.size(), part, by_tiles);
      collect_dots(tiles, dots, groups, {band.entries.begin + mine.begin, band.entries.begin + mine.end},
                   out);
    }
  });
}

i64 widest_panel(const Tiles& tiles, int work) {
  return work == kPairedSums && !tiles.has_row_groups ? kPairedPanelVectors : kPanelVectors;
}

// Those that the work does not need are null.
template <class T>
struct Operands {
  const T *inputs, *values, *bias, *own;
  T *sums, *dots;
  const T* residual = nullptr;
  Activation activation = Activation::kNone;
};

// One panel's inputs, each slice of which is packed when a tile first needs it.
template <int kWork, class T>
class Slices {
 public:
  // Unless they are `shared` by several bands, each takes the place of the last, in the first-level cache.
  Slices(const Tiles& tiles, const T* inputs, i64 most_vectors, bool shared)
      : inputs_(inputs),
        columns_(tiles.columns),
        width_(tiles.width),
        step_(shared ? width_ * per_column(most_vectors) : 0),
        first_sample_(ceil_div(columns_, width_), -1),
        memory_(step_ * (first_sample_.size() - 1) + width_ * per_column(most_vectors)) {}

  const Floats* get(const Tile& tile, Range samples) {
    const i64 index = tile.first_column / width_;
    Floats* slice = &memory_[index * step_];
    if (std::exchange(first_sample_[index], samples.begin) == samples.begin) return slice;
    if constexpr (kWork == kPairedSums)
      pack_paired_panel(source(tile, samples), columns_, samples.size(), width(tile), slice);
    else
      pack_panel(source(tile, samples), columns_, samples.size(), width(tile), slice);
    return slice;
  }

  void prefetch(const Tile& tile, Range samples, Ahead& ahead) const {
    const i64 index = tile.first_column / width_,
              size = width(tile) * per_column(ceil_div(samples.size(), kLanes));
    if (size * sizeof(Floats) > kCachedBytes) return;
    if (first_sample_[index] != samples.begin)
      ahead.add(source(tile, samples), samples.size(), width(tile), columns_);
    else if (step_ * first_sample_.size() * sizeof(Floats) > kCachedBytes)
      ahead.add(&memory_[index * step_], 1, size, 0);
  }

 private:
  static i64 per_column(i64 vectors) { return kWork == kPairedSums ? ceil_div(vectors, 2) : vectors; }
  i64 width(const Tile& tile) const { return std::min(width_, columns_ - tile.first_column); }
  const T* source(const Tile& tile, Range samples) const {
    return inputs_ + samples.begin * columns_ + tile.first_column;
  }

  const T* inputs_;
  const i64 columns_, width_, step_;
  std::vector<i64> first_sample_;  // of the panel that each slice was last packed for
  const Scratch<Floats> memory_;
};

template <int kWork, class T, class Weight>
void run_share(const Tiles& tiles, const Operands<T>& with, const Weight* weights, float* dots, Range samples,
               Range bands) {
  if (!bands.size()) return;
  const i64 rows = tiles.rows, vectors = ceil_div(samples.size(), kLanes);
  const i64 panels = ceil_div(vectors, widest_panel(tiles, kWork));
  const i64 widest = ceil_div(vectors, panels), band_size = round_up(tiles.tallest_band, kLanes) * widest;
  const i64 dot_room =
      dots ? band_size +
                 ceil_div((kDotsAtOnce + kLanes + kPanelVectors * tiles.longest_segment) * kPartials, kLanes)
           : 0;
  const Scratch<Floats> scratch(band_size + dot_room);
  Floats *sums = scratch.data(), *own = sums + band_size;
  Slices<kWork, T> slices(tiles, with.inputs, widest, bands.size() > 1);
  const Epilogue<T> epilogue{with.sums, rows, with.bias, with.residual, with.activation};
  Ahead ahead;
  const bool streams = samples.size() * tiles.columns * sizeof(float) > kCachedBytes;

  // A step is one band against one panel.
  const i64 steps = panels * bands.size();
  const auto band_at = [&](i64 step) -> const Band& {
    return tiles.bands[bands.begin + step % bands.size()];
  };
  const auto panel_at = [&](i64 step) {
    const Range mine = share(vectors, step / bands.size(), panels);
    return Range{samples.begin + mine.begin * kLanes,
                 std::min(samples.begin + mine.end * kLanes, samples.end)};
  };
  for (i64 step = 0; step < steps; step++) {
    const Band& band = band_at(step);
    const Range panel = panel_at(step);
    const i64 entry = band.entries.begin, corner = panel.begin * rows + band.rows.begin;
    Cursor cursor{band.segments.data(),
                  tiles.column.get() + entry * tiles.index_bytes(),
                  dots ? dots + entry : nullptr,
                  with.sums ? weights + entry : nullptr,
                  sums,
                  own,
                  step < bands.size(),
                  true,
                  reinterpret_cast<float*>(dots ? own + band_size : own)};
    const i64 across = ceil_div(panel.size(), kLanes);
    if (with.sums)
      for (const i64 row : band.late_rows) std::fill_n(sums + row * across, across, Floats{});
    if (dots) pack_panel(with.own + corner, rows, panel.size(), band.rows.size(), own);
    const Microkernel microkernel = microkernel_for<kWork, Weight>(tiles, across);
    for (i64 index = 0, count = band.tiles.size(); index < count; index++) {
      const Floats* slice = slices.get(band.tiles[index], panel);
      if (streams && index + 1 < count)
        slices.prefetch(band.tiles[index + 1], panel, ahead);
      else if (streams && step + 1 < steps && !band_at(step + 1).tiles.empty())
        slices.prefetch(band_at(step + 1).tiles[0], panel_at(step + 1), ahead);
      microkernel(band.tiles[index], slice, cursor, ahead);
    }
    if (with.sums)
      store_panel(sums, epilogue.from(panel.begin), panel.size(), band.rows.begin, band.rows.size());
  }
}

template <int kWork, class T>
void run_product(const Tiles& tiles, const Operands<T>& with, i64 batch) {
  using Weight =
      std::conditional_t<bool(kWork & kDots), float, T>;  // in which the microkernel reads the values
  const i64 nnz = tiles.nnz, vectors = ceil_div(batch, kLanes);
  const Grid grid = choose_grid(tiles, vectors, widest_panel(tiles, kWork), with.dots);
  const i64 copied = with.sums && tiles.source ? nnz : 0, partial = with.dots ? grid.sample_groups * nnz : 0;
  const Scratch<Weight> copy(copied);
  const Scratch<float> partial_dots(partial);
  expect_writes(copy.data(), copied * sizeof(Weight));
  expect_writes(partial_dots.data(), partial * sizeof(float));
  if (copied) copy_weights(tiles, with.values, copy.data());
  const Weight* weights = copied ? copy.data() : reinterpret_cast<const Weight*>(with.values);

  parallel_parts(grid.sample_groups * grid.row_groups, [&](i64 part) {
    const i64 group = part / grid.row_groups;
    const Range mine = share(vectors, group, grid.sample_groups);
    run_share<kWork>(tiles, with, weights, with.dots ? partial_dots.data() + group * nnz : nullptr,
                     {mine.begin * kLanes, std::min(mine.end * kLanes, batch)},
                     bands_of(tiles, part % grid.row_groups, grid.row_groups));
  });
  if (with.dots) collect_dots(tiles, partial_dots.data(), grid.sample_groups, with.dots);
}

template <class T>
void run_sums(const Tiles& tiles, const Operands<T>& with, i64 batch) {
  if constexpr (kMayPair && std::is_same_v<T, BFloat16>)
    if (cpu_pairs()) return run_product<kPairedSums>(tiles, with, batch);
  run_product<kSums>(tiles, with, batch);
}

// With W the matrix of the tiles: `sums = inputs @ W.T + bias` and `dots = (own.T @ inputs)[pattern]`, each
// if it is given. Dots need the tiles of a transpose, and come in the order of the original.
void tiled_product(const Tiles& tiles, i64 batch, Buffer inputs, Buffer values, Buffer bias, Buffer sums,
                   Buffer own, Buffer dots) {
  require(batch > 0 && tiles.nnz > 0, "tiled_product needs samples and entries");
  require(dots.present ? tiles.source != nullptr : sums.present,
          "tiled_product needs an output that its tiles allow");
  with_float_type(inputs, [&](auto element) {
    using T = decltype(element);
    const i64 nnz = tiles.nnz;
    const Operands<T> with{inputs.as<const T>(batch * tiles.columns),
                           sums.present ? values.as<const T>(nnz) : nullptr,
                           bias.as_optional<const T>(tiles.rows),
                           dots.present ? own.as<const T>(batch * tiles.rows) : nullptr,
                           sums.as_optional<T>(batch * tiles.rows),
                           dots.as_optional<T>(nnz)};
    if (with.dots)
      return (with.sums ? run_product<kSumsAndDots, T> : run_product<kDots, T>)(tiles, with, batch);
    run_sums(tiles, with, batch);
  });
}

// `out = activation(x @ W.T + bias + residual)`.
void tiled_linear(const Tiles& tiles, i64 batch, Buffer x, Buffer values, Buffer bias, Buffer residual,
                  int activation, Buffer out) {
  require(batch > 0 && tiles.nnz > 0, "tiled_linear needs samples and entries");
  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    const i64 size = batch * tiles.rows;
    run_sums<T>(tiles,
                {x.as<const T>(batch * tiles.columns), values.as<const T>(tiles.nnz),
                 bias.as_optional<const T>(tiles.rows), nullptr, out.as<T>(size), nullptr,
                 residual.as_optional<const T>(size), checked_activation(activation)},
                batch);
  });
}

const Exported exported[] = {{"tiled_product", tiled_product}, {"tiled_linear", tiled_linear}};

}  // namespace
}  // namespace sparsecl::sparse
