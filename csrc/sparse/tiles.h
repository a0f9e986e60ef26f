// A pattern cut into tiles, for the kernels whose SIMD axis is the batch.
//
// Those kernels transpose a few vectors of samples into a panel. A tile is so narrow that its slice of the
// panel stays in the first-level cache, and it lists its rows by length so that the inner loop's exit is
// predicted.
#pragma once

#include "csr.h"
#include "simd.h"

namespace sparsecl::sparse {

// A panel's vectors of samples. In bfloat16, twice as many take the same cache.
constexpr int kPanelVectors = 4, kPairedPanelVectors = 8;
// Neighbouring rows with the same columns, as in a block pattern, share their loads. Their sums fill half the
// registers.
constexpr int kGroupRows = kRegisters / 2 / kPanelVectors;
// How many segments ahead a kernel fetches values, which lie apart in row-major order.
constexpr int kLookAhead = 16;
// The widest tile whose columns are bytes.
constexpr i64 kNarrowTile = 256;

// One row's entries inside one tile.
struct Segment {
  uint32_t start;  // of its values, from the band's first entry
  uint16_t row;    // from the band's first row
  uint16_t length;
};

// Its segments are `row_groups` of kGroupRows, then `singles`.
struct Tile {
  int32_t first_column, row_groups, singles;
};

// Rows whose sums stay in the second-level cache, with their non-empty tiles.
struct Band {
  Range rows, entries;
  std::vector<Tile> tiles;
  std::vector<Segment> segments;
  std::vector<uint16_t> late_rows;  // that have nothing in the first tile
};

// Holds indices only, all validated, and nothing of the caller's.
struct Tiles {
  // Of the pattern, or of its transpose.
  Tiles(Buffer crow, Buffer col, i64 columns, bool transposed);
  i64 nbytes() const;
  i64 index_bytes() const { return width <= kNarrowTile ? 1 : 2; }

  i64 rows, columns, nnz;
  i64 width;  // of a tile: whole vectors of columns
  i64 tallest_band = 0, longest_segment = 0;
  bool has_row_groups;
  std::vector<Band> bands;
  // Of each entry within its tile, in the order of the segments, and then a word that is read but not used.
  Array<uint8_t> column;
  // A transpose cannot read the values in place. Its segments index a copy in their own order, taken from
  // here.
  Array<uint32_t> source;
};

// Transposing a row of a panel in or out costs about as much as this many entries.
constexpr i64 kEntriesPerTransposedRow = 4;

}  // namespace sparsecl::sparse
