// Sparse 2-D convolution and its gradients, with output pixels as the SIMD axis.
#include "cells.h"
#include "exported.h"
#include "parallel.h"
#include "window.h"

namespace sparsecl::convolution {
namespace {

constexpr double kCyclesPerThread = 20'000;

struct Problem {
  Weight weight;
  Layout in, out;

  Problem(const Weight& weight, std::array<i64, 3> shape, bool in_channels_last, bool out_channels_last)
      : weight(weight) {
    auto [images, height, width] = shape;
    require(images >= 0 && weight.y.fits(height) && weight.x.fits(width), "the images must hold the kernel");
    if (is_pointwise()) width *= height, height = 1;  // so that no run ends with its row
    in = {images, weight.groups * weight.channels, height, width, in_channels_last};
    out = {images, weight.groups * weight.rows, weight.y.output_size(height), weight.x.output_size(width),
           out_channels_last};
  }

  bool is_pointwise() const { return weight.y.is_identity() && weight.x.is_identity(); }
  Tiling tiling(TileShape tile, i64 first, i64 images) const {
    return {tile, first, images, out.height, out.width};
  }

  // Rough cycles for one group's tile: reading the input, and everything else.
  std::pair<double, double> tile_cycles(TileShape tile) const {
    const i64 halo = (weight.y.kernel - 1) * weight.y.dilation;
    const i64 lines = std::min(tile.rows * weight.y.kernel, tile.rows * weight.y.stride + halo);
    const i64 read = weight.x.kernel * (weight.y.kernel == 1 ? tile.rows : lines) * tile.strips;
    const double per_entry =
        std::max(.6 * tile.vectors() + .9, 2.8) + .03 * read / (weight.y.kernel * weight.x.kernel);
    return {3. * read * weight.channels,
            per_entry * weight.entries / weight.groups + 3. * weight.rows * tile.vectors()};
  }

  // The shape for which `cycles(shape)` is least.
  template <class Cycles>
  TileShape best_tile(Cycles cycles) const {
    TileShape best{};
    double least = 0;
    for (int rows = 1; rows <= (weight.y.kernel == 1 ? 1 : kMostVectors); rows++)
      for (int strips = 1; rows * strips <= kMostVectors; strips++)
        if (const double each = cycles(TileShape{rows, strips}); !best.rows || each < least)
          best = {rows, strips}, least = each;
    return best;
  }
};

// Tasks are tiles, times groups, times `shares` of the blocks of rows, each of which reads the input anew.
struct Sharing {
  i64 shares;
  double cycles;

  Sharing(const Problem& problem, TileShape tile) {
    constexpr i64 kSumsBytes = 512 << 10;  // stay in the second-level cache
    const i64 blocks = ceil_div(problem.weight.rows, kBlockRows), threads = thread_count();
    const i64 tiles = problem.tiling(tile, 0, problem.in.images).count() * problem.weight.groups;
    const auto [reading, rest] = problem.tile_cycles(tile);
    const auto cycles_with = [&, reading = reading, rest = rest](i64 count) {
      return ceil_div(tiles * count, threads) * (reading + rest * ceil_div(blocks, count) / blocks);
    };
    shares = ceil_div(blocks, kSumsBytes / (kBlockRows * tile.vectors() * sizeof(Floats)));
    for (i64 count = shares + 1, most = std::min(blocks, shares * threads); count <= most; count++)
      if (cycles_with(count) < cycles_with(shares)) shares = count;
    cycles = cycles_with(shares);
  }
};

template <class T>
void convolve(const Problem& problem, const Plan& plan, const T* x, const float* values, const float* bias,
              T* y) {
  const Weight& weight = problem.weight;
  const TileShape tile = plan.stencil.tile;
  const Tiling tiling = problem.tiling(tile, 0, problem.in.images);
  const Sharing sharing(problem, tile);
  const i64 shares = sharing.shares, per_tile = weight.groups * shares,
            block_vectors = kBlockRows * tile.vectors();
  const i64 tasks = tiling.count() * per_tile;
  const Stencil identity({}, {}, tile);
  static constexpr float zeros[kBlockRows] = {};
  // A 1x1 kernel does little arithmetic a byte, so it waits for images that no core's cache holds.
  const bool streams =
      plan.stencil.taps() == 1 && (problem.in.size() + problem.out.size()) * sizeof(T) > 4 << 20;

  parallel_for(tasks, sharing.cycles < kCyclesPerThread ? tasks : 1, [&](i64 begin, i64 end) {
    Window input(plan.stencil, problem.in), output(identity, problem.out);
    Lookahead ahead;
    const auto slice_of = [&](i64 task, i64 slice) {
      const i64 channel = slice * plan.slice_channels;
      return std::pair(task % per_tile / shares * weight.channels + channel,
                       std::min(plan.slice_channels, weight.channels - channel));
    };
    input.move_to(tiling, begin / per_tile);
    const Scratch<Floats> panels(plan.slice_channels * plan.stencil.channel_vectors());
    const Scratch<Floats> sums(ceil_div(plan.blocks, shares) * block_vectors);
    for (i64 task = begin; task < end; task++) {
      if (task == begin || task % per_tile == 0) output.move_to(tiling, task / per_tile);
      const i64 group = task % per_tile / shares, share = task % shares;
      const i64 first_block = plan.blocks * share / shares, last_block = plan.blocks * (share + 1) / shares;
      for (i64 slice = 0; slice < plan.slices; slice++) {
        const bool last = slice + 1 == plan.slices;
        const auto [channel, channels] = slice_of(task, slice);
        input.read(x, channel, channels, panels.data());
        if (!last || task + 1 < end) {
          if (last && (task + 1) % per_tile == 0) input.move_to(tiling, (task + 1) / per_tile);
          const auto [next, count] = last ? slice_of(task + 1, 0) : slice_of(task, slice + 1);
          if (streams) input.prefetch(x, next, count, ahead);
        }
        for (i64 block = first_block; block < last_block; block++) {
          const i64 top = block * kBlockRows, row = group * weight.rows + top;
          const float* start = slice ? nullptr : bias ? bias + row : zeros;
          Floats* own = &sums[plan.slices > 1 ? (block - first_block) * block_vectors : 0];
          if (last && streams) output.prefetch(y, row, std::min(kBlockRows, weight.rows - top), ahead);
          with_constant<kMostVectors>(tile.vectors(), [&](auto vectors) {
            multiply<vectors()>(plan.cell(group, block, slice), values, panels.data(), start, own, ahead);
          });
          if (last) output.write(own, row, std::min(kBlockRows, weight.rows - top), y);
        }
      }
    }
  });
}

// Neighbouring tiles add to the same pixels of the input's gradient, so a thread owns whole images or, when
// those are too few, whole slices of channels.
struct Ownership {
  i64 image_parts, slice_parts;

