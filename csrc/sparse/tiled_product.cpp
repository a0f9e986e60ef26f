// Sparse products and sampled products over tiles: how the work is shared, and what happens around a sweep.
#include "exported.h"
#include "sweep.h"

namespace sparsecl::sparse {
namespace {

constexpr i64 kCyclesPerThread = 12'000;

// Threads form a grid. Those that share samples each transpose them; those that share rows each keep their
// own dot products, which is why there are few of them.
struct Grid {
  i64 sample_groups = 1, row_groups = 1;
};

Grid choose_grid(const Tiles& tiles, i64 vectors, i64 panel_vectors, bool with_dots) {
  const auto cycles = [&](Grid grid) {
    const i64 mine = ceil_div(vectors, grid.sample_groups), panels = ceil_div(mine, panel_vectors);
    const double sweep = tiles.nnz * (0.9 * panels + 0.6 * mine) * (1 + with_dots) + 5.0 * tiles.rows * mine;
    const i64 bands = std::max<i64>(tiles.bands.size(), 1);
    return sweep * ceil_div(bands, grid.row_groups) / bands + 4.0 * tiles.columns * mine +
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

// The values in the order that the segments index.
template <class T, class Weight>
void copy_weights(const Tiles& tiles, const T* values, Weight* weights) {
  const uint32_t* source = tiles.source.get();
  parallel_for(tiles.nnz, kEntriesPerThread * (source ? 1 : 8), [=](i64 begin, i64 end) {
    if constexpr (std::is_same_v<T, Weight>) {
      for (i64 e = begin; e < end; e++) weights[e] = values[source[e]];
    } else {
      T run[kRun];
      for (i64 e = begin; e < end; e += kRun) {
        const i64 count = std::min(kRun, end - e);
        if (source)
          for (i64 i = 0; i < count; i++) run[i] = values[source[e + i]];
        const T* from = source ? run : values + e;
        for (i64 i = 0; i < count; i += kLanes) store(weights + e + i, load(from + i, count - i), count - i);
      }
    }
  });
}

// Adds up the groups' dot products, and puts them in the pattern's order.
template <class T>
void collect_dots(const Tiles& tiles, const float* dots, i64 groups, T* out) {
  const i64 parts = part_count(tiles.nnz, kEntriesPerThread);
  parallel_parts(parts, [&](i64 part) {
    T run[kRun];
    // A share of every band is a run of the pattern's own rows, so threads write to different cache lines.
    for (const Band& band : tiles.bands) {
      const Range mine = share(band.entries.size(), part, parts);
      for (i64 e = band.entries.begin + mine.begin, end = band.entries.begin + mine.end; e < end; e += kRun) {
        const i64 count = std::min(kRun, end - e);
        for (i64 i = 0; i < count; i += kLanes) {
          Floats sum = {};
          for (i64 group = 0; group < groups; group++)
            sum += load(dots + group * tiles.nnz + e + i, count - i);
          store(run + i, sum);
        }
        const uint32_t* source = tiles.source.get() + e;
        for (i64 i = 0; i < count; i++) out[source[i]] = run[i];
      }
    }
  });
}

template <class Weight>
i64 widest_panel(const Tiles& tiles) {
  return std::is_same_v<Weight, BFloat16> && !tiles.has_twins ? kPairedPanelVectors : kPanelVectors;
}

// Those that the work does not need are null.
template <class T>
struct Operands {
  const T *inputs, *values, *bias, *own;
  T *sums, *dots;
};

template <class T, class Weight>
void run_share(const Tiles& tiles, const Operands<T>& with, const Weight* weights, float* dots, Range samples,
               Range bands) {
  if (!bands.size()) return;
  constexpr bool kPaired = std::is_same_v<Weight, BFloat16>;
  const i64 vectors = ceil_div(samples.size(), kLanes);
  const i64 panels = ceil_div(vectors, widest_panel<Weight>(tiles));
  const i64 widest = ceil_div(vectors, panels), band_size = round_up(tiles.tallest_band, kLanes) * widest;
  const i64 input_size = round_up(tiles.columns, kLanes) * widest;
  const i64 dot_room = dots ? band_size + kDotsAtOnce + kLanes + kPanelVectors * tiles.longest_segment : 0;
  const Scratch<Floats> scratch(input_size + band_size + dot_room);
  Floats *inputs = scratch.data(), *sums = inputs + input_size, *own = sums + band_size;
  if (with.sums) std::memset(sums, 0, band_size * sizeof(Floats));

  for (i64 panel = 0; panel < panels; panel++) {
    const Range mine = share(vectors, panel, panels);
    const i64 first = samples.begin + mine.begin * kLanes,
              count = std::min(mine.size() * kLanes, samples.end - first);
    if constexpr (kPaired)
      pack_paired_panel(with.inputs + first * tiles.columns, tiles.columns, count, tiles.columns, inputs);
    else
      pack_panel(with.inputs + first * tiles.columns, tiles.columns, count, tiles.columns, inputs);
    for (i64 index = bands.begin; index < bands.end; index++) {
      const Band& band = tiles.bands[index];
      const i64 entry = band.entries.begin, corner = first * tiles.rows + band.rows.begin;
      const Sweep sweep{inputs,
                        tiles.column.get() + entry,
                        with.sums ? weights + entry : nullptr,
                        sums,
                        own,
                        dots ? dots + entry : nullptr,
                        panel == 0,
                        dots ? own + band_size : own};
      if (dots) pack_panel(with.own + corner, tiles.rows, count, band.rows.size(), own);
      if constexpr (kPaired)
        sweep_band<kPairedSums>(band, sweep, mine.size());
      else if (!dots)
        sweep_band<kSums>(band, sweep, mine.size());
      else if (!with.sums)
        sweep_band<kDots>(band, sweep, mine.size());
      else
        sweep_band<kSumsAndDots>(band, sweep, mine.size());
      if (with.sums)
        drain_panel(sums, with.bias ? with.bias + band.rows.begin : nullptr, count, band.rows.size(),
                    with.sums + corner, tiles.rows);
    }
  }
}

// Weight is the type in which the sweeps read the values.
template <class Weight, class T>
void run_product(const Tiles& tiles, const Operands<T>& with, i64 batch) {
  const i64 nnz = tiles.nnz, vectors = ceil_div(batch, kLanes);
  const Grid grid = choose_grid(tiles, vectors, widest_panel<Weight>(tiles), with.dots);
  const bool in_place = std::is_same_v<T, Weight> && !tiles.source;
  const i64 copied = with.sums && !in_place ? nnz : 0, partial = with.dots ? grid.sample_groups * nnz : 0;
  const Scratch<Weight> copy(copied);
  const Scratch<float> partial_dots(partial);
  expect_writes(copy.data(), copied * sizeof(Weight));
  expect_writes(partial_dots.data(), partial * sizeof(float));
  if (copied) copy_weights(tiles, with.values, copy.data());
  const Weight* weights = in_place ? reinterpret_cast<const Weight*>(with.values) : copy.data();

  parallel_parts(grid.sample_groups * grid.row_groups, [&](i64 part) {
    const i64 group = part / grid.row_groups;
    const Range mine = share(vectors, group, grid.sample_groups);
    run_share(tiles, with, weights, with.dots ? partial_dots.data() + group * nnz : nullptr,
              {mine.begin * kLanes, std::min(mine.end * kLanes, batch)},
              bands_of(tiles, part % grid.row_groups, grid.row_groups));
  });
  if (with.dots) collect_dots(tiles, partial_dots.data(), grid.sample_groups, with.dots);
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
    if constexpr (kMayPair && std::is_same_v<T, BFloat16>)
      if (cpu_pairs() && !with.dots) return run_product<BFloat16>(tiles, with, batch);
    run_product<float>(tiles, with, batch);
  });
}

const Exported exported{"tiled_product", tiled_product};

}  // namespace
}  // namespace sparsecl::sparse
