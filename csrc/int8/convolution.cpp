// Convolutions of channels-last images, as products whose samples are the patches under each output pixel.
#include "product.h"

namespace sparsecl::int8 {
namespace {

// One dimension of the images.
struct Axis {
  i64 size, kernel, stride, padding, dilation;

  explicit Axis(const std::array<i64, 5>& given)
      : size(given[0]), kernel(given[1]), stride(given[2]), padding(given[3]), dilation(given[4]) {
    constexpr i64 kLargest = 1 << 24;
    for (const i64 each : {size, kernel, stride, padding + 1, dilation})
      require(each > 0 && each <= kLargest, "a convolution's sizes are out of range");
    require(padded() > dilation * (kernel - 1), "a convolution's kernel does not fit in its image");
  }

  i64 padded() const { return size + 2 * padding; }
  i64 outputs() const { return (padded() - dilation * (kernel - 1) - 1) / stride + 1; }
};

struct Convolution {
  const Layer& layer;
  const Axis down, across;
  const bool prefetched;
  const i64 channels = layer.plan.patch.channels;
  const i64 height = down.outputs(), width = across.outputs();

  // Walks the output pixels of a batch from `first` on, without a division for each.
  struct Pixel {
    const Convolution& of;
    i64 image, y, x;

    Pixel(const Convolution& of, i64 first)
        : of(of), image(first / of.width / of.height), y(first / of.width % of.height), x(first % of.width) {}
    void advance() {
      if (++x < of.width) return;
      x = 0;
      if (++y == of.height) y = 0, image++;
    }
  };

  void run_pointwise(const float* images, i64 count, const Epilogue<float>& epilogue) const {
    const bool every_pixel = down.stride == 1 && across.stride == 1;
    run(count, epilogue, prefetched && every_pixel ? images : nullptr, [&](Levels& levels, i64 first) {
      const float* rows[kPanel];
      Pixel at(*this, first);
      for (i64 s = 0; s < levels.samples; s++, at.advance())
        rows[s] =
            images +
            ((at.image * down.size + at.y * down.stride) * across.size + at.x * across.stride) * channels;
      levels.quantize_rows(rows, channels, {}, nullptr);
    });
  }

  void run_patches(const float* images, i64 count, const Epilogue<float>& epilogue) const {
    // As many images together as keep their levels in the cache.
    const i64 together = std::clamp<i64>((1 << 19) / (down.padded() * line_bytes()), 1, count);
    const Scratch<uint8_t> padded(together * down.padded() * line_bytes() + kBytes);
    const Scratch<Grid> grids(together);
    for (i64 image = 0; image < count; image += together) {
      const i64 taken = std::min(together, count - image);
      quantize_images(images + image * down.size * across.size * channels, taken, grids.data(),
                      padded.data());
      run(taken, epilogue.from(image * height * width), nullptr, [&](Levels& levels, i64 first) {
        for (i64 group = 0; group * kGroup < levels.samples; group++)
          gather(padded.data(), grids.data(), first, levels, group);
      });
    }
  }

 private:
  // `pixels` is null unless they are the samples themselves, in order, and worth prefetching.
  template <class Fill>
  void run(i64 images, const Epilogue<float>& epilogue, const float* pixels, Fill fill) const {
    const auto cycles = [&](i64 count) { return layer.plan.cycles(count); };
    for_each_run(images * height * width, channels + layer.plan.rows, cycles, [&](i64 first, i64 count) {
      const Runs next_inputs{pixels ? pixels + (first + count) * channels : nullptr, channels, channels};
      multiply(layer, count, epilogue.from(first), next_inputs,
               [&](Levels& levels, i64 later) { fill(levels, first + later); });
    });
  }

  // Of a padded row of levels. Its last vector may spill over, so each row has room of its own for that.
  i64 line_bytes() const { return round_up(across.padded() * channels, kBytes) + kBytes; }

