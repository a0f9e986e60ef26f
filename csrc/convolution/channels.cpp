// Passes over whole tensors that depend on where the channels lie.
#include "exported.h"
#include "sparse/bitmap.h"

namespace sparsecl::convolution {
namespace {

using sparse::Range;

constexpr i64 kElementsPerThread = 1 << 15;
constexpr i64 kTermsInFloat = 256;  // longer sums go on in double

// `from` has room for whole squares.
template <class T>
void transpose_one(const T* from, i64 height, i64 width, T* to) {
  for (i64 top = 0; top < height; top += kLanes)
    for (i64 left = 0; left < width; left += kLanes) {
      const i64 rows = height - top, columns = width - left;
      decltype(sparse::load_elements(from, 0)) square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; i++)
        square[i] = sparse::load_elements(from + (top + i) * width + left, kLanes);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; i++)
        if (i < columns) sparse::store_elements(to + (left + i) * height + top, square[i], rows);
    }
}

// Transposes each of a stack of `height` by `width` matrices, which turns a weight's memory format. `out` may
// be `stack`.
void transpose_each(Buffer stack, i64 height, i64 width, Buffer out) {
  require(height > 0 && width > 0 && height <= stack.size / width && stack.size % (height * width) == 0,
          "a stack holds whole matrices");
  const i64 size = height * width;
  sparse::with_moved_type(stack, [&](auto element) {
    using T = decltype(element);
    const T* from = sparse::moved<const T>(stack, stack, stack.size);
    T* to = sparse::moved<T>(out, stack, stack.size);
    parallel_for(stack.size / size, kElementsPerThread / size, [=](i64 begin, i64 end) {
      const Scratch<T> copy(round_up(height, kLanes) * width + kLanes);
      for (i64 i = begin; i < end; i++) {
        std::copy_n(from + i * size, size, copy.data());
        transpose_one(copy.data(), height, width, to + i * size);
      }
    });
  });
}

template <class T>
void add_planes(const T* images, Range planes, i64 channels, i64 pixels, double* totals) {
  for (i64 plane = planes.begin, channel = plane % channels; plane < planes.end; plane++) {
    for (i64 first = 0; first < pixels; first += kTermsInFloat * kLanes) {
      Floats sum = {};
      for (i64 i = first; i < std::min(pixels, first + kTermsInFloat * kLanes); i += kLanes)
        sum += load(images + plane * pixels + i, pixels - i);
      totals[channel] += sum_lanes(sum);
    }
    if (++channel == channels) channel = 0;
  }
}

// Few channels would leave lanes idle, so several pixels count as one line.
template <class T>
void add_pixels(const T* images, Range pixels, i64 channels, double* totals) {
  const i64 line = channels * (channels < 4 * kLanes ? kLanes : 1), end = pixels.end * channels;
  const Scratch<float> sums(round_up(line, kLanes));
  for (i64 at = pixels.begin * channels; at < end;) {
    std::fill_n(sums.data(), round_up(line, kLanes), 0.f);
    for (i64 term = 0; term < kTermsInFloat && at < end; term++, at += line)
      for (i64 i = 0, count = std::min(line, end - at); i < count; i += kLanes)
        store(&sums[i], load(&sums[i]) + load(images + at + i, count - i));
    for (i64 first = 0; first < line; first += channels)
      for (i64 channel = 0; channel < channels; channel++) totals[channel] += sums[first + channel];
  }
}

// The sum over each channel of images that are seen as (outer, channels, inner).
void sum_channels(Buffer images, i64 inner, Buffer out) {
  const i64 channels = out.size;
  require(channels > 0 && inner > 0 && inner <= INT64_MAX / channels && images.size % (channels * inner) == 0,
          "images hold whole channels");
  with_float_type(images, [&](auto element) {
    using T = decltype(element);
    const T* from = images.as<const T>(images.size);
    const i64 parts = part_count(images.size, kElementsPerThread), stride = round_up(channels, 8) + 8;
    std::vector<double> totals(parts * stride);
    parallel_parts(parts, [&](i64 part) {
      double* own = &totals[part * stride];
      if (inner == 1)
        add_pixels(from, sparse::share(images.size / channels, part, parts), channels, own);
      else
        add_planes(from, sparse::share(images.size / inner, part, parts), channels, inner, own);
    });
    T* to = out.as<T>(channels);
    for (i64 channel = 0; channel < channels; channel++) {
      for (i64 part = 1; part < parts; part++) totals[channel] += totals[part * stride + channel];
      store(to + channel, splat(float(totals[channel])), 1);
    }
  });
}

const Exported exported[] = {
    {"transpose_each", transpose_each},
    {"sum_channels", sum_channels},
};

}  // namespace
}  // namespace sparsecl::convolution
