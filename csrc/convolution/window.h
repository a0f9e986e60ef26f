// Moves a tile's pixels between a batch of images, in either memory format, and a panel.
#pragma once

#include "sparse/lookahead.h"
#include "stencil.h"

namespace sparsecl::convolution {

struct Layout {
  i64 images, channels, height, width;
  bool channels_last;

  i64 size() const { return images * channels * height * width; }
  i64 channel_stride() const { return channels_last ? 1 : height * width; }
  i64 pixel_stride() const { return channels_last ? channels : 1; }
};

using Lookahead = sparse::Lookahead<1>;

// Where each lane of each vector in a channel's panel lies in the images. Lanes in the padding lie nowhere.
class Window {
 public:
  Window(const Stencil& stencil, Layout layout);

  void move_to(const Tiling& tiling, i64 tile);

  // The panels of `count` channels from `first` on follow each other.
  template <class T>
  void read(const T* images, i64 first, i64 count, Floats* panels) const;
  // Only for a stride of 1.
  template <class T>
  void write(const Floats* panels, i64 first, i64 count, T* images) const;
  void add(const Floats* panels, i64 first, i64 count, float* images) const;
  template <class T>
  void prefetch(const T* images, i64 first, i64 count, Lookahead& ahead) const;

 private:
  // Consecutive lanes whose pixels are `step_` elements apart. Channels first, one load reaches them all.
  struct Run {
    i64 offset;
    int32_t lane, length;
  };

  template <int kChannels, class T>
  void read_planes(const T* plane, i64 room, Floats* panels) const;
  template <class T>
  void read_pixels(const T* channel, i64 count, Floats* panels) const;
  template <class Put>
  void put_pixels(const Floats* panels, i64 count, Put put) const;

  const Stencil& stencil_;
  const Layout layout_;
  const i64 vectors_, step_, longest_run_;
  std::vector<Run> runs_;
  std::vector<std::pair<int32_t, int32_t>> spans_;  // each vector's first and last run
  std::vector<i64> pixels_;                         // channels last: each lane's offset, or -1
};

}  // namespace sparsecl::convolution
