// Both gradients of a depthwise convolution of channels-last images. A vector of one image's channels is
// copied to a padded plane, so that the loop over a tap needs no bounds, masks or conversions.
#include "exported.h"
#include "plan.h"
#include "sparse/csr.h"

namespace sparsecl::convolution {
namespace {

constexpr i64 kPixelsAtOnce = 64;  // that stay in the first-level cache, with their neighbours
constexpr i64 kStepsPerThread = 1 << 13;

struct Plane {
  Axis y, x;
  i64 height, width;

  i64 pitch = width + 2 * x.padding, size = (height + 2 * y.padding) * pitch;
  i64 out_width = x.output_size(width), outputs = y.output_size(height) * out_width;

  i64 tap_offset(i64 tap) const { return tap / x.kernel * y.dilation * pitch + tap % x.kernel * x.dilation; }
  i64 corner(i64 output) const {
    return output / out_width * y.stride * pitch + output % out_width * x.stride;
  }

  // Calls `visit(pixel of the image, its place in the plane)`.
  template <class Visit>
  void for_each_pixel(Visit visit) const {
    for (i64 row = 0, rows = height, columns = width; row < rows; row++)
      for (i64 column = 0, start = (row + y.padding) * pitch + x.padding; column < columns; column++)
        visit(row * columns + column, start + column);
  }
};

// One tap of one vector of channels.
struct Tap {
  Floats weight;
  i64 offset;
  bool present;  // in any of them
};

// Adds the tap's share of `grads` to `sums`, and returns its own gradient. `count` is rounded up to even.
Floats follow_tap(const Tap& tap, const i64* corners, const Floats* grads, i64 count, const Floats* inputs,
                  Floats* sums) {
  const Floats weight = tap.weight;
  Floats dots[2] = {};
  inputs += tap.offset, sums += tap.offset;
  for (i64 i = 0; i < count; i += 2)
    for (int half = 0; half < 2; half++) {
      const Floats grad = grads[i + half];
      dots[half] += grad * inputs[corners[i + half]];
      sums[corners[i + half]] += grad * weight;
    }
  return dots[0] + dots[1];
}

// A task is one vector of one image's channels. `totals` has the weights' gradients, laid out as `taps` are.
template <class T>
void run_tasks(const Plane& plane, i64 channels, const Tap* taps, sparse::Range tasks, const T* x,
               const T* grad, T* grad_x, Floats* totals) {
  const i64 vectors = ceil_div(channels, kLanes), tap_count = plane.y.kernel * plane.x.kernel;
  // An odd pixel out is paired with one that has no gradient, in spare zeros after the plane.
  const i64 outputs = plane.outputs, room = plane.size + plane.tap_offset(tap_count - 1) + 1;
  const Scratch<i64> corners(outputs + 1);
  for (i64 output = 0; output < outputs; output++) corners[output] = plane.corner(output);
  corners[outputs] = plane.size;
  const Scratch<Floats> memory(2 * room);
  Floats *const inputs = memory.data(), *const sums = inputs + room;
  std::memset(inputs, 0, 2 * room * sizeof(Floats));

  for (i64 task = tasks.begin; task < tasks.end; task++) {
    const i64 image = task / vectors, vector = task % vectors, lanes = channels - vector * kLanes;
    const i64 start = image * plane.height * plane.width * channels + vector * kLanes;
    plane.for_each_pixel([=](i64 pixel, i64 at) { inputs[at] = load(x + start + pixel * channels, lanes); });
    for (i64 first = 0; first < outputs; first += kPixelsAtOnce) {
      const i64 count = std::min(kPixelsAtOnce, outputs - first);
      const T* from = grad + (image * outputs + first) * channels + vector * kLanes;
      Floats grads[kPixelsAtOnce + 1];
      for (i64 i = 0; i < count; i++) grads[i] = load(from + i * channels, lanes);
      grads[count] = Floats{};
      for (i64 tap = vector * tap_count; tap < (vector + 1) * tap_count; tap++)
        if (taps[tap].present)
          totals[tap] += follow_tap(taps[tap], &corners[first], grads, count, inputs, sums);
    }
    if (grad_x)
      plane.for_each_pixel([=](i64 pixel, i64 at) {
        store(grad_x + start + pixel * channels, std::exchange(sums[at], Floats{}), lanes);
      });
  }
}

// `shape` is the input's (batch, height, width). `values` are float32, and either gradient may be absent.
void depthwise_gradients(Planner& planner, Buffer crow, Buffer col, Buffer x, std::array<i64, 3> shape,
                         Buffer values, Buffer grad, Buffer grad_x, Buffer grad_values) {
  const Weight& weight = planner.weight;
  const i64 channels = weight.groups, tap_count = weight.y.kernel * weight.x.kernel, images = shape[0];
  const sparse::Csr csr(crow, col, tap_count);
  require(weight.rows == 1 && weight.channels == 1 && csr.rows == channels,
          "a depthwise convolution has one channel a group");
  require(images >= 0 && weight.y.fits(shape[1]) && weight.x.fits(shape[2]),
          "the images must hold the kernel");
  const Plane plane{weight.y, weight.x, shape[1], shape[2]};
  const i64 vectors = ceil_div(channels, kLanes), size = vectors * tap_count, tasks = images * vectors;

  // Calls `visit(entry, tap, lane)`.
  const auto for_each_entry = [&](auto visit) {
    csr.with_columns([&](const auto* columns) {
      for (i64 row = 0; row < channels; row++) {
        const sparse::Range entries = csr.entries(row);
        csr.check_row(entries, columns);
        for (i64 e = entries.begin; e < entries.end; e++)
          visit(e, row / kLanes * tap_count + columns[e], row % kLanes);
      }
    });
  };
  const Scratch<Tap> taps(size);
  for (i64 tap = 0; tap < size; tap++) taps[tap] = {Floats{}, plane.tap_offset(tap % tap_count), false};
  const float* given = values.as<const float>(csr.nnz);
  for_each_entry(
      [&](i64 entry, i64 tap, i64 lane) { taps[tap].weight[lane] = given[entry], taps[tap].present = true; });

  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    const i64 pixels = images * plane.height * plane.width;
    const T *from = x.as<const T>(pixels * channels),
            *grads = grad.as<const T>(images * plane.outputs * channels);
    T *const to = grad_x.as_optional<T>(pixels * channels), *const dots = grad_values.as_optional<T>(csr.nnz);
    const i64 parts = part_count(tasks, ceil_div(kStepsPerThread, plane.outputs * tap_count));
    const Scratch<Floats> totals(parts * size);
    parallel_parts(parts, [&](i64 part) {
      std::memset(&totals[part * size], 0, size * sizeof(Floats));
      run_tasks(plane, channels, taps.data(), sparse::share(tasks, part, parts), from, grads, to,
                &totals[part * size]);
    });
    if (!dots) return;
    for (i64 at = size; at < parts * size; at++) totals[at % size] += totals[at];
    for_each_entry([&](i64 entry, i64 tap, i64 lane) { store(dots + entry, splat(totals[tap][lane]), 1); });
  });
}

const Exported exported{"depthwise_gradients", depthwise_gradients};

}  // namespace
}  // namespace sparsecl::convolution
