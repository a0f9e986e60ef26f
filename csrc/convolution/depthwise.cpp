// The forward pass of a convolution in which each channel has its own kernel. No input is shared among
// outputs' channels, so panels and plans would not pay, and each memory format gets a direct loop.
#include "exported.h"
#include "plan.h"
#include "simd.h"
#include "sparse/csr.h"

namespace sparsecl::convolution {
namespace {

constexpr i64 kVectorsPerThread = 1 << 12;

template <class T>
struct Depthwise {
  Axis y, x;
  i64 images, channels, height, width;
  const T* in;
  const float* bias;
  T* out;

  i64 out_height = y.output_size(height), out_width = x.output_size(width), taps = y.kernel * x.kernel;

  // `weights` is (channels, taps). Zeros are skipped, whether absent or not.
  void planar(const float* weights) const {
    const i64 vectors = out_height * ceil_div(out_width, kLanes);
    // The last rows and vectors read past the padded plane, and drop what they make of it.
    const i64 pitch = round_up(width + 2 * x.padding, kLanes) + 3 * kLanes;
    const i64 size = (height + 2 * y.padding + kRows * y.stride) * pitch;
    parallel_for(images * channels, kVectorsPerThread / (4 * vectors), [&](i64 begin, i64 end) {
      Scratch<float> padded(size);
      Scratch<Tap> kept(taps);
      std::fill_n(padded.data(), size, 0.f);
      for (i64 plane = begin; plane < end; plane++) {
        const i64 channel = plane % channels;
        Tap* last = kept.data();
        const float* weight = weights + channel * taps;
        for (i64 i = 0; i < y.kernel; i++)
          for (i64 j = 0; j < x.kernel; j++, weight++) {
            *last = {i * y.dilation * pitch + j * x.dilation, *weight};
            last += *weight != 0;
          }
        for (i64 row = 0; row < height && last != kept.data(); row++)
          for (i64 j = 0; j < width; j += kLanes)
            store(&padded[(row + y.padding) * pitch + x.padding + j],
                  load(in + (plane * height + row) * width + j, width - j));
        const auto sweep = x.stride == 1 ? &Depthwise::sweep_plane<1> : &Depthwise::sweep_plane<2>;
        (this->*sweep)(padded.data(), pitch, kept.data(), last, bias ? bias[channel] : 0,
                       out + plane * out_height * out_width);
      }
    });
  }

  // `weights` is (vectors of channels, taps, lanes). A tap that is zero in all lanes is skipped.
  void interleaved(const float* weights) const {
    const i64 vectors = ceil_div(channels, kLanes), pixels = images * out_height * out_width;
    Scratch<int32_t> kept(vectors * taps), counts(vectors);
    for (i64 v = 0; v < vectors; v++) {
      counts[v] = 0;
      for (i64 tap = 0; tap < taps; tap++) {
        kept[v * taps + counts[v]] = tap;
        counts[v] += to_bits(load(weights + (v * taps + tap) * kLanes) != 0) != 0;
      }
    }
    Scratch<i64> offsets(taps);
    for (i64 tap = 0; tap < taps; tap++)
      offsets[tap] = (tap / x.kernel * y.dilation * width + tap % x.kernel * x.dilation) * channels;

    // `source(tap, p)` is the input pixel under a tap of output pixel `first + p`.
    const auto sweep = [&](i64 first, i64 count, auto source) {
      const auto one_vector = [&](i64 v, i64 lanes) __attribute__((always_inline)) {
        Floats sums[kPixels];
        for (Floats& sum : sums) sum = bias ? load(bias + v * kLanes, lanes) : Floats{};
        for (const int32_t *tap = &kept[v * taps], *last = tap + counts[v]; tap < last; tap++) {
          const Floats weight = load(weights + (v * taps + *tap) * kLanes);
#pragma GCC unroll 8
          for (int p = 0; p < kPixels; p++) sums[p] += weight * load(source(*tap, p) + v * kLanes, lanes);
        }
        T* to = out + first * channels + v * kLanes;
#pragma GCC unroll 8
        for (int p = 0; p < kPixels; p++)
          if (p < count) store(to + p * channels, sums[p], lanes);
      };
      for (i64 v = 0; v < channels / kLanes; v++) one_vector(v, kLanes);
      if (channels % kLanes) one_vector(channels / kLanes, channels % kLanes);
    };
    const std::vector<T> zeros(channels);
    parallel_for(ceil_div(pixels, kPixels), kVectorsPerThread / (taps * vectors), [&](i64 begin, i64 end) {
      Scratch<const T*> sources(taps * kPixels);
      for (i64 first = begin * kPixels; first < end * kPixels; first += kPixels) {
        const Pixel at{first / out_width / out_height, first / out_width % out_height, first % out_width};
        if (const T* corner = inner_corner(at)) {
          sweep(first, kPixels, [=, offsets = offsets.data(), step = x.stride * channels](i64 tap, int p) {
            return corner + offsets[tap] + p * step;
          });
        } else {
          const i64 count = std::min<i64>(kPixels, pixels - first);
          find_sources(at, count, zeros.data(), sources.data());
          sweep(first, count, [table = sources.data()](i64 tap, int p) { return table[tap * kPixels + p]; });
        }
      }
    });
  }

  static constexpr int kRows = 4, kPixels = 8;  // independent sums in each format