  explicit Ownership(const Problem& problem) {
    const auto [reading, rest] = problem.tile_cycles({1, 1});
    const i64 images = problem.in.images, vectors = problem.tiling({1, 1}, 0, images).count();
    const i64 threads = part_count((reading + rest) * vectors * problem.weight.groups, kCyclesPerThread);
    const i64 slices = problem.weight.groups * ceil_div(problem.weight.channels, kLanes);  // roughly
    const auto longest = [&](i64 parts) {
      return ceil_div(images, parts) * ceil_div(slices, threads / parts);
    };
    image_parts = std::clamp<i64>(images, 1, threads);
    for (i64 parts = image_parts - 1; parts > 0 && images < 4 * threads; parts--)
      if (longest(parts) < longest(image_parts)) image_parts = parts;
    slice_parts = threads / image_parts;
  }
};

// `grad_x` or `grad_values` may be null.
template <class T>
void differentiate(const Problem& problem, Ownership owners, const Plan& plan, const T* grad, const T* x,
                   const float* values, float* grad_x, float* grad_values) {
  const Weight& weight = problem.weight;
  const TileShape tile = plan.stencil.tile;
  const Stencil identity({}, {}, tile);
  const i64 block_vectors = kBlockRows * tile.vectors(), all_slices = weight.groups * plan.slices;
  const i64 total_count = grad_values ? owners.image_parts * weight.entries : 0;
  const Scratch<float> totals(total_count);
  std::fill_n(totals.data(), total_count, 0.f);
  if (grad_x && !problem.is_pointwise())
    parallel_for(problem.in.size(), 1 << 16,
                 [=](i64 begin, i64 end) { std::fill(grad_x + begin, grad_x + end, 0.f); });

  parallel_parts(owners.image_parts * owners.slice_parts, [&](i64 part) {
    const i64 image_part = part / owners.slice_parts, slice_part = part % owners.slice_parts;
    const i64 first_image = problem.in.images * image_part / owners.image_parts;
    const i64 last_image = problem.in.images * (image_part + 1) / owners.image_parts;
    const i64 first_slice = all_slices * slice_part / owners.slice_parts;
    const i64 last_slice = all_slices * (slice_part + 1) / owners.slice_parts;
    const Tiling tiling = problem.tiling(tile, first_image, last_image - first_image);
    Window input(plan.stencil, problem.in), output(identity, problem.out);
    const Scratch<Floats> panels(plan.slice_channels * plan.stencil.channel_vectors());
    const Scratch<Floats> grads(plan.blocks * block_vectors);

    for (i64 index = 0; index < tiling.count(); index++) {
      input.move_to(tiling, index);
      output.move_to(tiling, index);
      for (i64 s = first_slice; s < last_slice; s++) {
        const i64 group = s / plan.slices, slice = s % plan.slices, channel = slice * plan.slice_channels;
        const i64 first = group * weight.channels + channel;
        const i64 count = std::min(plan.slice_channels, weight.channels - channel);
        const auto for_each_cell = [&](auto visit) {
          with_constant<kMostVectors>(tile.vectors(), [&](auto vectors) {
            for (i64 block = 0; block < plan.blocks; block++)
              visit(vectors, plan.cell(group, block, slice), &grads[block * block_vectors]);
          });
        };
        if (s == first_slice || slice == 0) output.read(grad, group * weight.rows, weight.rows, grads.data());
        if (grad_values) {
          input.read(x, first, count, panels.data());
          for_each_cell([&](auto vectors, Cell cell, const Floats* own) {
            correlate<vectors()>(cell, own, panels.data(),
                                 &totals[image_part * weight.entries + cell.first_entry]);
          });
        }
        if (grad_x) {
          std::fill_n(panels.data(), count * plan.stencil.channel_vectors(), Floats{});
          for_each_cell([&](auto vectors, Cell cell, const Floats* own) {
            spread<vectors()>(cell, values, own, panels.data());
          });
          problem.is_pointwise() ? input.write(panels.data(), first, count, grad_x)
                                 : input.add(panels.data(), first, count, grad_x);
        }
      }
    }
  });

  if (!grad_values) return;
  const i64 cells = plan.starts.size() - 1;
  parallel_for(cells, (cells << 15) / (total_count + 1), [&](i64 begin, i64 end) {
    const i64 first = plan.starts[begin].entry, last = plan.starts[end].entry;
    for (i64 part = 1; part < owners.image_parts; part++)
      for (i64 entry = first; entry < last; entry++) totals[entry] += totals[part * weight.entries + entry];
    const float* total = &totals[first];
    for (i64 s = plan.starts[begin].segment; s < plan.starts[end].segment; total += plan.segments[s++].length)
      for (i64 j = 0, length = plan.segments[s].length; j < length; j += kLanes)
        store(grad_values + plan.segments[s].start + j, load(total + j, length - j), length - j);
  });
}

// `shape` is the input's (batch, height, width). The values and the bias are float32.
void convolution_forward(Planner& planner, Buffer crow, Buffer col, Buffer x, std::array<i64, 3> shape,
                         bool x_channels_last, Buffer values, Buffer bias, Buffer out,
                         bool out_channels_last) {
  const Problem problem(planner.weight, shape, x_channels_last, out_channels_last);
  const auto plan = planner.plan(
      problem.best_tile([&](TileShape tile) { return Sharing(problem, tile).cycles; }), crow, col);
  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    convolve(problem, *plan, x.as<const T>(problem.in.size()), values.as<const float>(problem.weight.entries),
             bias.as_optional<const float>(problem.out.channels), out.as<T>(problem.out.size()));
  });
}

