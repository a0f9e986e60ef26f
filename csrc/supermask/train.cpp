// One RMSprop step on the scores of a ReLU perceptron of thresholded supermask layers.
//
// Matrices are stored (inputs, outputs), so an input that is zero, or the batch's background value, costs
// nothing in either direction. One sweep over a layer gives both gradients, the update and the next mask.
#include <cmath>
#include <numeric>

#include "exponentials.h"
#include "exported.h"
#include "parallel.h"
#include "sparse/panel.h"

namespace sparsecl {
namespace {

// Vectors in a strip. As many sums and as many weights fit the registers, and a batch's strip the L1 cache.
constexpr int kWidest = 5;
constexpr i64 kInputsAtOnce = 64;  // that go through a strip while it is there
constexpr i64 kProductsPerThread = 1 << 18;
// Floors that keep denormals, which are slow, out of the arithmetic. Both are far below RMSprop's epsilon.
constexpr float kLeastLogChance = -60, kLeastSquare = 1e-30f;

// Calls `body(first column, width in vectors)` on nearly equal strips.
template <class Body>
SPARSECL_INLINE void for_each_strip(i64 columns, Body&& body) {
  const i64 vectors = ceil_div(columns, kLanes), strips = ceil_div(vectors, kWidest);
  for (i64 strip = 0, first = 0; strip < strips; strip++) {
    const i64 end = vectors * (strip + 1) / strips;
    sparse::with_constant<kWidest>(end - first, [&](auto width) { body(first * kLanes, width); });
    first = end;
  }
}

// For each of some rows or columns: the entries that differ from the background, less the background, and
// where the matrix row that each multiplies begins.
class Lists {
 public:
  Lists(i64 lists, i64 longest)
      : room_(round_up(longest, kLanes) + kLanes),
        counts_(lists),
        offsets_(lists * room_),
        values_(lists * room_) {
    std::fill_n(counts_.data(), lists, 0);
  }

  SPARSECL_INLINE void add(i64 list, Floats values, LaneBits valid, Ints offsets) const {
    const LaneBits present = to_bits(values != 0) & valid;
    const i64 end = list * room_ + counts_[list];
    store(&offsets_[end], compress(present, offsets));
    store(&values_[end], compress(present, values));
    counts_[list] += __builtin_popcount(present);
  }

  i64 count(i64 list) const { return counts_[list]; }
  const int32_t* offsets(i64 list) const { return &offsets_[list * room_]; }
  const float* values(i64 list) const { return &values_[list * room_]; }

 private:
  i64 room_;
  Scratch<i64> counts_;
  Scratch<int32_t> offsets_;
  Scratch<float> values_;
};

// `sums += values[n] * (row at offsets[n])`. Each row is also shown to `see(n, row)`.
template <int kWidth, class See>
SPARSECL_INLINE void add_rows(const Lists& lists, i64 list, const float* matrix, Floats (&sums)[kWidth],
                              See see) {
  const int32_t* offsets = lists.offsets(list);
  const float* values = lists.values(list);
  for (i64 n = 0, count = lists.count(list); n < count; n++) {
    const float* from = matrix + offsets[n];
    asm("" : "+r"(from));  // one pointer a row, where the compiler would make one a vector
    Floats row[kWidth];
#pragma GCC unroll 16
    for (int v = 0; v < kWidth; v++) row[v] = load(from + v * kLanes), sums[v] += values[n] * row[v];
    see(n, row);
  }
}

template <int kWidth>
SPARSECL_INLINE void sum_rows(const float* matrix, i64 rows, i64 stride, Floats (&sums)[kWidth]) {
  for (i64 row = 0; row < rows; row++)
    for (int v = 0; v < kWidth; v++) sums[v] += load(matrix + row * stride + v * kLanes);
}

struct RmsProp {
  float rate, smoothing, epsilon;

