// The inner loops: one tile against its slice of a panel.
#pragma once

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

// Dot products wait as vectors until this many can be reduced together.
constexpr i64 kDotsAtOnce = 64;

using Ahead = Lookahead<4>;

// The way through one band. The first three move on with each tile, and the others stay at the band's first
// row or entry.
struct Cursor {
  const Segment* segment;
  const uint16_t* column;
  float* dots;
  const void* weights;
  Floats* sums;
  const Floats* own;
  bool first_panel;   // so `dots` holds nothing yet
  Floats* unreduced;  // room for kDotsAtOnce + kLanes vectors, and kPanelVectors segments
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
#pragma GCC unroll 4
  for (int p = 0; p < P; p++) {
    Floats* to = at.sums + segment[p].row * V;
#pragma GCC unroll 8
    for (int v = 0; v < V; v++) to[v] += sums[p][v];
  }
}

// Runs P segments of one length side by side, which keeps the multipliers busy when a panel is narrow. Row
// groups load their inputs once.
template <int V, int P, bool kGrouped, int kWork, class Weight>
SPARSECL_INLINE void run_segments(const Cursor& at, const Segment* segment, const Floats* slice,
                                  const uint16_t* column, Floats* unreduced) {
  const i64 length = segment->length;
  const Weight* weights[P];
  Floats sums[P][V] = {}, own[P][V], input[V];
  if constexpr (kWork & kSums) find_weights(at, segment, kWork == kSums, weights);
  if constexpr (kWork & kDots)
#pragma GCC unroll 4
    for (int p = 0; p < P; p++)
      for (int v = 0; v < V; v++) own[p][v] = at.own[segment[p].row * V + v];
  const auto step = [&](int p, i64 i, i64 index, Floats weight) SPARSECL_INLINE_LAMBDA {
    if (!kGrouped || p == 0) {
      const Floats* in = as_base(slice + index * V);
#pragma GCC unroll 4
      for (int v = 0; v < V; v++) input[v] = kGrouped || kWork == kSumsAndDots ? in_register(in[v]) : in[v];
    }
    if constexpr (kWork & kSums)
#pragma GCC unroll 4
      for (int v = 0; v < V; v++) add_product(sums[p][v], weight, input[v]);
    if constexpr (kWork & kDots) {
      Floats dot = own[p][0] * input[0];
      for (int v = 1; v < V; v++) dot += own[p][v] * input[v];
      unreduced[p * length + i] = dot;
    }
  };
  const auto weight_at = [&](int p, i64 i) SPARSECL_INLINE_LAMBDA {
    return kWork & kSums ? splat(to_float(weights[p][i])) : Floats{};
  };

  // Loads bound this loop, so one brings four columns. Where the shuffle units are idle, one brings four
  // weights too.
  i64 i = 0;
  for (; !kGrouped && i + 4 <= length; i += 4) {
    uint64_t columns[P];
    Floats four[P] = {};
#pragma GCC unroll 4
    for (int p = 0; p < P; p++) {
      columns[p] = load_as<uint64_t>(column + p * length + i);
      if constexpr (kWork == kSums) four[p] = splat_four(weights[p] + i);
    }
#pragma GCC unroll 4
    for (int k = 0; k < 4; k++)
#pragma GCC unroll 4
      for (int p = 0; p < P; p++)
        step(p, i + k, columns[p] >> 16 * k & 0xffff,
             kWork == kSums ? splat_from_four(four[p], k) : weight_at(p, i + k));
  }
  for (; i < length; i++)
#pragma GCC unroll 4
    for (int p = 0; p < P; p++) step(p, i, column[p * length + i], weight_at(p, i));
  if constexpr (kWork & kSums) add_sums(at, segment, sums);
}

// The same for kPairedSums, two entries at a step. An odd one out is paired with zeros.
template <int V, int P, bool kGrouped>
SPARSECL_INLINE void run_paired_segments(const Cursor& at, const Segment* segment, const Floats* slice,
                                         const uint16_t* column) {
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
        const uint32_t columns = both ? load_as<uint32_t>(column + p * length + i) : column[p * length + i];
        const Floats* first = as_base(slice + i64(columns & 0xffff) * kPerColumn);
        const Floats* second = as_base(slice + i64(columns >> 16) * kPerColumn);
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

template <int V, int P, bool kGrouped, int kWork, class Weight>
SPARSECL_INLINE void run_set(const Cursor& at, const Segment* segment, const Floats* slice,
                             const uint16_t* column, i64 waiting) {
  if constexpr (kWork == kPairedSums) {
    run_paired_segments<V, P, kGrouped>(at, segment, slice, column);
  } else if constexpr (kGrouped && kWork == kSumsAndDots) {  // there are no registers for both at once
    run_set<V, P, true, kSums, Weight>(at, segment, slice, column, waiting);
    run_set<V, P, true, kDots, Weight>(at, segment, slice, column, waiting);
  } else {
    run_segments<V, P, kGrouped, kWork, Weight>(at, segment, slice, column, at.unreduced + waiting);
  }
}

inline void reduce_dots(const Floats* unreduced, i64 count, float* dots, bool first_panel) {
  for (i64 i = 0; i < count; i += kLanes) {
    Floats vectors[kLanes];
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; lane++) vectors[lane] = unreduced[i + lane];
    const Floats sums = sum_each(vectors);
    store(dots + i, first_panel ? sums : sums + load(dots + i, count - i), count - i);
  }
}

template <int V, int kWork, class Weight>
__attribute__((noinline)) void microkernel(const Tile& tile, const Floats* slice, Cursor& cursor,
                                           Ahead& ahead) {
  constexpr int kAbreast = std::clamp((kWork & kDots ? 4 : kWork == kSums ? kRegisters / 2 : 8) / V, 1, 4);
  const Cursor at = cursor;
  const Segment* segment = at.segment;
  const uint16_t* column = at.column;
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
      reduce_dots(at.unreduced, whole, dots, at.first_panel);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; i++) at.unreduced[i] = at.unreduced[whole + i];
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
    reduce_dots(at.unreduced, waiting, dots, at.first_panel);
    cursor.dots = dots + waiting;
  }
  cursor.segment = segment, cursor.column = column;
}

using Microkernel = void (*)(const Tile&, const Floats*, Cursor&, Ahead&);

template <int kWork, class Weight, int V = kWork == kPairedSums ? kPairedPanelVectors : kPanelVectors>
Microkernel microkernel_for(i64 vectors) {
  if constexpr (V > 1)
    if (vectors < V) return microkernel_for<kWork, Weight, V - 1>(vectors);
  return microkernel<V, kWork, Weight>;
}

}  // namespace sparsecl::sparse
