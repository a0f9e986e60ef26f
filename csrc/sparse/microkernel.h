// The inner loops: one tile against its slice of a panel.
#pragma once

#include "granules.h"
#include "lookahead.h"
#include "pairs.h"
#include "panel.h"
#include "registers.h"
#include "tiles.h"

namespace sparsecl::sparse {

// What the microkernel computes. With W the matrix of the tiles, and panels indexed by feature:
//   kSums  sums[row] += W[row, column] * inputs[column]
//   kDots  dots[entry] += own[row] . inputs[column]
// kPairedSums is kSums with weights and inputs in bfloat16.
enum Work { kSums = 1, kDots = 2, kSumsAndDots = 3, kPairedSums = 4 };

// Dot products wait, each as kPartials partial sums, until kDotsAtOnce can be finished together.
constexpr int kPartials = kLanes / 4, kDotsAtOnce = 64;

using Ahead = Lookahead<4>;

// The way through one band. The first three move on with each tile, and the others stay at the band's first
// row or entry.
struct Cursor {
  const Segment* segment;
  const void* column;
  float* dots;
  const void* weights;
  Floats* sums;
  const Floats* own;
  bool first_panel;  // so `dots` holds nothing yet
  bool first_tile;   // so `sums` holds nothing yet
  float* partials;   // room for kDotsAtOnce + kLanes entries, and kPanelVectors segments
};

template <class Weight, int P>
SPARSECL_INLINE void find_weights(const Cursor& at, const Segment* segment, bool fetch_ahead,
                                  const Weight* (&found)[P]) {
  constexpr i64 kPerLine = 64 / sizeof(Weight);
  const Weight* weights = static_cast<const Weight*>(at.weights);
#pragma GCC unroll 4
  for (int p = 0; p < P; p++) {
    found[p] = weights + segment[p].start;
    if (!fetch_ahead) continue;
    const Weight* ahead = weights + segment[p + kLookAhead - P].start;
    __builtin_prefetch(ahead);
    __builtin_prefetch(ahead + segment->length - 1);
    for (i64 i = kPerLine; i + 1 < segment->length; i += kPerLine) __builtin_prefetch(ahead + i);
  }
}

template <int V, int P>
SPARSECL_INLINE void add_sums(const Cursor& at, const Segment* segment, const Floats (&sums)[P][V]) {
  const auto write = [&](bool add) SPARSECL_INLINE_LAMBDA {
#pragma GCC unroll 4
    for (int p = 0; p < P; p++) {
      Floats* to = at.sums + segment[p].row * V;
#pragma GCC unroll 8
      for (int v = 0; v < V; v++) to[v] = add ? to[v] + sums[p][v] : sums[p][v];
    }
  };
  at.first_tile ? write(false) : write(true);
}

SPARSECL_INLINE void store_folded(float* partials, Floats dot) {
  dot += swap_lanes<kLanes / 2>(dot, kEachLane);
  dot += swap_lanes<kLanes / 4>(dot, kEachLane);
  std::memcpy(partials, &dot, kPartials * sizeof(float));
}

// Runs P segments of one length side by side, which keeps the multipliers busy when a panel is narrow. Row
// groups load their inputs once.
template <int V, int P, bool kGrouped, int kWork, class Weight, class Index>
SPARSECL_INLINE void run_segments(const Cursor& at, const Segment* segment, const Floats* slice,
                                  const Index* column, float* partials) {
  constexpr int kPerWord = 8 / sizeof(Index), kStreams = kGrouped ? 1 : P;
  const i64 length = segment->length;
  const Weight* weights[P];
  Floats sums[P][V] = {}, own[P][V], input[V];
  uint64_t words[kStreams];
  if constexpr (kWork & kSums) find_weights(at, segment, kWork == kSums, weights);
  if constexpr (kWork & kDots)
#pragma GCC unroll 4
    for (int p = 0; p < P; p++)
      for (int v = 0; v < V; v++) own[p][v] = at.own[segment[p].row * V + v];
  // Takes the next entry of one segment, and gives its dot product.
  const auto step = [&](int p, Floats weight) SPARSECL_INLINE_LAMBDA {
    if (p < kStreams) {
      const Floats* in = as_base(slice + i64(Index(words[p])) * V);
      words[p] >>= 8 * sizeof(Index);
#pragma GCC unroll 4
      for (int v = 0; v < V; v++) input[v] = kGrouped || kWork == kSumsAndDots ? in_register(in[v]) : in[v];
    }
    Floats dot = {};
#pragma GCC unroll 4
    for (int v = 0; v < V; v++) {
      if constexpr (kWork & kSums) add_product(sums[p][v], weight, input[v]);
      if constexpr (kWork & kDots) dot = v ? dot + own[p][v] * input[v] : own[p][v] * input[v];
    }
    return dot;
  };
  const auto weight_at = [&](int p, i64 i) SPARSECL_INLINE_LAMBDA {
    return kWork & kSums ? splat(to_float(weights[p][i])) : Floats{};
  };

  // Loads bound this loop, so one brings a word of columns. Where the shuffle units are idle, one brings four
  // weights too.
  i64 i = 0;
  const auto load_words = [&]() SPARSECL_INLINE_LAMBDA {
#pragma GCC unroll 4
    for (int p = 0; p < kStreams; p++) words[p] = load_as<uint64_t>(column + p * length + i);
  };
  const auto take_four = [&]() SPARSECL_INLINE_LAMBDA {
    Floats four[P] = {}, dots[P][4];
    if constexpr (kWork == kSums)
#pragma GCC unroll 4
      for (int p = 0; p < P; p++) four[p] = splat_four(weights[p] + i);
#pragma GCC unroll 4
    for (int k = 0; k < 4; k++)
#pragma GCC unroll 4
      for (int p = 0; p < P; p++)
        dots[p][k] = step(p, kWork == kSums ? splat_from_four(four[p], k) : weight_at(p, i + k));
    if constexpr (kWork & kDots)
#pragma GCC unroll 4
      for (int p = 0; p < P; p++)
        store(partials + (p * length + i) * kPartials, fold(dots[p][0], dots[p][1], dots[p][2], dots[p][3]));
    i += 4;
  };
  load_words();
  while (!kGrouped && i + 4 <= length) {
    take_four();
    if (i % kPerWord == 0) load_words();
  }
  for (; i < length; i++) {
    if (kGrouped) load_words();
#pragma GCC unroll 4
    for (int p = 0; p < P; p++) {
      const Floats dot = step(p, weight_at(p, i));
      if constexpr (kWork & kDots) store_folded(partials + (p * length + i) * kPartials, dot);
    }
  }
  if constexpr (kWork & kSums) add_sums(at, segment, sums);
}

// The same for kPairedSums, two entries at a step. An odd one out is paired with zeros.
template <int V, int P, bool kGrouped, class Index>
SPARSECL_INLINE void run_paired_segments(const Cursor& at, const Segment* segment, const Floats* slice,
                                         const Index* column) {
  constexpr int kPerColumn = ceil_div(V, 2);
  const i64 length = segment->length;
  const uint16_t* weights[P];
  Floats sums[P][V] = {};
  find_weights(at, segment, true, weights);
  const auto step = [&](i64 i, bool both) SPARSECL_INLINE_LAMBDA {
    Words input[V];
#pragma GCC unroll 4
    for (int p = 0; p < P; p++) {
      if (!kGrouped || p == 0) {
        const uint32_t columns = load_as<uint32_t>(column + p * length + i);
        const Floats* first = as_base(slice + i64(Index(columns)) * kPerColumn);
        const Floats* second =
            both ? as_base(slice + i64(Index(columns >> 8 * sizeof(Index))) * kPerColumn) : first;
#pragma GCC unroll 4
        for (int r = 0; r < kPerColumn; r++) {
          const Floats a = in_register(first[r]), b = both ? in_register(second[r]) : Floats{};
          input[2 * r] = pair_up(a, b, 0);
          if (2 * r + 1 < V) input[2 * r + 1] = pair_up(a, b, 1);
        }
      }
      const Words pair = splat(both ? load_as<uint32_t>(weights[p] + i) : uint32_t(weights[p][i]));
#pragma GCC unroll 8
      for (int v = 0; v < V; v++) add_pair_products(sums[p][v], input[v], pair);
    }
  };
  for (i64 i = 0; i + 1 < length; i += 2) step(i, true);
  if (length % 2) step(length - 1, false);
  add_sums(at, segment, sums);
}

template <int V, int P, bool kGrouped, int kWork, class Weight, class Index>
SPARSECL_INLINE void run_set(const Cursor& at, const Segment* segment, const Floats* slice,
                             const Index* column, i64 waiting) {
  if constexpr (kWork == kPairedSums) {
    run_paired_segments<V, P, kGrouped>(at, segment, slice, column);
  } else if constexpr (kGrouped && kWork == kSumsAndDots) {  // there are no registers for both at once
    run_set<V, P, true, kSums, Weight>(at, segment, slice, column, waiting);
    run_set<V, P, true, kDots, Weight>(at, segment, slice, column, waiting);
  } else {
    run_segments<V, P, kGrouped, kWork, Weight>(at, segment, slice, column,
                                                at.partials + waiting * kPartials);
  }
}

SPARSECL_INLINE void finish_dots(const float* partials, i64 count, float* dots, bool first_panel) {
  for (i64 i = 0; i < count; i += kLanes) {
    Floats vectors[kPartials];
    for (int v = 0; v < kPartials; v++) vectors[v] = load(partials + i * kPartials + v * kLanes);
    const Floats sums = sum_granules<kPartials>(vectors);
    store(dots + i, first_panel ? sums : sums + load(dots + i, count - i), count - i);
  }
}

template <int V, int kWork, class Weight, class Index>
__attribute__((noinline)) void microkernel(const Tile& tile, const Floats* slice, Cursor& cursor,
                                           Ahead& ahead) {
  constexpr int kAbreast = std::clamp((kWork & kDots ? 4 : kWork == kSums ? kRegisters / 2 : 8) / V, 1, 4);
  const Cursor at = cursor;
  const Segment* segment = at.segment;
  const Index* column = static_cast<const Index*>(at.column);
  float* dots = at.dots;
  i64 waiting = 0;
  auto fetcher = ahead.take((tile.row_groups * kGroupRows + tile.singles) / kAbreast);
  const auto advance = [&](i64 segments) SPARSECL_INLINE_LAMBDA {
    const i64 entries = segments * segment->length;
    segment += segments, column += entries;
    fetcher.step(ceil_div(segments, kAbreast));
    if constexpr (kWork & kDots) {
      if ((waiting += entries) < kDotsAtOnce) return;
      const i64 whole = waiting / kLanes * kLanes;
      finish_dots(at.partials, whole, dots, at.first_panel);
      std::memcpy(at.partials, at.partials + whole * kPartials, kLanes * kPartials * sizeof(float));
      dots += whole, waiting -= whole;
    }
  };
  if constexpr (V <= kPanelVectors)  // row groups get no wider panel
    for (i64 set = 0; set < tile.row_groups; set++) {
      run_set<V, kGroupRows, true, kWork, Weight>(at, segment, slice, column, waiting);
      advance(kGroupRows);
    }
  const Segment* const end = segment + tile.singles;
  while (segment < end) {
    if (kAbreast > 1 && end - segment >= kAbreast && segment[kAbreast - 1].length == segment->length) {
      run_set<V, kAbreast, false, kWork, Weight>(at, segment, slice, column, waiting);
      advance(kAbreast);
    } else {
      run_set<V, 1, false, kWork, Weight>(at, segment, slice, column, waiting);
      advance(1);
    }
  }
  if constexpr (kWork & kDots) {
    finish_dots(at.partials, waiting, dots, at.first_panel);
    cursor.dots = dots + waiting;
  }
  cursor.segment = segment, cursor.column = column, cursor.first_tile = false;
}

using Microkernel = void (*)(const Tile&, const Floats*, Cursor&, Ahead&);

template <int kWork, class Weight, int V = kWork == kPairedSums ? kPairedPanelVectors : kPanelVectors>
Microkernel microkernel_for(const Tiles& tiles, i64 vectors) {
  if constexpr (V > 1)
    if (vectors < V) return microkernel_for<kWork, Weight, V - 1>(tiles, vectors);
  return tiles.index_bytes() == 1 ? microkernel<V, kWork, Weight, uint8_t>
                                  : microkernel<V, kWork, Weight, uint16_t>;
}

}  // namespace sparsecl::sparse
