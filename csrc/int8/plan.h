// An int8 weight, packed in the order that the microkernels read it.
//
// Two microkernels share the work. The panel kernel has samples on its lanes, and serves a sparse weight and
// many samples. The slice kernel has rows on its lanes, and serves few samples, or a weight with dense
// blocks.
#pragma once

#include <vector>

#include "bytes.h"

namespace sparsecl::int8 {

constexpr int kPanel = kBytes;  // samples: a vector holds one column of them
constexpr int kGroup = kLanes;  // samples that the slice kernel takes together
#ifndef BAND
#define BAND 128
#endif
#ifndef TILE
#define TILE (24 << 10)
#endif
constexpr int kBand = BAND;           // rows whose sums stay in the cache, and that a thread takes together
constexpr int kTile = TILE / kPanel;  // columns of a panel that stay in the L1 cache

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

struct PanelBand {
  std::vector<RowPair> pairs;  // by tile; the first tile has every row
  std::vector<uint32_t> tile_ends;
  std::vector<Step> steps;
  std::vector<QuadStep> quad_steps;
};

// Sliced ELLPACK, with a vector of rows in a slice. A step has four entries of each row. They lie either in
// one window of columns, and have indices into it, or in four neighbouring columns.
struct SliceBand {
  std::vector<uint32_t> slice_ends;
  std::vector<uint32_t> offsets;  // of each step's columns, in a group of `Levels`
  std::vector<Bytes> vectors;     // each step's weights, then its indices if it has any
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
  bool quads = false, windows = false;  // which steps the panels and the slices have
  i64 fewest_for_panel = kPanel + 1;    // samples
  i64 cost = 0;                         // rough cycles for a whole panel
  std::vector<int32_t> row_sums;        // padded to whole slices
  std::vector<PanelBand> panels;        // empty if slices are always quicker
  std::vector<SliceBand> slices;

  i64 bands() const { return ceil_div(rows, kBand); }
  i64 rows_in(i64 band) const { return band + 1 < bands() ? kBand : rows - band * kBand; }
};

}  // namespace sparsecl::int8
