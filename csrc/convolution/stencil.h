// How output pixels are cut into tiles, and which input pixels a tile needs.
//
// A tile is `rows` rows of `strips` vectors. Images are cut into bands of `rows` rows, and the bands are laid
// side by side, so a vector runs on from one band or image into the next and any width fills its lanes.
//
// A channel's panel holds the tile's input once for each column of the kernel, already shifted and strided.
// The kernel's rows share it: every tap then reads the tile's worth of consecutive, aligned vectors.
#pragma once

#include <algorithm>
#include <vector>

#include "sparse/registers.h"

namespace sparsecl::convolution {

using sparse::with_constant;

constexpr int kMostVectors = 8;  // in a tile: enough sums to hide an FMA's latency on two ports

struct Axis {
  i64 kernel = 1, stride = 1, padding = 0, dilation = 1;

  bool fits(i64 size) const { return size > 0 && size + 2 * padding > dilation * (kernel - 1); }
  i64 output_size(i64 size) const { return (size + 2 * padding - dilation * (kernel - 1) - 1) / stride + 1; }
  bool is_identity() const { return kernel == 1 && stride == 1 && padding == 0; }
};

struct TileShape {
  int rows, strips;

  int vectors() const { return rows * strips; }
};

struct Stencil {
  Axis y, x;
  TileShape tile;
  std::vector<i64> lines;       // the input rows in the panel, counted from the tile's first
  std::vector<i64> first_line;  // for each row of the kernel

  Stencil(Axis y, Axis x, TileShape tile) : y(y), x(x), tile(tile), first_line(y.kernel, -1) {
    // Kernel rows that are whole strides apart read the same lines, one tile row later for each stride.
    for (i64 leader = 0; leader < y.kernel; leader++) {
      if (first_line[leader] >= 0) continue;
      const i64 base = lines.size(), top = leader * y.dilation;
      i64 length = tile.rows;
      for (i64 row = leader; row < y.kernel; row++) {
        const i64 distance = row * y.dilation - top, shift = distance / y.stride;
        if (distance % y.stride) continue;
        if (shift > length) break;
        first_line[row] = base + shift, length = shift + tile.rows;
      }
      for (i64 line = 0; line < length; line++) lines.push_back(top + line * y.stride - y.padding);
    }
  }

  i64 taps() const { return y.kernel * x.kernel; }

  // In vectors: the size of a channel's panel, and where a tap starts in it.
  i64 channel_vectors() const { return x.kernel * lines.size() * tile.strips; }
  i64 tap_offset(i64 tap) const {
    return (tap % x.kernel * lines.size() + first_line[tap / x.kernel]) * tile.strips;
  }
};

// The output pixels of some images, as tiles.
struct Tiling {
  TileShape tile;
  i64 first_image, images, height, width;

  i64 bands() const { return ceil_div(height, tile.rows); }
  i64 lanes() const { return images * bands() * width; }
  i64 count() const { return ceil_div(lanes(), tile.strips * kLanes); }
};

}  // namespace sparsecl::convolution
