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

SPARSECL_INLINE void add_step(const Step& step, const uint8_t* tile, RowSums& sums) {
  Bytes levels[4];
  const uint64_t offsets = load_as<uint64_t>(step.offsets);
  for (int i = 0; i < 4; i++) levels[i] = load_once(tile + uint16_t(offsets >> 16 * i));
  interleave(levels);
  const Bytes weights = splat_quad(step.weights);
  for (int v = 0; v < 4; v++) add_dots(sums[v], levels[v], weights);
}

SPARSECL_INLINE void add_step(const QuadStep& step, const uint8_t* tile, RowSums& sums) {
  const Bytes *levels = reinterpret_cast<const Bytes*>(tile + step.offset),
              weights = splat_quad(step.weights);
  for (int v = 0; v < 4; v++) add_dots(sums[v], levels[v], weights);
}

template <bool kFirst, class AnyStep>
SPARSECL_INLINE void add_tile(const RowPair* pair, const RowPair* end, const AnyStep*& step,
                              const uint8_t* tile, const Grid* grids, const int32_t* row_sums,
                              RowSums* sums) {
  for (; pair < end; pair++) {
    const int rows[] = {pair->rows[0], pair->rows[1]};
    RowSums held[2];
    for (int p = 0; p < 2; p++)
      for (int v = 0; v < 4; v++) held[p][v] = kFirst ? grids[v].zero * -row_sums[rows[p]] : sums[rows[p]][v];
    for (const AnyStep* last = step + 2 * pair->steps; step < last; step += 2)
      add_step(step[0], tile, held[0]), add_step(step[1], tile, held[1]);
    for (int p = 0; p < 2; p++)
      for (int v = 0; v < 4; v++) sums[rows[p]][v] = held[p][v];
  }
}

template <class AnyStep>
void add_tiles(const PanelBand& band, const AnyStep* step, const Bytes* columns, const Grid* grids,
               const int32_t* row_sums, RowSums* sums) {
  const RowPair* pairs = band.pairs.data();
  const uint8_t* bytes = reinterpret_cast<const uint8_t*>(columns);
  add_tile<true>(pairs, pairs + band.tile_ends[0], step, bytes, grids, row_sums, sums);
  for (size_t t = 1; t < band.tile_ends.size(); t++)
    add_tile<false>(pairs + band.tile_ends[t - 1], pairs + band.tile_ends[t], step,
                    bytes + t * kTile * kPanel, grids, row_sums, sums);
}

}  // namespace

void transpose_levels(const Levels& levels, i64 panel, i64 vector, bool quads, Bytes* to) {
  for (int v = 0; v < 4; v++) {
    const Bytes* from = levels.group(4 * panel + v) + vector * kGroup;
    Ints block[kLanes];
    for (int s = 0; s < kLanes; s++) block[s] = (Ints)from[s];
    transpose(block);
    for (int quad = 0; quad < kLanes; quad++) to[4 * quad + v] = (Bytes)block[quad];
  }
  if (quads) return;
  for (int c = 0; c < kBytes; c += 4) {
    Bytes four[] = {to[c], to[c + 1], to[c + 2], to[c + 3]};
    deinterleave(four);
    for (int i = 0; i < 4; i++) to[c + i] = four[i];
  }
}

void sum_band(const Plan& plan, i64 band, const Bytes* columns, const Grid* grids, RowSums* sums) {
  const PanelBand& packed = plan.panels[band];
  const int32_t* row_sums = &plan.row_sums[band * kBand];
  if (plan.quads)
    add_tiles(packed, packed.quad_steps.data(), columns, grids, row_sums, sums);
  else
    add_tiles(packed, packed.steps.data(), columns, grids, row_sums, sums);
}

void store_band(const Plan& plan, i64 band, const RowSums* sums, const Grid* grids, const float* scales,
                const Epilogue<float>& given, i64 samples) {
  const Epilogue<float> epilogue = given;
  const i64 top = band * kBand, rows = plan.rows_in(band);
  for (int v = 0; v * kGroup < samples; v++)
    for (i64 r = 0; r < rows; r += kLanes) {
      Floats block[kLanes];
      for (int i = 0; i < kLanes; i++) block[i] = to_floats(sums[r + i][v]) * grids[v].step;
      transpose(block);
      const Floats by_row = load(scales + top + r, rows - r);
      for (int s = 0; s < kLanes; s++) block[s] *= by_row;
      epilogue.store_tile(block, v * kGroup, samples - v * kGroup, top + r);
    }
}

}  // namespace sparsecl::int8
