// A few samples times a signed matrix. Outputs are the SIMD axis.
#include "exported.h"
#include "parallel.h"
#include "signed.h"

namespace sparsecl {
namespace {

constexpr int kSamplesAtOnce = 4;    // they share each tile's transpose and each index's shift
constexpr i64 kTabledAtOnce = 4096;  // inputs of all those samples, whose tables stay near the L1 cache

// Adds the products of `count` inputs from `input` on with the rows of one group. `tables` has each
// sample's in turn, and `sums` has a vector a sample.
template <int kSamples>
SPARSECL_INLINE void add_group(const SignedRows& rows, i64 group, i64 input, i64 count, const Floats* tables,
                               Floats* sums) {
  constexpr int kChains = kSamples < 3 ? 2 : 1;  // enough sums in flight to hide an addition's latency
  Floats added[kSamples][kChains] = {}, subtracted[kSamples][kChains] = {};
  const i64 stride = table_count(count);
  for (i64 done = 0; done < count; done += kTileBits) {
    Words mask[kLanes], signs[kLanes];
    const int words = std::min<i64>(kLanes, ceil_div(count - done, kWordBits));
    rows.kept.load_words(group * kLanes, input + done, words, mask);
    rows.negative.load_words(group * kLanes, input + done, words, signs);
    for (int word = 0; word < words; word++, tables += kTablesPerWord) {
      rows.kept.prefetch((group + 1) * kLanes + word, input + done);
      rows.negative.prefetch((group + 1) * kLanes + word, input + done);
      const Words plus = mask[word] & ~signs[word], minus = mask[word] & signs[word];
#pragma GCC unroll 16
      for (int t = 0; t < kTablesPerWord; t++)
#pragma GCC unroll 4
        for (int sample = 0; sample < kSamples; sample++) {
          const Floats table = tables[sample * stride + t];
          added[sample][t % kChains] += permute(table, (Ints)(plus >> t * kTableBits));
          subtracted[sample][t % kChains] += permute(table, (Ints)(minus >> t * kTableBits));
        }
    }
  }
  for (int sample = 0; sample < kSamples; sample++)
    for (int chain = 0; chain < kChains; chain++)
      sums[sample] += added[sample][chain] - subtracted[sample][chain];
}

template <class T>
struct Product {
  SignedRows rows;
  const T* x;
  T* y;
  i64 inputs, outputs;
  float scale;

  template <int kSamples = kSamplesAtOnce>
  void run(i64 first, i64 samples, i64 begin, i64 end) const {
    if constexpr (kSamples > 1)
      if (samples < kSamples) return run<kSamples - 1>(first, samples, begin, end);
    constexpr i64 kSpan = kTabledAtOnce / kSamples / kTileBits * kTileBits;
    const Scratch<Floats> tables(kSamples * table_count(kSpan)), sums(kSamples * (end - begin));
    std::fill_n(sums.data(), kSamples * (end - begin), Floats{});
    for (i64 input = 0; input < inputs; input += kSpan) {
      const i64 count = std::min(kSpan, inputs - input);
      for (int sample = 0; sample < kSamples; sample++) {
        const T* values = x + (first + sample) * inputs + input;
        build_tables(
            count, [=](i64 i, i64 left) { return load(values + i, left); },
            &tables[sample * table_count(count)]);
      }
      for (i64 group = begin; group < end; group++)
        add_group<kSamples>(rows, group, input, count, tables.data(), &sums[(group - begin) * kSamples]);
    }
    for (int sample = 0; sample < kSamples; sample++)
      for (i64 group = begin; group < end; group++)
        store(y + (first + sample) * outputs + group * kLanes,
              sums[(group - begin) * kSamples + sample] * scale, outputs - group * kLanes);
  }
};

void signed_linear(Buffer x, Buffer words, Buffer negative, i64 batch, i64 inputs, i64 outputs, float scale,
                   Buffer out) {
  const SignedRows rows(words, negative, outputs, inputs);
  const i64 groups = ceil_div(outputs, kLanes);
  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    const Product<T> product{
        rows, x.as<const T>(batch * inputs), out.as<T>(batch * outputs), inputs, outputs, rounded<T>(scale)};
    // A thread's share is whole blocks of samples where there are enough, so that it builds no table in vain.
    const i64 grain =
        kSignedWeightsPerThread / (kLanes * std::min<i64>(batch + 1, kSamplesAtOnce) * (inputs + 1));
    parallel_for(ceil_div(batch, kSamplesAtOnce) * groups, grain, [&](i64 begin, i64 end) {
      for (i64 block = begin / groups; block * groups < end; block++)
        product.run(block * kSamplesAtOnce, batch - block * kSamplesAtOnce,
                    std::max<i64>(begin - block * groups, 0), std::min(end - block * groups, groups));
    });
  });
}

const Exported exported{"signed_linear", signed_linear};

}  // namespace
}  // namespace sparsecl
