// An int8 weight, packed in the order that the microkernels read it.
//
// Two microkernels share the work. The panel kernel has samples on its lanes, and serves a sparse weight and
// many samples. The slice kernel has rows on its lanes, and serves few samples, or a weight with dense
// blocks.
#pragma once

#include <algorithm>
#include <vector>

#include "bytes.h"

namespace sparsecl::int8 {

constexpr int kPanel = kBytes;  // samples: a vector holds one column of them
constexpr int kGroup = kLanes;  // samples that the slice kernel takes together
constexpr int kBand = 128;      // rows whose sums stay in the cache, and that a thread takes together
constexpr int kStepsAhead = kRegisters / 32 * 2;  // how early the panel kernel loads a step's columns
// Vectors of rows in a dense block. Two halve the loads of levels, but are twice as likely to saturate.
constexpr int kBlockVectors = kPairsSaturate ? 1 : 2;

// Four entries of a row, with the byte offsets of their columns in a tile.
struct Step {
  int8_t weights[4];
  uint16_t offsets[4];
};

// The same for four neighbouring columns, which are interleaved once for all rows.
struct QuadStep {
  int8_t weights[4];
  uint16_t offset;
};

// Two rows of a band, whose steps in a tile alternate to hide each other's latency.
struct RowPair {
  uint8_t rows[2];
  uint16_t steps;
};

// Both kernels' steps are contiguous from band to band, so that prefetching never has to start again.
struct Panels {
  struct Start {
    size_t pair, step;
  };
  std::vector<Start> starts{Start()};  // of each tile of each band, then of what follows the last
  std::vector<RowPair> pairs;          // a band's first tile has every row
  std::vector<Step> steps;
  std::vector<QuadStep> quad_steps;
};

// Sliced ELLPACK, with a row of a slice in each lane. A step has four entries of each row. They lie either in
// one window of columns, and have indices into it, or in four neighbouring columns.
struct Slices {
  struct Start {
    size_t step, byte;
  };
  std::vector<Start> starts{Start()};  // of each slice, then of what follows the last
  std::vector<uint32_t> offsets;       // of each step's columns, in a group of `Levels`
  std::vector<uint64_t> places;        // where padding is left out: the bytes that each step does have
  std::vector<Bytes> vectors;          // each step's weights, then its indices if it has any
};

// How a row of the weight lies over a sample's levels. A convolution's sample is a patch of pixels, each with
// all the channels. Its taps come in runs that are adjacent in the image, and each run starts a new vector.
struct Patch {
  i64 channels, taps = 1, run = 1, groups = 1;

  i64 run_bytes() const { return round_up(run * channels, kBytes); }
  i64 bytes() const { return taps / run * run_bytes(); }
  i64 columns() const { return channels / groups * taps; }
};

struct Plan {
  i64 rows;
  Patch patch;
  i64 tile = 0;                         // columns of a panel that stay in the L1 cache
  bool quads = false, windows = false;  // which steps the panels and the slices have
  bool compact = false;                 // whether windows are stored without their padding
  // Roughly: a whole panel on one kernel, a sample on the other, and reading the weight from far away.
  i64 panel_cycles = 0, sample_cycles = 0, reading_cycles = 0;
  std::vector<int32_t> row_sums;  // padded to whole bands
  Panels panels;                  // empty if slices are always quicker
  Slices slices;

  bool suits_panel(i64 samples) const { return panel_cycles < samples * sample_cycles; }
  i64 cycles(i64 samples) const {
    return std::max(std::min(panel_cycles, samples * sample_cycles), reading_cycles);
  }
  int slice_rows() const { return windows ? kLanes : kBlockVectors * kLanes; }
  i64 tiles() const { return ceil_div(patch.bytes(), tile); }
  i64 bands() const { return ceil_div(rows, kBand); }
  i64 rows_in(i64 index) const { return std::min<i64>(kBand, rows - index * kBand); }
};

}  // namespace sparsecl::int8
