#include "panels.h"

namespace sparsecl::int8 {
namespace {

// Each column is used twice, and the compiler would load it twice.
SPARSECL_INLINE Bytes load_once(const uint8_t* from) {
  Bytes v = *reinterpret_cast<const Bytes*>(from);
#ifdef __x86_64__
  asm("" : "+v"(v));
#endif
  return v;
}

using Operands = Bytes[4];

SPARSECL_INLINE void load_step(const Step& step, const uint8_t* tile, Operands& levels) {
  const uint64_t offsets = load_as<uint64_t>(step.offsets);  // the load ports are the busier ones
  uint32_t halves[] = {uint32_t(offsets), uint32_t(offsets >> 32)};
  asm("" : "+r"(halves[1]));
  SPARSECL_UNROLL for (int i = 0; i < 4; i++) levels[i] =
      load_once(tile + (i % 2 ? halves[i / 2] >> 16 : uint16_t(halves[i / 2])));
}

SPARSECL_INLINE void load_step(const QuadStep& step, const uint8_t* tile, Operands& levels) {
  SPARSECL_UNROLL for (int v = 0; v < 4; v++) levels[v] = load_once(tile + step.offset + v * kBytes);
}

template <class AnyStep>
SPARSECL_INLINE void add_step(const AnyStep* step, const uint8_t* tile, Operands& loaded, RowSums& sums) {
  if constexpr (!kStepsAhead) load_step(*step, tile, loaded);
  Operands levels = {loaded[0], loaded[1], loaded[2], loaded[3]};
  if constexpr (std::is_same_v<AnyStep, Step>) interleave(levels);
  if constexpr (kStepsAhead) load_step(step[kStepsAhead], tile, loaded);
  const Bytes weights = splat_quad(step->weights);
  SPARSECL_UNROLL for (int v = 0; v < 4; v++) add_dots(sums[v], levels[v], weights);
}

// The steps of a pair of rows.
template <class AnyStep>
SPARSECL_INLINE void add_pair(const RowPair& pair, const AnyStep*& step, const uint8_t* tile,
                              Operands (&loaded)[2], RowSums (&held)[2], RowSums* sums) {
  RowSums *first = sums + pair.rows[0], *second = sums + pair.rows[1];
  for (const AnyStep* last = step + 2 * pair.steps; step < last; step += 2) {
    __builtin_prefetch(reinterpret_cast<const char*>(step) + kWeightsAhead);
    add_step(step, tile, loaded[0], held[0]), add_step(step + 1, tile, loaded[1], held[1]);
  }
  for (int v = 0; v < 4; v++) (*first)[v] = held[0][v], (*second)[v] = held[1][v];
}

template <class AnyStep>
void add_tiles(const Plan& plan, i64 band, const AnyStep* steps, const Columns& columns, const Grid* grids,
               Lookahead& lookahead, RowSums* sums) {
  const i64 tiles = plan.tiles();
  const Panels::Start* starts = &plan.panels.starts[band * tiles];
  const AnyStep* step = steps + starts->step;
  const int32_t* row_sums = &plan.row_sums[band * kBand];
  const RowPair* pair = &plan.panels.pairs[starts->pair];
  const i64 samples_a_pair = ceil_div(kPanel, starts[tiles].pair - starts->pair);
  const uint8_t* tile = reinterpret_cast<const uint8_t*>(columns.data());
  for (i64 t = 0; t < tiles; t++, tile += plan.tile * kPanel) {
    Operands loaded[2];
    for (int p = 0; p < kStepsAhead; p++) load_step(step[p], tile, loaded[p]);
    for (const RowPair* end = plan.panels.pairs.data() + starts[t + 1].pair; pair < end; pair++) {
      RowSums held[2];
      if (t) {
        for (int p = 0; p < 2; p++)
          for (int v = 0; v < 4; v++) held[p][v] = sums[pair->rows[p]][v];
      } else {
        for (int p = 0; p < 2; p++)
          for (int v = 0; v < 4; v++) held[p][v] = grids[v].zero * -row_sums[pair->rows[p]];
      }
      lookahead.advance(samples_a_pair);
      __builtin_prefetch(pair + kBand);
      add_pair(*pair, step, tile, loaded, held, sums);
    }
  }
}

}  // namespace

Columns::Columns(const Plan& plan, const Levels& levels) : Columns(plan) {
  for (i64 vector = 0; vector < levels.vectors; vector++) {
    Bytes* to = data() + vector * kBytes;
    for (int v = 0; v < 4; v++) {
      const Bytes* from = levels.group(v) + vector * kGroup;
      Ints block[kLanes];
      for (int s = 0; s < kLanes; s++) block[s] = (Ints)from[s];
      transpose(block);
      for (int quad = 0; quad < kLanes; quad++) to[4 * quad + v] = (Bytes)block[quad];
    }
    if (plan.quads) continue;
    for (int c = 0; c < kBytes; c += 4) {
      Bytes four[] = {to[c], to[c + 1], to[c + 2], to[c + 3]};
      deinterleave(four);
      for (int i = 0; i < 4; i++) to[c + i] = four[i];
    }
  }
}

void sum_band(const Plan& plan, i64 band, const Columns& columns, const Grid* grids, Lookahead lookahead,
              RowSums* sums) {
  if (plan.quads)
    add_tiles(plan, band, plan.panels.quad_steps.data(), columns, grids, lookahead, sums);
  else
    add_tiles(plan, band, plan.panels.steps.data(), columns, grids, lookahead, sums);
}

void multiply_panel(const Plan& plan, i64 begin, i64 end, const Columns& columns, const Grid* grids,
                    i64 samples, const Epilogue<float>& given, const Runs& next_inputs) {
  const Epilogue<float> epilogue = given;
  const Scratch<RowSums> sums(kBand);
  for (i64 band = begin; band < end; band++) {
    const i64 top = band * kBand, rows = plan.rows_in(band);
    sum_band(plan, band, columns, grids, {plan, band, begin, end, samples, epilogue, next_inputs},
             sums.data());
    for (int v = 0; v * kGroup < samples; v++)
      for (i64 r = 0; r < rows; r += kLanes) {
        Floats block[kLanes];
        SPARSECL_UNROLL
        for (int i = 0; i < kLanes; i++) block[i] = to_floats(sums[r + i][v]) * grids[v].step;
        transpose(block);
        epilogue.store_tile(block, v * kGroup, samples - v * kGroup, top + r);
      }
  }
}

}  // namespace sparsecl::int8
