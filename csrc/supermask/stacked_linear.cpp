// One layer under every task's mask at once, straight from the bits. Tasks are the SIMD axis.
#include "binding.h"
#include "parallel.h"
#include "tables.h"

namespace sparsecl {
namespace {

constexpr i64 kSpan = 8192;  // weights whose tables stay cached while all tasks go by
constexpr i64 kBitsPerThread = 1 << 19;
constexpr int kStep = 8;  // bits tested between shifts

// Lane i of `bits` decides whether lane i of `sum` takes `addend`.
SPARSECL_INLINE Floats add_where(Words bits, uint32_t bit, Floats sum, Floats addend) {
  return (bits & bit) != 0 ? sum + addend : sum;
}

template <class T>
struct Product {
  BitRows masks;
  const T *x, *weight;
  T* y;
  i64 batch, inputs, outputs, tasks;

  i64 groups() const { return ceil_div(tasks, kLanes); }

  SPARSECL_INLINE void put(i64 sample, i64 row, i64 group, Floats sums) const {
    store(y + (sample * outputs + row) * tasks + group * kLanes, sums, tasks - group * kLanes);
  }

  // With one input for all tasks, the products `weight * x` are shared, and so are their tables.
  void on_shared_input() const {
    const i64 rows_at_once = std::max<i64>(kSpan / (inputs + 1), 1), stride = table_count(inputs);
    parallel_for(outputs, kBitsPerThread / (batch * inputs * (tasks + kLanes) + 1), [&](i64 begin, i64 end) {
      const Scratch<Floats> tables(rows_at_once * stride);
      for (i64 first = begin; first < end; first += rows_at_once)
        for (i64 sample = 0; sample < batch; sample++) {
          const i64 last = std::min(end, first + rows_at_once);
          for (i64 row = first; row < last; row++) {
            const T *w = weight + row * inputs, *values = x + sample * inputs;
            build_tables(
                inputs, [=](i64 i, i64 left) { return load(w + i, left) * load(values + i, left); },
                &tables[(row - first) * stride]);
          }
          for (i64 group = 0; group < groups(); group++)
            for (i64 row = first; row < last; row++)
              put(sample, row, group,
                  sums_under(masks, group * kLanes, row * inputs, inputs, &tables[(row - first) * stride]));
        }
    });
  }

  // One row of one group of tasks. `w` and `columns` are padded with zeros to a multiple of kStep.
  SPARSECL_INLINE Floats row_sums(i64 group, i64 row, const float* w, const Floats* columns) const {
    Floats sums[kStep] = {};
    for (i64 done = 0; done < inputs; done += kTileBits) {
      Words tile[kLanes];
      masks.load_tile(group * kLanes, row * inputs + done, tile);
      const unsigned count = std::min(kTileBits, inputs - done);
      for (unsigned i = 0; i < count; i += kStep, w += kStep, columns += kStep) {
        const Words bits = tile[i / kWordBits] >> i % kWordBits;
#pragma GCC unroll 8
        for (int j = 0; j < kStep; j++) sums[j] = add_where(bits, 1u << j, sums[j], w[j] * columns[j]);
      }
    }
    return ((sums[0] + sums[1]) + (sums[2] + sums[3])) + ((sums[4] + sums[5]) + (sums[6] + sums[7]));
  }

  void on_own_inputs() const {
    const i64 padded = round_up(inputs, std::max(kLanes, kStep));
    const Scratch<float> weights(outputs * padded);
    for (i64 row = 0; row < outputs; row++)
      for (i64 i = 0; i < padded; i += kLanes)
        store(&weights[row * padded + i],
              i < inputs ? load(weight + row * inputs + i, inputs - i) : Floats{});

    parallel_for(groups() * outputs, kBitsPerThread / (kLanes * batch * inputs + 1), [&](i64 begin, i64 end) {
      const Scratch<Floats> columns(padded);
      std::fill_n(columns.data(), padded, Floats{});
      for (i64 group = begin / outputs; group * outputs < end; group++)
        for (i64 sample = 0; sample < batch; sample++) {
          for (i64 i = 0; i < inputs; i++)
            columns[i] = load(x + (sample * inputs + i) * tasks + group * kLanes, tasks - group * kLanes);
          const i64 last = std::min(end - group * outputs, outputs);
          for (i64 row = std::max<i64>(begin - group * outputs, 0); row < last; row++)
            put(sample, row, group, row_sums(group, row, &weights[row * padded], columns.data()));
        }
    });
  }
};

void stacked_linear(Buffer x, Buffer weight, Buffer stack, bool shared, i64 batch, i64 inputs, i64 outputs,
                    i64 tasks, Buffer out) {
  const i64 size = ceil_div(inputs * outputs, kWordBits);
  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    const Product<T> product{{stack.as<const uint32_t>(tasks * size), tasks * size, size * kWordBits},
                             x.as<const T>(batch * inputs * (shared ? 1 : tasks)),
                             weight.as<const T>(outputs * inputs),
                             out.as<T>(batch * outputs * tasks),
                             batch,
                             inputs,
                             outputs,
                             tasks};
    shared ? product.on_shared_input() : product.on_own_inputs();
  });
}

const Exports exports([](py::module_& module) { module.def("stacked_linear", stacked_linear, Kernel()); });

}  // namespace
}  // namespace sparsecl