// Both gradients are float32, and that of `x` is laid out as `x` is.
void convolution_backward(Planner& planner, Buffer crow, Buffer col, Buffer x, std::array<i64, 3> shape,
                          bool x_channels_last, Buffer values, Buffer grad, bool grad_channels_last,
                          Buffer grad_x, Buffer grad_values) {
  const Problem problem(planner.weight, shape, x_channels_last, grad_channels_last);
  const Ownership owners(problem);
  const auto cycles = [&](TileShape tile) {
    const auto [reading, rest] = problem.tile_cycles(tile);
    return problem.tiling(tile, 0, ceil_div(problem.in.images, owners.image_parts)).count() *
           (reading + rest);
  };
  const auto plan = planner.plan(problem.best_tile(cycles), crow, col);
  const i64 entries = problem.weight.entries;
  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    differentiate(problem, owners, *plan, grad.as<const T>(problem.out.size()),
                  x.as<const T>(problem.in.size()), values.as<const float>(entries),
                  grad_x.as_optional<float>(problem.in.size()), grad_values.as_optional<float>(entries));
  });
}

using Pair = std::array<i64, 2>;

Opaque convolution_planner(i64 rows, i64 channels, i64 entries, Pair kernel, Pair stride, Pair padding,
                           Pair dilation, i64 groups) {
  const auto axis = [&](int i) { return Axis{kernel[i], stride[i], padding[i], dilation[i]}; };
  return Opaque::make<Planner>(Weight{axis(0), axis(1), groups, rows, channels, entries});
}

const Exported exported[] = {
    {"convolution_planner", convolution_planner},
    {"convolution_forward", convolution_forward},
    {"convolution_backward", convolution_backward},
};

}  // namespace
}  // namespace sparsecl::convolution
