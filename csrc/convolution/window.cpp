#include "window.h"

namespace sparsecl::convolution {
namespace {

constexpr int kPlanesTogether = 8;

SPARSECL_INLINE LaneBits lanes_from(int first, int count) { return ((1u << count) - 1) << first; }

}  // namespace

Window::Window(const Stencil& stencil, Layout layout)
    : stencil_(stencil),
      layout_(layout),
      vectors_(stencil.channel_vectors()),
      step_(stencil.x.stride * layout.pixel_stride()),
      longest_run_(layout.channels_last ? kLanes : ceil_div(kLanes, step_)),
      spans_(vectors_),
      pixels_(layout.channels_last ? vectors_ * kLanes : 0) {}

void Window::move_to(const Tiling& tiling, i64 tile) {
  const Axis y = stencil_.y, x = stencil_.x;
  const i64 strips = tiling.tile.strips, lines = stencil_.lines.size(), bands = tiling.bands();
  const i64 line_stride = layout_.width * layout_.pixel_stride();
  const i64 image_stride = layout_.channels * layout_.height * layout_.width;

  const i64 first_lane = tile * strips * kLanes;
  i64 column = first_lane % tiling.width, band = first_lane / tiling.width % bands;
  i64 image = first_lane / tiling.width / bands;
  runs_.clear();
  for (i64 strip = 0; strip < strips; strip++) {
    // The strip's lanes, band by band.
    struct Part {
      i64 image, top, left;
      int32_t lane, length;
    } parts[kLanes];
    int part_count = 0;
    for (int32_t lane = 0; lane < kLanes && image < tiling.images;) {
      const int32_t length = std::min<i64>(kLanes - lane, tiling.width - column);
      parts[part_count++] = {tiling.first_image + image, band * tiling.tile.rows * y.stride,
                             column * x.stride - x.padding, lane, length};
      lane += length;
      if ((column += length) == tiling.width) column = 0, band++;
      if (band == bands) band = 0, image++;
    }

    for (i64 tap = 0; tap < x.kernel; tap++) {
      // Their runs under this column of the kernel, less the padding to the left and right.
      Run shifted[kLanes];
      i64 tops[kLanes];
      int count = 0;
      for (const Part* part = parts; part < parts + part_count; part++) {
        const i64 left = part->left + tap * x.dilation;
        i64 begin = 0, end = part->length;
        while (begin < end && left + begin * x.stride < 0) begin++;
        while (begin < end && left + (end - 1) * x.stride >= layout_.width) end--;
        for (; begin < end; begin += longest_run_) {
          tops[count] = part->top;
          shifted[count++] = {part->image * image_stride + (left + begin * x.stride) * layout_.pixel_stride(),
                              int32_t(part->lane + begin), int32_t(std::min(longest_run_, end - begin))};
        }
      }
      for (i64 line = 0; line < lines; line++) {
        const int32_t first = runs_.size();
        for (int i = 0; i < count; i++)
          if (const i64 row = tops[i] + stencil_.lines[line]; 0 <= row && row < layout_.height)
            runs_.emplace_back(shifted[i]).offset += row * line_stride;
        spans_[(tap * lines + line) * strips + strip] = {first, runs_.size()};
      }
    }
  }

  if (!layout_.channels_last) return;
  std::fill(pixels_.begin(), pixels_.end(), -1);
  for (i64 v = 0; v < vectors_; v++)
    for (int32_t r = spans_[v].first; r < spans_[v].second; r++) {
      const Run run = runs_[r];
      for (i64 i = 0, step = step_; i < run.length; i++)
        pixels_[v * kLanes + run.lane + i] = run.offset + i * step;
    }
}

// `room` is the number of elements from `plane` to the end of the images.
template <int kChannels, class T>
void Window::read_planes(const T* plane, i64 room, Floats* panels) const {
  const i64 stride = layout_.channel_stride(), vectors = vectors_;
  const int32_t step = std::min<i64>(step_, kLanes);
  const Ints steps = kLane * step;
  for (i64 v = 0; v < vectors; v++) {
    Floats held[kChannels] = {};
    for (int32_t r = spans_[v].first; r < spans_[v].second; r++) {
      const Run run = runs_[r];
      const Ints source = steps - run.lane * step;
      const LaneBits lanes = lanes_from(run.lane, run.length);
      const auto merge = [&](int c, Floats loaded) {
        held[c] = select(lanes, permute(loaded, source), held[c]);
      };
      if (__builtin_expect(run.offset + (kChannels - 1) * stride + kLanes <= room, 1)) {
#pragma GCC unroll 8
        for (int c = 0; c < kChannels; c++) merge(c, load(plane + run.offset + c * stride));
      } else {
        Floats last[kChannels];
#pragma GCC unroll 1
        for (int c = 0; c < kChannels; c++)
          last[c] = load(plane + run.offset + c * stride, room - run.offset - c * stride);
#pragma GCC unroll 8
        for (int c = 0; c < kChannels; c++) merge(c, last[c]);
      }
    }
#pragma GCC unroll 8
    for (int c = 0; c < kChannels; c++) panels[c * vectors + v] = held[c];
  }
}

template <class T>
void Window::read_pixels(const T* channel, i64 count, Floats* panels) const {
  alignas(64) static constexpr T kPadding[kLanes] = {};
  const i64 vectors = vectors_;
  for (i64 v = 0; v < vectors; v++) {
    const i64* pixels = &pixels_[v * kLanes];
    const auto move = [&](i64 first, i64 channels) __attribute__((always_inline)) {
      Floats square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; i++)
        square[i] = load(pixels[i] < 0 ? kPadding : channel + first + pixels[i], channels);
      transpose(square);
      Floats* to = panels + first * vectors + v;
#pragma GCC unroll 16
      for (int c = 0; c < kLanes; c++, to += vectors)
        if (c < channels) *to = square[c];
    };
    i64 first = 0;
    for (; first + kLanes <= count; first += kLanes) move(first, kLanes);
    if (first < count) move(first, count - first);
  }
}