  SPARSECL_INLINE Floats step(Floats gradient, Floats& square) const {
    square = maximum(splat(kLeastSquare), smoothing * square + (1 - smoothing) * gradient * gradient);
#ifdef __AVX512F__  // 14 bits are plenty for a step's size
    const Floats root = square * (Floats)_mm512_maskz_rsqrt14_ps(kAllLanes, square);
    return rate * gradient * (Floats)_mm512_maskz_rcp14_ps(kAllLanes, root + epsilon);
#else
    return rate * gradient / (square_root(square) + epsilon);
#endif
  }
};

// Rows of `batch` samples, `stride` apart.
struct Activations {
  const float* values;
  i64 stride;
  float background;
};

struct Layer {
  i64 inputs, outputs, stride;
  float threshold;
  float* state;   // (inputs, 3, stride): scores, their mean squared gradients, weights
  float* masked;  // (inputs, stride)
  float* out;     // (batch, stride)
  float* grad;    // of the output before its ReLU: (batch, stride)

  void forward(Activations x, i64 begin, i64 end, bool rectify) const {
    const Lists rows(end - begin, inputs);
    for (i64 i = 0; i < inputs; i += kLanes)
      for (i64 sample = begin; sample < end; sample++)
        rows.add(sample - begin, load(x.values + sample * x.stride + i, inputs - i) - x.background,
                 first_lanes(inputs - i), (kLane + int32_t(i)) * int32_t(stride));

    for_each_strip(outputs, [&](i64 column, auto width) {
      constexpr int kWidth = decltype(width)::value;
      Floats total[kWidth] = {};
      if (x.background != 0) sum_rows(masked + column, inputs, stride, total);
      for (i64 sample = begin; sample < end; sample++) {
        Floats sums[kWidth];
        for (int v = 0; v < kWidth; v++) sums[v] = total[v] * x.background;
        add_rows(rows, sample - begin, masked + column, sums, [](i64, auto&) {});
        for (int v = 0; v < kWidth; v++)
          store(out + sample * stride + column + v * kLanes, rectify ? maximum(Floats{}, sums[v]) : sums[v]);
      }
    });
  }

  // One sample's cross-entropy. Its share of the mean's gradient goes to `grad`.
  float cross_entropy(i64 sample, i64 label, float share) const {
    const float* logits = out + sample * stride;
    float* to = grad + sample * stride;
    Floats largest = splat(logits[0]), total = {};
    for (i64 i = 0; i < outputs; i += kLanes)
      largest = select(first_lanes(outputs - i), maximum(largest, load(logits + i)), largest);
    const float top = reduce(largest, [](Floats a, Floats b) { return maximum(a, b); });
    for (i64 i = 0; i < outputs; i += kLanes) {
      const Floats odds = exp2(maximum(splat(kLeastLogChance), (load(logits + i) - top) * kLog2E));
      store(to + i, select(first_lanes(outputs - i), odds, Floats{}));
      total += load(to + i);
    }
    const float sum = sum_lanes(total);
    for (i64 i = 0; i < outputs; i += kLanes) store(to + i, load(to + i) * (share / sum));
    to[label] -= share;
    return std::log(sum) + top - logits[label];
  }

