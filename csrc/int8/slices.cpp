#include "slices.h"

namespace sparsecl::int8 {
namespace {

template <bool kWindows, bool kCompact = false>
struct Slice {
  static constexpr int kVectors = kWindows ? 1 : kBlockVectors;
  static constexpr int kMostSamples = std::min(kGroup, kRegisters / 2 / kVectors);

  const uint8_t* bytes;
  const uint32_t* offsets;
  const uint64_t* places;
  i64 begin, end, top;

  template <int kSamples>
  SPARSECL_INLINE void add_step(i64 step, const uint8_t*& at, const uint8_t* group,
                                Ints (&sums)[kVectors][kSamples]) const {
    Bytes own[2];
    SPARSECL_UNROLL
    for (int i = 0; i < (kWindows ? 2 : kVectors); i++) {
      __builtin_prefetch(at + kWeightsAhead);
      if constexpr (kCompact)
        own[i] = expand_bytes(places[step], at), at += __builtin_popcountll(places[step]);
      else
        own[i] = load_as<Bytes>(at), at += kBytes;
    }
    const uint8_t* from = group + offsets[step];
    asm("" : "+r"(from));  // or GCC keeps a pointer for each sample
    SPARSECL_UNROLL
    for (int s = 0; s < kSamples; s++) {
      const Bytes levels = kWindows ? look_up(from + s * kBytes, own[1]) : splat_quad(from + s * kBytes);
      SPARSECL_UNROLL
      for (int v = 0; v < kVectors; v++) add_dots(sums[v][s], levels, own[v]);
    }
  }

  // For kSamples samples of one group, from `first` on.
  template <int kSamples>
  void multiply(const Plan& plan, const Levels& levels, i64 first, const Epilogue<float>& epilogue) const {
    constexpr int kWays = std::max(4 / (kSamples * kVectors), 1);  // so that a sum need not wait for itself
    const Grid& grid = levels.grids[first / kGroup];
    const int lane = first % kGroup;
    const uint8_t* group = reinterpret_cast<const uint8_t*>(levels.group(first / kGroup) + lane);
    Ints sums[kWays][kVectors][kSamples];
    SPARSECL_UNROLL
    for (int i = 0; i < kWays * kVectors * kSamples; i++) {
      const int way = i / kSamples / kVectors, v = i / kSamples % kVectors, s = i % kSamples;
      sums[way][v][s] = way ? Ints{} : load(&plan.row_sums[top + v * kLanes]) * -grid.zero[lane + s];
    }
    i64 step = begin;
    const uint8_t* at = bytes;
    for (; step + kWays <= end; step += kWays) {
      SPARSECL_UNROLL
      for (int way = 0; way < kWays; way++) add_step(step + way, at, group, sums[way]);
    }
    if constexpr (kWays > 1)
      for (; step < end; step++) add_step(step, at, group, sums[0]);
    SPARSECL_UNROLL
    for (int v = 0; v < kVectors; v++) {
      const i64 row = top + v * kLanes;
      if (row >= plan.rows) break;
      Floats scaled[kSamples];
      SPARSECL_UNROLL
      for (int s = 0; s < kSamples; s++) {
        Words sum{};
        SPARSECL_UNROLL
        for (int way = 0; way < kWays; way++) sum += (Words)sums[way][v][s];
        scaled[s] = to_floats((Ints)sum) * grid.step[lane + s];
      }
      epilogue.store_tile(scaled, first, kSamples, row);
    }
  }

  template <int kSamples = kMostSamples>
  SPARSECL_INLINE void multiply_from(const Plan& plan, const Levels& levels, i64 first,
                                     const Epilogue<float>& epilogue, Lookahead& lookahead) const {
    for (; first + kSamples <= levels.samples; first += kSamples) {
      lookahead.advance(ceil_div(kSamples * kVectors * kLanes, plan.rows < kBand ? kBand / 2 : kBand));
      multiply<kSamples>(plan, levels, first, epilogue);
    }
    if constexpr (kSamples > 1) multiply_from<kSamples / 2>(plan, levels, first, epilogue, lookahead);
  }
};

template <class AnySlice>
void multiply_band(const Plan& plan, i64 band, const Levels& levels, const Epilogue<float>& epilogue,
                   Lookahead& lookahead) {
  const Slices& packed = plan.slices;
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(packed.vectors.data());
  constexpr int kRows = AnySlice::kVectors * kLanes;
  for (i64 top = band * kBand; top < band * kBand + plan.rows_in(band); top += kRows) {
    const Slices::Start* start = &packed.starts[top / kRows];
    __builtin_prefetch(start + 16), __builtin_prefetch(&plan.row_sums[top] + 4 * kRows);
    __builtin_prefetch(epilogue.scales + top + 4 * kRows);
    const AnySlice slice{bytes + start->byte, packed.offsets.data(), packed.places.data(),
                         i64(start[0].step),  i64(start[1].step),    top};
    slice.multiply_from(plan, levels, 0, epilogue, lookahead);
  }
}

}  // namespace

void multiply_slices(const Plan& plan, i64 band, const Levels& levels, const Epilogue<float>& epilogue,
                     Lookahead lookahead) {
  if (kCanExpand && plan.compact)
    multiply_band<Slice<kHasLookup, kCanExpand>>(plan, band, levels, epilogue, lookahead);
  else if (plan.windows)
    multiply_band<Slice<kHasLookup>>(plan, band, levels, epilogue, lookahead);
  else
    multiply_band<Slice<false>>(plan, band, levels, epilogue, lookahead);
}

}  // namespace sparsecl::int8