  // Each image has one grid, in every lane, since a pixel lies in several patches.
  void quantize_images(const float* images, i64 count, Grid* grids, uint8_t* padded) const {
    const i64 floats = across.size * channels, margin = across.padding * channels,
              cycles = count * down.size * floats / 8;
    const Scratch<Range> ranges(count * down.size);
    share(count * down.size, cycles, [&](i64 begin, i64 end) {
      for (i64 row = begin; row < end; row++) ranges[row] = range_of(images + row * floats, floats);
    });
    for (i64 image = 0; image < count; image++) {
      Range whole;
      for (i64 y = 0; y < down.size; y++) whole.add(ranges[image * down.size + y]);
      whole.set(0, whole);
      grids[image] = Range{splat(whole.high[0]), splat(whole.low[0])}.grid();
    }
    share(count * down.padded(), cycles, [&](i64 begin, i64 end) {
      for (i64 line = begin; line < end; line++) {
        const i64 image = line / down.padded(), y = line % down.padded() - down.padding;
        const Grid& grid = grids[image];
        uint8_t* to = padded + line * line_bytes();
        if (y < 0 || y >= down.size) {
          std::memset(to, grid.zero[0], line_bytes());
          continue;
        }
        quantize(images + (image * down.size + y) * floats, floats, grid.inverse, grid.zero, to + margin, 1);
        std::memset(to, grid.zero[0], margin), std::memset(to + margin + floats, grid.zero[0], margin);
      }
    });
  }

  // Copies a group's patches in whole vectors. What follows a run meets only absent weights.
  void gather(const uint8_t* padded, const Grid* grids, i64 first, Levels& levels, i64 group) const {
    const Patch& patch = layer.plan.patch;
    const i64 count = levels.samples_in(group), line = line_bytes();
    Grid& grid = levels.grids[group];
    const uint8_t* corners[kGroup];
    Pixel at(*this, first + group * kGroup);
    for (int s = 0; s < kGroup; s++) {
      corners[s] =
          padded + (at.image * down.padded() + at.y * down.stride) * line + at.x * across.stride * channels;
      grid.step[s] = grids[at.image].step[0], grid.zero[s] = grids[at.image].zero[0];
      if (s + 1 < count) at.advance();
    }
    Bytes* to = levels.group(group);
    for (i64 y = 0; y < down.kernel; y++)
      for (i64 x = 0; x < across.kernel; x += patch.run) {
        const i64 begin = y * down.dilation * line + x * across.dilation * channels,
                  end = begin + patch.run_bytes();
        for (i64 offset = begin; offset < end; offset += kBytes)
          for (int s = 0; s < kGroup; s++) *to++ = load_as<Bytes>(corners[s] + offset);
      }
  }
};

// Each axis is (size, kernel, stride, padding, dilation).
void int8_convolution(Buffer x, Buffer residual, Buffer out, Opaque plan, Buffer scales, Buffer bias,
                      int activation, std::array<i64, 5> down, std::array<i64, 5> across) {
  const Layer layer(plan, scales, {}, bias);
  const Convolution convolution{layer, Axis(down), Axis(across), outgrow_cache(x, residual, out)};
  const Axis &y = convolution.down, &along = convolution.across;
  const Patch& patch = layer.plan.patch;
  require(patch.taps == y.kernel * along.kernel && patch.run == (along.dilation == 1 ? along.kernel : 1),
          "a convolution got another kernel's plan");
  const i64 rows = layer.plan.rows, images = x.size / patch.channels / y.size / along.size;
  require(double(images) * convolution.height * convolution.width * rows == out.size,
          "a convolution's output has the wrong size");
  const float* from = x.as<const float>(images * y.size * along.size * patch.channels);
  const auto epilogue = layer.epilogue(out.as<float>(out.size), residual.as_optional<const float>(out.size),
                                       checked_activation(activation));
  if (!images) return;
  if (patch.taps == 1 && patch.groups == 1 && !y.padding && !along.padding)
    convolution.run_pointwise(from, images, epilogue);
  else
    convolution.run_patches(from, images, epilogue);
}

const Exported exported("int8_convolution", int8_convolution);

}  // namespace
}  // namespace sparsecl::int8