  // Updates one input's row, over one strip. With kDots it adds to `dots[n]`, whose lanes sum to the gradient
  // of the n-th listed sample's input.
  template <int kWidth, bool kDots>
  SPARSECL_INLINE void update(const Lists& columns, i64 list, i64 input, i64 column, const float* base,
                              RmsProp rule, Floats* dots) const {
    float* const scores = state + input * 3 * stride + column;
    float *const squares = scores + stride, *const current = masked + input * stride + column;
    const float *const weights = squares + stride, least = threshold;
    Floats sums[kWidth], before[kWidth];
    for (int v = 0; v < kWidth; v++) {
      sums[v] = load(base + column + v * kLanes);
      if (kDots) before[v] = load(current + v * kLanes);
      for (const float* each : {(const float*)scores, (const float*)squares, weights, (const float*)current})
        __builtin_prefetch(each + v * kLanes, 0, 3);
    }
    add_rows(columns, list, grad + column, sums, [&](i64 n, const Floats(&row)[kWidth]) {
      if constexpr (kDots) {
        Floats halves[] = {row[0] * before[0], column ? dots[n] : Floats{}};
        for (int v = 1; v < kWidth; v++) halves[v % 2] += row[v] * before[v];
        dots[n] = halves[0] + halves[1];
      }
    });
    for (int v = 0; v < kWidth; v++) {
      const Floats weight = load(weights + v * kLanes);
      Floats square = load(squares + v * kLanes);
      const Floats score = load(scores + v * kLanes) - rule.step(sums[v] * weight, square);
      store(squares + v * kLanes, square);
      store(scores + v * kLanes, score);
      store(current + v * kLanes, score < least ? Floats{} : weight);
    }
  }

  // The samples in which each of kLanes inputs is not the background.
  void list_columns(Activations x, i64 batch, i64 first, const Lists& columns, i64 list) const {
    for (i64 sample = 0; sample < batch; sample += kLanes) {
      Floats block[kLanes];
      for (int i = 0; i < kLanes; i++)
        block[i] = load(x.values + std::min(sample + i, batch - 1) * x.stride + first, inputs - first);
      transpose(block);
      for (int i = 0; i < kLanes; i++)
        columns.add(list + i, block[i] - x.background, first_lanes(batch - sample),
                    (kLane + int32_t(sample)) * int32_t(stride));
    }
  }

  // Sums each of `dots`, and hands it to its sample. The other samples' inputs were cut off by the ReLU.
  void hand_down(const Lists& columns, i64 list, const Floats* dots, const Layer& below, i64 input) const {
    for (i64 first = 0, count = columns.count(list); first < count; first += kLanes) {
      Floats block[kLanes];
      for (int n = 0; n < kLanes; n++) block[n] = first + n < count ? dots[first + n] : Floats{};
      const Floats sums = sparse::sum_each(block);
      const Floats offsets = to_floats(load(columns.offsets(list) + first));
      const Ints samples = __builtin_convertvector(offsets / float(stride) + .5f, Ints);
      for (i64 n = 0; n < std::min<i64>(kLanes, count - first); n++)
        below.grad[samples[n] * below.stride + input] = sums[n];
    }
  }

