#include "slices.h"

namespace sparsecl::int8 {
namespace {

struct Slice {
  const Bytes* vectors;
  const uint32_t* offsets;
  i64 steps, top;
  Ints row_sums;
  Floats scales;
};

template <bool kWindows, int kSamples>
SPARSECL_INLINE void add_step(const Slice& slice, i64 step, const uint8_t* group, Ints (&sums)[kSamples]) {
  const Bytes* vectors = slice.vectors + step * (kWindows ? 2 : 1);
  const uint8_t* from = group + slice.offsets[step];
  for (int s = 0; s < kSamples; s++)
    add_dots(sums[s], kWindows ? look_up(from + s * kBytes, vectors[1]) : splat_quad(from + s * kBytes),
             vectors[0]);
}

// For kSamples samples of a group, from `first` on.
template <bool kWindows, int kSamples>
void multiply_slice(const Slice& slice, const Levels& levels, i64 first, const Epilogue<float>& epilogue) {
  constexpr int kWays = kSamples < 4 ? 4 / kSamples : 1;  // so that a sum need not wait for itself
  const Grid& grid = levels.grid(first / kGroup);
  const int lane = first % kGroup;
  const uint8_t* group = reinterpret_cast<const uint8_t*>(levels.group(first / kGroup) + lane);
  Ints sums[kWays][kSamples] = {};
  for (int s = 0; s < kSamples; s++) sums[0][s] = slice.row_sums * -grid.zero[lane + s];
  i64 step = 0;
  for (; step + kWays <= slice.steps; step += kWays)
    for (int way = 0; way < kWays; way++) add_step<kWindows>(slice, step + way, group, sums[way]);
  if constexpr (kWays > 1)
    for (; step < slice.steps; step++) add_step<kWindows>(slice, step, group, sums[0]);
  Floats scaled[kSamples];
  for (int s = 0; s < kSamples; s++) {
    for (int way = 1; way < kWays; way++) sums[0][s] = (Ints)((Words)sums[0][s] + (Words)sums[way][s]);
    scaled[s] = to_floats(sums[0][s]) * grid.step[lane + s] * slice.scales;
  }
  epilogue.store_tile(scaled, first, kSamples, slice.top);
}

template <bool kWindows, int kSamples = kGroup>
SPARSECL_INLINE void multiply_samples(const Slice& slice, const Levels& levels, i64 first, i64 last,
                                      const Epilogue<float>& epilogue) {
  for (; first + kSamples <= last; first += kSamples)
    multiply_slice<kWindows, kSamples>(slice, levels, first, epilogue);
  if constexpr (kSamples > 1) multiply_samples<kWindows, kSamples / 2>(slice, levels, first, last, epilogue);
}

}  // namespace

void multiply_slices(const Plan& plan, i64 band, const Levels& levels, i64 panel, const float* scales,
                     const Epilogue<float>& epilogue) {
  const SliceBand& packed = plan.slices[band];
  const i64 first = panel * kPanel, last = first + levels.samples_in(panel);
  i64 begin = 0, top = band * kBand;
  for (const i64 end : packed.slice_ends) {
    const Slice slice{packed.vectors.data() + begin * (plan.windows ? 2 : 1),
                      packed.offsets.data() + begin,
                      end - begin,
                      top,
                      load(&plan.row_sums[top]),
                      load(scales + top, plan.rows - top)};
    if (kHasLookup && plan.windows)
      multiply_samples<true>(slice, levels, first, last, epilogue);
    else
      multiply_samples<false>(slice, levels, first, last, epilogue);
    begin = end, top += kLanes;
  }
}

}  // namespace sparsecl::int8