template <class T>
void Window::read(const T* images, i64 first, i64 count, Floats* panels) const {
  if (layout_.channels_last) return read_pixels(images + first, count, panels);
  for (i64 c = 0; c < count; c += kPlanesTogether) {
    const i64 offset = (first + c) * layout_.channel_stride();
    with_constant<kPlanesTogether>(count - c, [&](auto channels) {
      read_planes<channels()>(images + offset, layout_.size() - offset, panels + c * vectors_);
    });
  }
}

// Calls `put(offset, a pixel's channels, how many)`.
template <class Put>
void Window::put_pixels(const Floats* panels, i64 count, Put put) const {
  const i64 vectors = vectors_;
  for (i64 v = 0; v < vectors; v++) {
    const i64* pixels = &pixels_[v * kLanes];
    const auto move = [&](i64 first, i64 channels) __attribute__((always_inline)) {
      Floats square[kLanes];
      const Floats* from = panels + first * vectors + v;
#pragma GCC unroll 16
      for (int c = 0; c < kLanes; c++, from += vectors) square[c] = c < channels ? *from : Floats{};
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; i++)
        if (pixels[i] >= 0) put(pixels[i] + first, square[i], channels);
    };
    i64 first = 0;
    for (; first + kLanes <= count; first += kLanes) move(first, kLanes);
    if (first < count) move(first, count - first);
  }
}

template <class T>
void Window::write(const Floats* panels, i64 first, i64 count, T* images) const {
  if (layout_.channels_last)
    return put_pixels(panels, count,
                      [to = images + first](i64 at, Floats v, i64 size) { store(to + at, v, size); });
  const i64 stride = layout_.channel_stride(), vectors = vectors_;
  for (i64 c = 0; c < count; c += kPlanesTogether)
    with_constant<kPlanesTogether>(count - c, [&](auto channels) {
      for (i64 v = 0; v < vectors; v++)
        for (int32_t r = spans_[v].first; r < spans_[v].second; r++) {
          const Run run = runs_[r];
          T* to = images + (first + c) * stride + run.offset;
          for (int i = 0; i < channels(); i++)
            store(to + i * stride, permute(panels[(c + i) * vectors + v], kLane + run.lane), run.length);
        }
    });
}

void Window::add(const Floats* panels, i64 first, i64 count, float* images) const {
  if (layout_.channels_last)
    return put_pixels(panels, count, [to = images + first](i64 at, Floats v, i64 size) {
      store(to + at, load(to + at, size) + v, size);
    });
  const i64 stride = layout_.channel_stride(), vectors = vectors_;
  const int32_t step = std::min<i64>(step_, kLanes);
  const Ints source = kLane / step;
  const LaneBits stepped = to_bits(source * step == kLane);
  // All channels go through between two visits to a pixel, or a load would wait for an overlapping store.
  for (i64 v = 0; v < vectors; v++)
    for (int32_t r = spans_[v].first; r < spans_[v].second; r++) {
      const Run run = runs_[r];
      const i64 size = (run.length - 1) * step + 1;
      float* to = images + first * stride + run.offset;
      for (i64 c = 0; c < count; c++, to += stride) {
        const Floats old = load(to, size);
        store(to, select(stepped, old + permute(panels[c * vectors + v], source + run.lane), old), size);
      }
    }
}

// The kernel's middle column stands for all of them.
template <class T>
void Window::prefetch(const T* images, i64 first, i64 count, Lookahead& ahead) const {
  const i64 per_column = vectors_ / stencil_.x.kernel, middle = stencil_.x.kernel / 2 * per_column;
  const Run *begin = runs_.data() + spans_[middle].first,
            *end = runs_.data() + spans_[middle + per_column - 1].second;
  if (!layout_.channels_last) {
    uintptr_t* line = ahead.append(count * (end - begin));
    for (i64 c = first; c < first + count; c++)
      for (const Run* run = begin; run < end; run++)
        *line++ = uintptr_t(images + c * layout_.channel_stride() + run->offset);
    return;
  }
  constexpr i64 kLine = 64 / sizeof(T);
  const i64 lines = ceil_div(count, kLine);
  for (const Run* run = begin; run < end; run++) {
    uintptr_t* line = ahead.append(lines * run->length);
    for (i64 i = 0; i < run->length; i++)
      for (i64 c = 0; c < lines; c++)
        *line++ = uintptr_t(images + first + run->offset + i * step_ + c * kLine);
  }
}

template void Window::prefetch(const float*, i64, i64, Lookahead&) const;
template void Window::prefetch(const BFloat16*, i64, i64, Lookahead&) const;
template void Window::prefetch(const Float16*, i64, i64, Lookahead&) const;
template void Window::read(const float*, i64, i64, Floats*) const;
template void Window::read(const BFloat16*, i64, i64, Floats*) const;
template void Window::read(const Float16*, i64, i64, Floats*) const;
template void Window::write(const Floats*, i64, i64, float*) const;
template void Window::write(const Floats*, i64, i64, BFloat16*) const;
template void Window::write(const Floats*, i64, i64, Float16*) const;

}  // namespace sparsecl::convolution
