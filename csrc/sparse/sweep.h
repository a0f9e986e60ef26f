// The inner loops: one band of tiles against one panel.
#pragma once

#include "panel.h"
#include "tiles.h"

namespace sparsecl::sparse {

// What a sweep computes. With W the matrix of the tiles, and panels indexed by feature:
//   kSums  sums[row] += W[row, column] * inputs[column]
//   kDots  dots[entry] += own[row] . inputs[column]
enum Work { kSums = 1, kDots = 2, kSumsAndDots = 3 };

// Dot products wait as vectors until this many can be reduced together.
constexpr i64 kDotsAtOnce = 64;

// Each pointer but `inputs` starts at the band's first row or entry.
struct Sweep {
  const Floats* inputs;
  const uint16_t* column;
  const float* weights;
  Floats* sums;
  const Floats* own;
  float* dots;
  bool first_panel;   // so `dots` holds nothing yet
  Floats* unreduced;  // room for kDotsAtOnce + kLanes vectors, and kPanelVectors segments
};

// Runs P segments of one length side by side, which keeps the multipliers busy when a panel is narrow. Twins
// load their inputs once.
template <int V, int P, bool kTwins, int kWork>
SPARSECL_INLINE void run_segments(const Sweep& sweep, const Segment* segment, const Floats* slice,
                                  const uint16_t* column, Floats* unreduced) {
  const i64 length = segment->length;
  const float* weights[P];
  Floats sums[P][V] = {}, own[P][V], input[V];
#pragma GCC unroll 4
  for (int p = 0; p < P; p++) {
    if constexpr (kWork & kSums) weights[p] = sweep.weights + segment[p].start;
    if constexpr (kWork == kSums) {
      const float* ahead = sweep.weights + segment[p + kLookAhead - P].start;
      __builtin_prefetch(ahead);
      __builtin_prefetch(ahead + 15);
    }
    if constexpr (kWork & kDots)
      for (int v = 0; v < V; v++) own[p][v] = sweep.own[segment[p].row * V + v];
  }
  i64 i = 0;
  do {
#pragma GCC unroll 4
    for (int p = 0; p < P; p++) {
      if (!kTwins || p == 0) {
        const Floats* in = slice + i64(column[p * length + i]) * V;
        asm("" : "+r"(in));  // one base register: on Intel an indexed address splits a multiply-add in two
        for (int v = 0; v < V; v++) input[v] = in[v];
#ifdef __AVX2__
        if constexpr (kTwins || kWork == kSumsAndDots)  // or the compiler loads them again for each use
#pragma GCC unroll 4
          for (int v = 0; v < V; v++) asm("" : "+v"(input[v]));
#endif
      }
      if constexpr (kWork & kSums) {
        const Floats weight = splat(weights[p][i]);
        for (int v = 0; v < V; v++) sums[p][v] += weight * input[v];
      }
      if constexpr (kWork & kDots) {
        Floats dot = own[p][0] * input[0];
        for (int v = 1; v < V; v++) dot += own[p][v] * input[v];
        unreduced[p * length + i] = dot;
      }
    }
  } while (++i < length);
  if constexpr (kWork & kSums)
#pragma GCC unroll 4
    for (int p = 0; p < P; p++) {
      Floats* to = sweep.sums + segment[p].row * V;
      for (int v = 0; v < V; v++) to[v] += sums[p][v];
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

template <int V, int kWork>
__attribute__((noinline)) void sweep_band(const Band& band, const Sweep sweep) {
  constexpr int kAbreast = V == 1 ? 4 : V == 2 ? (kWork == kSums ? 4 : 2) : kWork == kSums ? 2 : 1;
  const Segment* segment = band.segments.data();
  const uint16_t* column = sweep.column;
  float* dots = sweep.dots;
  i64 waiting = 0;
  const auto advance = [&](i64 segments) __attribute__((always_inline)) {
    const i64 entries = segments * segment->length;
    segment += segments, column += entries;
    if constexpr (kWork & kDots) {
      if ((waiting += entries) < kDotsAtOnce) return;
      const i64 whole = waiting / kLanes * kLanes;
      reduce_dots(sweep.unreduced, whole, dots, sweep.first_panel);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; i++) sweep.unreduced[i] = sweep.unreduced[whole + i];
      dots += whole, waiting -= whole;
    }
  };
  for (const Tile& tile : band.tiles) {
    const Floats* slice = sweep.inputs + i64(tile.first_column) * V;
    for (i64 set = 0; set < tile.twins; set++) {
      // Twins have no registers to spare for both kinds of work at once.
      if constexpr (kWork & kSums)
        run_segments<V, kTwinRows, true, kSums>(sweep, segment, slice, column, nullptr);
      if constexpr (kWork & kDots)
        run_segments<V, kTwinRows, true, kDots>(sweep, segment, slice, column, sweep.unreduced + waiting);
      advance(kTwinRows);
    }
    for (const Segment* end = segment + tile.singles; segment < end;) {
      if (kAbreast > 1 && end - segment >= kAbreast && segment[kAbreast - 1].length == segment->length) {
        run_segments<V, kAbreast, false, kWork>(sweep, segment, slice, column, sweep.unreduced + waiting);
        advance(kAbreast);
      } else {
        run_segments<V, 1, false, kWork>(sweep, segment, slice, column, sweep.unreduced + waiting);
        advance(1);
      }
    }
  }
  if constexpr (kWork & kDots) reduce_dots(sweep.unreduced, waiting, dots, sweep.first_panel);
}

template <int kWork, int V = kPanelVectors>
void sweep_band(const Band& band, const Sweep& sweep, i64 vectors) {
  if (vectors == V) return sweep_band<V, kWork>(band, sweep);
  if constexpr (V > 1) sweep_band<kWork, V - 1>(band, sweep, vectors);
}

}  // namespace sparsecl::sparse
