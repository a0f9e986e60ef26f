#include "blocked.h"

#include "sparse/pairs.h"

namespace sparsecl::dense {
namespace {

using namespace sparse;

constexpr i64 kPackedVectors = (256 << 10) / sizeof(Floats);  // which stay in the second-level cache
constexpr i64 kMostSteps = 1024, kMostOuterSteps = 256;
constexpr i64 kMostOpenTiles = (256 << 10) / sizeof(Tile);  // whose sums wait for more terms

// The left operand of a tile: where each row's steps begin, and how many bytes apart they lie.
struct Strip {
  const char* rows[kRows];
  i64 stride;
};

// `sums = strip @ panel`, plus `earlier` if it is given.
template <int R, int V, bool kPairs>
void microkernel(const Strip& strip, const Floats* panel, i64 steps, const Tile* earlier, Tile& tile) {
  Floats sums[R][V] = {};
  const Strip left = strip;
  const auto each = [](auto body) SPARSECL_INLINE_LAMBDA {
    unrolled<R * V>([&](auto i) SPARSECL_INLINE_LAMBDA { body(i / V, i % V); });
  };
  for (i64 at = 0; steps; steps--, at += left.stride, panel += kVectors) {
    Floats right[V];
    unrolled<V>([&](auto v) SPARSECL_INLINE_LAMBDA { right[v] = in_register(panel[v]); });
    unrolled<R>([&](auto r) SPARSECL_INLINE_LAMBDA {
      const Floats factor = in_register(splat(load_as<float>(left.rows[r] + at)));
      unrolled<V>([&](auto v) SPARSECL_INLINE_LAMBDA {
        if constexpr (kPairs)
          add_pair_products(sums[r][v], (Words)factor, (Words)right[v]);
        else
          sums[r][v] += factor * right[v];
      });
    });
  }
  if (earlier) each([&](int r, int v) SPARSECL_INLINE_LAMBDA { sums[r][v] += (*earlier)[r][v]; });
  each([&](int r, int v) SPARSECL_INLINE_LAMBDA { tile[r][v] = sums[r][v]; });
}

using Microkernel = decltype(&microkernel<1, 1, false>);

template <size_t... I>
constexpr std::array<Microkernel, sizeof...(I)> microkernels(std::index_sequence<I...>) {
  return {microkernel<I / kVectors % kRows + 1, I % kVectors + 1, (I >= kRows * kVectors)>...};
}

Microkernel microkernel_for(Range rows, Range columns, bool pairs) {
  static constexpr auto kAll = microkernels(std::make_index_sequence<(1 + kMayPair) * kRows * kVectors>());
  return kAll[(pairs * kRows + rows.size() - 1) * kVectors + (columns.size() - 1) / kLanes];
}

// The least multiple of `step` that cuts `count` into as few runs as `most` does.
i64 even_size(i64 count, i64 most, i64 step) {
  return round_up(ceil_div(count, ceil_div(count, most)), step);
}

}  // namespace

void multiply(const Matrix& x, const Pack& pack, bool transposed, Part part, const Take& take) {
  const Range rows = part.rows, columns = part.columns;
  if (!rows.size() || !columns.size()) return;
  const bool pairs = in_pairs(x.dtype);
  // Packing bounds a few rows, and is quickest along long runs of the weight.
  const i64 across = ceil_div(columns.size(), kColumns), count = part.terms.size();
  const i64 most_steps =
      transposed && rows.size() <= 8 * kRows ? std::max<i64>(128 / across, 64) : kMostSteps;
  const i64 depth = even_size(count, most_steps << pairs, kWordBits),
            steps = step_count(x.dtype, std::min(depth, count));
  const i64 panels = std::min(kPackedVectors / (steps * kVectors), across);
  const bool at_once = depth >= count;
  const i64 height = at_once
                         ? rows.size()
                         : even_size(rows.size(), std::max<i64>(kMostOpenTiles / panels, 1) * kRows, kRows);
  const Scratch<Floats> packed(panels * steps * kVectors);
  const Scratch<float> room(kRows * depth);
  const Scratch<Tile> open(at_once ? 0 : height / kRows * panels);
  for_each_run(rows, height, [&](Range block_rows) {
    for_each_run(columns, panels * kColumns, [&](Range block_columns) {
      for_each_run(part.terms, depth, [&](Range terms) {
        const i64 steps = step_count(x.dtype, terms.size());
        pack(terms, block_columns, packed.data());
        Tile *waiting = open.data(), finished;
        for_each_run(block_rows, kRows, [&](Range rows) {
          Strip strip{{}, sizeof(float)};
          for (i64 r = 0; r < rows.size(); r++)
            strip.rows[r] = steps_of_row(x, rows.begin + r, terms, &room[r * depth]);
          const Floats* panel = packed.data();
          for_each_run(block_columns, kColumns, [&](Range columns) {
            const bool first = terms.begin == part.terms.begin, last = terms.end == part.terms.end;
            microkernel_for(rows, columns, pairs)(strip, panel, steps, first ? nullptr : waiting,
                                                  last ? finished : *waiting);
            if (last) take(finished, rows, columns);
            panel += steps * kVectors, waiting += !at_once;
          });
        });
      });
    });
  });
}

void sum_outer(const Matrix& a, const Matrix& b, const std::vector<Group>& groups, Part part,
               const Take& take) {
  const Range rows = part.rows, columns = part.columns;
  if (!rows.size() || !columns.size()) return;
  const bool pairs = in_pairs(a.dtype);
  std::vector<Group> runs;
  i64 steps = 1;
  for (const Group& group : groups)
    if (const Range mine = overlap(group.samples, part.terms); mine.size())
      for_each_run(mine, even_size(mine.size(), kMostOuterSteps << pairs, 2), [&](Range samples) {
        runs.push_back({samples, group.mask});
        steps = std::max(steps, step_count(a.dtype, samples.size()));
      });
  const i64 strips = ceil_div(std::min(rows.size(), kBlockRows), kColumns) * ceil_div(kColumns, kRows);
  const i64 panels = std::min({kPackedVectors / (steps * kVectors), ceil_div(columns.size(), kColumns),
                               runs.size() > 1 ? kMostOpenTiles / strips : INT64_MAX});
  const Scratch<Floats> left(steps * kVectors), right(panels * steps * kVectors);
  const Scratch<Tile> open(runs.size() > 1 ? strips * panels : 0);
  const bool packs_once = runs.size() == 1 && panels * kColumns >= columns.size();
  for_each_run(rows, kBlockRows, [&](Range block_rows) {
    for_each_run(columns, panels * kColumns, [&](Range block_columns) {
      for (const Group& run : runs) {
        const i64 steps = step_count(a.dtype, run.samples.size());
        const bool first = &run == &runs.front(), last = &run == &runs.back();
        if (!packs_once || block_rows.begin == rows.begin)
          pack_rows(b, run.samples, block_columns, right.data());
        Tile *waiting = open.data(), fresh;
        for_each_run(block_rows, kColumns, [&](Range panel_rows) {
          pack_rows(a, run.samples, panel_rows, left.data());
          for_each_run(panel_rows, kRows, [&](Range rows) {
            Strip strip{{}, kColumns * sizeof(float)};
            for (i64 r = 0; r < rows.size(); r++)
              strip.rows[r] = (const char*)left.data() + (rows.begin - panel_rows.begin + r) * sizeof(float);
            const Floats* panel = right.data();
            for_each_run(block_columns, kColumns, [&](Range columns) {
              const Tile* earlier = first ? nullptr : waiting;
              Tile& sums = last ? fresh : *waiting;
              if (run.mask.words) {
                microkernel_for(rows, columns, pairs)(strip, panel, steps, nullptr, fresh);
                for (i64 r = 0; r < rows.size(); r++)
                  for (i64 v = 0; v * kLanes < columns.size(); v++) {
                    const Floats kept = run.mask.apply(
                        fresh[r][v], (rows.begin + r) * b.columns + columns.begin + v * kLanes);
                    sums[r][v] = earlier ? (*earlier)[r][v] + kept : kept;
                  }
              } else {
                microkernel_for(rows, columns, pairs)(strip, panel, steps, earlier, sums);
              }
              if (last) take(fresh, rows, columns);
              panel += steps * kVectors, waiting += runs.size() > 1;
            });
          });
        });
      }
    });
  });
}

}  // namespace sparsecl::dense
