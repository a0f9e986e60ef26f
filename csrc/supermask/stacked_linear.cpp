// One layer under every task's mask at once, straight from the bits. Tasks are the SIMD axis.
#include "exported.h"
#include "parallel.h"
#include "tables.h"

namespace sparsecl {
namespace {

constexpr i64 kSpan = 8192;  // weights whose tables stay cached while all tasks go by
constexpr i64 kBitsPerThread = 1 << 19;
constexpr int kStep = 4;  // bits tested between shifts
constexpr int kRows = kRegisters / 4;

// Lane i of `bits` decides whether lane i of `sum` takes the product.
SPARSECL_INLINE Floats add_where(Words bits, uint32_t bit, Floats sum, float weight, Floats x) {
#ifdef __AVX512F__
  return _mm512_mask3_fmadd_ps(x, splat(weight), sum,
                               _mm512_test_epi32_mask((__m512i)bits, (__m512i)splat(bit)));
#else
  return sum + (Floats)((Ints)splat(weight) & ((bits & bit) == bit)) * x;
#endif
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

  // kRows rows of one group of tasks, which share each load of the inputs. `run` holds their bits, a task a
  // lane, from `bit` on. `w` and `columns` are padded with zeros to a multiple of kStep.
  SPARSECL_INLINE void add_rows(const Words* run, i64 bit, const float* w, i64 padded, const Floats* columns,
                                Floats (&sums)[kRows]) const {
    for (i64 first = 0; first < inputs; first += kWordBits) {
      Words bits[kRows];
      for (int row = 0; row < kRows; row++) {
        const uint64_t at = bit + row * inputs + first;
        bits[row] = shifted(run[at / kWordBits], run[at / kWordBits + 1], at % kWordBits);
      }
      for (i64 i = first; i < std::min(inputs, first + kWordBits); i += kStep)
#pragma GCC unroll 8
        for (int row = 0; row < kRows; row++) {
#pragma GCC unroll 8
          for (int j = 0; j < kStep; j++)
            sums[row] = add_where(bits[row], 1u << j, sums[row], w[row * padded + i + j], columns[i + j]);
          bits[row] >>= kStep;
        }
    }
  }

  void on_own_inputs() const {
    const i64 padded = round_up(inputs, kLanes);
    const Scratch<float> weights(round_up(outputs, kRows) * padded);
    for (i64 row = 0; row < round_up(outputs, kRows); row++)
      for (i64 i = 0; i < padded; i += kLanes)
        store(&weights[row * padded + i],
              row < outputs && i < inputs ? load(weight + row * inputs + i, inputs - i) : Floats{});

    const i64 blocks = ceil_div(outputs, kRows), tiles = kRows * inputs / kTileBits + 2;
    parallel_for(
        groups() * blocks, kBitsPerThread / (kRows * kLanes * batch * inputs + 1), [&](i64 begin, i64 end) {
          const Scratch<Floats> columns(padded);
          const Scratch<Words[kLanes]> run(tiles);
          std::fill_n(columns.data(), padded, Floats{});
          std::memset(run.data(), 0, tiles * sizeof run[0]);
          for (i64 group = begin / blocks; group * blocks < end; group++)
            for (i64 sample = 0; sample < batch; sample++) {
              for (i64 i = 0; i < inputs; i++)
                columns[i] = load(x + (sample * inputs + i) * tasks + group * kLanes, tasks - group * kLanes);
              const i64 last = std::min((end - group * blocks) * kRows, outputs);
              for (i64 first = std::max<i64>(begin - group * blocks, 0) * kRows; first < last;
                   first += kRows) {
                const i64 bit = first * inputs, skipped = bit % kWordBits;
                for (i64 tile = 0; tile * kTileBits < skipped + kRows * inputs; tile++) {
                  masks.load_tile(group * kLanes, bit - skipped + tile * kTileBits, run[tile]);
                  for (int i = 0; i < kLanes; i++)
                    masks.prefetch((group + 1) * kLanes + i, bit + tile * kTileBits);
                }
                for (i64 row = first; row < std::min(last, first + kRows); row++)
                  __builtin_prefetch(y + (sample * outputs + row) * tasks + group * kLanes + kLanes - 1, 1);
                Floats sums[kRows] = {};
                add_rows(run[0], skipped, &weights[first * padded], padded, columns.data(), sums);
                for (i64 row = first; row < std::min(last, first + kRows); row++)
                  put(sample, row, group, sums[row - first]);
              }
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

const Exported exported{"stacked_linear", stacked_linear};

}  // namespace
}  // namespace sparsecl