  template <bool kDots>
  void backward(Activations x, i64 batch, RmsProp rule, const Layer* below) const {
    const Scratch<float> base(stride);  // the part of each row's gradient that the background gives
    for_each_strip(outputs, [&](i64 column, auto width) {
      Floats total[decltype(width)::value] = {};
      if (x.background != 0) sum_rows(grad + column, batch, stride, total);
      for (int v = 0; v < width; v++) store(&base[column + v * kLanes], total[v] * x.background);
    });

    constexpr i64 kBlock = kDots ? kLanes : kInputsAtOnce;
    parallel_for(ceil_div(inputs, kLanes), kProductsPerThread / (kLanes * batch * outputs),
                 [&](i64 begin, i64 end) {
                   const Scratch<Floats> dots(kDots ? kBlock * batch : 0);
                   for (i64 first = begin * kLanes; first < end * kLanes; first += kBlock) {
                     const i64 count = std::min({kBlock, end * kLanes - first, inputs - first});
                     const Lists columns(kBlock, batch);
                     for (i64 i = 0; i < count; i += kLanes) list_columns(x, batch, first + i, columns, i);
                     for_each_strip(outputs, [&](i64 column, auto width) {
                       for (i64 i = 0; i < count; i++)
                         update<decltype(width)::value, kDots>(columns, i, first + i, column, base.data(),
                                                               rule, &dots[kDots * i * batch]);
                     });
                     if constexpr (kDots) {
                       for (i64 sample = 0; sample < batch; sample++)
                         store(below->grad + sample * below->stride + first, Floats{});
                       for (i64 i = 0; i < count; i++)
                         hand_down(columns, i, &dots[i * batch], *below, first + i);
                     }
                   }
                 });
  }
};

// The value that fills much of a batch, as the normalised black does in images of digits; else 0.
float background_of(const float* x, i64 count) {
  constexpr int kProbes = 32;
  float probes[kProbes];
  for (int i = 0; i < kProbes; i++) probes[i] = x[(i + 1) * 2654435761ull % count];
  for (const float candidate : probes)
    if (std::isfinite(candidate) && std::count(probes, probes + kProbes, candidate) >= kProbes / 3)
      return candidate;
  return 0;
}

// Returns the mean cross-entropy before the step, and takes no step if that is above `limit`.
float train_scores(Buffer x, Buffer labels, std::vector<i64> widths, std::vector<float> thresholds,
                   std::vector<Buffer> states, std::vector<Buffer> masked, float rate, float smoothing,
                   float epsilon, float limit) {
  const i64 batch = labels.size, depth = states.size();
  require(batch > 0 && depth > 0 && i64(widths.size()) == depth + 1 && masked.size() == states.size() &&
              thresholds.size() == states.size() && *std::min_element(widths.begin(), widths.end()) > 0,
          "train_scores got an empty or inconsistent network");
  std::vector<Layer> layers;
  i64 columns = 0, weights = 0;
  for (i64 l = 0; l < depth; l++) {
    const i64 inputs = widths[l], stride = masked[l].size / inputs;
    require(stride >= widths[l + 1] && stride % kLanes == 0,
            "train_scores needs rows padded to whole vectors");
    require((std::max(inputs, batch) + kLanes) * stride <= INT32_MAX && batch < 1 << 20,
            "train_scores takes under 2^31 weights or outputs a layer, and under 2^20 samples");
    layers.push_back({inputs, widths[l + 1], stride, thresholds[l], states[l].as<float>(inputs * 3 * stride),
                      masked[l].as<float>(inputs * stride), nullptr, nullptr});
    columns += stride, weights += inputs * stride;
  }
  const i64* label = labels.as<const i64>(batch);
  for (i64 sample = 0; sample < batch; sample++)
    if (label[sample] < 0 || label[sample] >= widths.back())
      throw std::out_of_range("labels must be between 0 and " + std::to_string(widths.back() - 1) + "; got " +
                              std::to_string(label[sample]));

  const Scratch<float> memory(2 * batch * columns), losses(batch);
  float* free = memory.data();
  for (Layer& layer : layers)
    layer.out = free, layer.grad = free + batch * layer.stride, free += 2 * batch * layer.stride;
  const float* pixels = x.as<const float>(batch * widths[0]);
  const Activations first{pixels, widths[0], background_of(pixels, x.size)};
  const auto input_of = [&](i64 l) {
    return l ? Activations{layers[l - 1].out, layers[l - 1].stride, 0} : first;
  };

  parallel_for(batch, kProductsPerThread / weights, [&](i64 begin, i64 end) {
    for (i64 l = 0; l < depth; l++) layers[l].forward(input_of(l), begin, end, l + 1 < depth);
    for (i64 sample = begin; sample < end; sample++)
      losses[sample] = layers.back().cross_entropy(sample, label[sample], 1.f / batch);
  });
  const float loss = std::accumulate(losses.data(), losses.data() + batch, 0.0) / batch;
  if (loss > limit) return loss;

  const RmsProp rule{rate, smoothing, epsilon};
  for (i64 l = depth - 1; l > 0; l--) layers[l].backward<true>(input_of(l), batch, rule, &layers[l - 1]);
  layers[0].backward<false>(first, batch, rule, nullptr);
  return loss;
}

const Exported exported{"train_scores", train_scores};

}  // namespace
}  // namespace sparsecl