  struct Pixel {
    i64 image, row, column;
  };
  struct Tap {
    i64 offset;
    float weight;
  };

  template <size_t... I>
  static Floats even_lanes(const float* from, std::index_sequence<I...>) {
    return __builtin_shufflevector(load(from), load(from + kLanes), (2 * I)...);
  }

  template <int kStride>
  void sweep_plane(const float* padded, i64 pitch, const Tap* first, const Tap* last, float start,
                   T* plane) const {
    const i64 step = y.stride * pitch, rows = out_height, columns = out_width;
    for (i64 row = 0; row < rows; row += kRows)
      for (i64 j = 0; j < columns; j += kLanes) {
        Floats sums[kRows];
        for (Floats& sum : sums) sum = splat(start);
        for (const Tap* tap = first; tap < last; tap++)
#pragma GCC unroll 4
          for (int i = 0; i < kRows; i++) {
            const float* from = padded + (row + i) * step + j * kStride + tap->offset;
            sums[i] += tap->weight *
                       (kStride == 1 ? load(from) : even_lanes(from, std::make_index_sequence<kLanes>()));
          }
#pragma GCC unroll 4
        for (int i = 0; i < kRows; i++)
          if (row + i < rows) store(plane + (row + i) * columns + j, sums[i], columns - j);
      }
  }

  // The input under the first tap of `at`, if the next kPixels outputs share a row and touch no padding.
  const T* inner_corner(Pixel at) const {
    const i64 top = at.row * y.stride - y.padding, left = at.column * x.stride - x.padding;
    const i64 bottom = top + (y.kernel - 1) * y.dilation;
    const i64 right = left + (kPixels - 1) * x.stride + (x.kernel - 1) * x.dilation;
    if (top < 0 || left < 0 || bottom >= height || right >= width) return nullptr;
    return in + ((at.image * height + top) * width + left) * channels;
  }

  // (taps, kPixels): the input pixel under each tap of `count` output pixels, or `zeros`.
  void find_sources(Pixel first, i64 count, const T* zeros, const T** sources) const {
    using Pointers = uint64_t __attribute__((vector_size(8 * kPixels)));
    Pointers top{}, left{}, corner{};
    auto [image, row, column] = first;
    for (int p = 0; p < kPixels; p++) {
      top[p] = row * y.stride - y.padding, left[p] = column * x.stride - x.padding;
      corner[p] = (image * height + top[p]) * width + left[p];
      if (p + 1 >= count || ++column < out_width) continue;
      column = 0;
      if (++row == out_height) row = 0, image++;
    }
    const uint64_t pixel = channels * sizeof(T);
    corner = corner * pixel + uintptr_t(in);
    for (i64 i = 0; i < y.kernel * y.dilation; i += y.dilation)
      for (i64 j = 0; j < x.kernel * x.dilation; j += x.dilation, sources += kPixels) {
        const auto inside = (top + i < uint64_t(height)) & (left + j < uint64_t(width));
        const Pointers found = inside ? corner + (i * width + j) * pixel : Pointers{} + uintptr_t(zeros);
        std::memcpy(sources, &found, sizeof found);
      }
  }
};

// `shape` is the input's (batch, height, width), and the output has its format. `values` and `bias` are
// float32.
void depthwise_convolution(Planner& planner, Buffer crow, Buffer col, Buffer in, std::array<i64, 3> shape,
                           bool in_channels_last, Buffer values, Buffer bias, Buffer out,
                           bool out_channels_last) {
  const Weight& weight = planner.weight;
  const i64 channels = weight.groups, taps = weight.y.kernel * weight.x.kernel;
  const sparse::Csr csr(crow, col, taps);
  require(weight.rows == 1 && weight.channels == 1 && csr.rows == channels && weight.x.stride <= 2,
          "a depthwise convolution has one channel a group, and a stride of at most 2 along the width");
  require(shape[0] >= 0 && weight.y.fits(shape[1]) && weight.x.fits(shape[2]),
          "the images must hold the kernel");

  const bool channels_last = in_channels_last && out_channels_last;  // one pixel counts as channels-last
  const i64 lanes = channels_last ? kLanes : 1, size = round_up(channels, lanes) * taps;
  const float* given = values.as<const float>(csr.nnz);
  Scratch<float> weights(size);
  std::fill_n(weights.data(), size, 0.f);
  csr.for_each_row(1, [&](i64 row, sparse::Range entries, const auto* columns) {
    csr.check_row(entries, columns);
    float* own = &weights[channels_last ? row / kLanes * taps * kLanes + row % kLanes : row * taps];
    for (i64 e = entries.begin; e < entries.end; e++) own[columns[e] * lanes] = given[e];
  });

  with_float_type(in, [&](auto element) {
    using T = decltype(element);
    const auto [images, height, width] = shape;
    const i64 outputs = images * channels * weight.y.output_size(height) * weight.x.output_size(width);
    const Depthwise<T> layer{weight.y,
                             weight.x,
                             images,
                             channels,
                             height,
                             width,
                             in.as<const T>(images * channels * height * width),
                             bias.as_optional<const float>(channels),
                             out.as<T>(outputs)};
    channels_last ? layer.interleaved(weights.data()) : layer.planar(weights.data());
  });
}

const Exported exported{"depthwise_convolution", depthwise_convolution};

}  // namespace
}  // namespace sparsecl::convolution
