#include "product.h"

#include "panels.h"
#include "slices.h"

namespace sparsecl::int8 {

void transpose_panels(const Plan& plan, const Levels& levels, i64 panels, Bytes* columns) {
  const i64 vectors = levels.vectors;
  for (i64 group = levels.groups(); group < 4 * panels; group++) levels.grid(group) = Grid();
  share(panels * vectors, panels * vectors * kBytes * 4, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; i++)
      transpose_levels(levels, i / vectors, i % vectors, plan.quads, columns + i * kBytes);
  });
}

void multiply(const Layer& layer, const Levels& levels, const Epilogue<float>& epilogue) {
  const Plan& plan = layer.plan;
  const i64 panels = panels_for(plan, levels), width = levels.vectors * kBytes, bands = plan.bands();
  const Scratch<Bytes> columns(panels * width);
  transpose_panels(plan, levels, panels, columns.data());
  // Band by band, so that each thread reads only its share of the weight.
  share(bands * levels.panels(), plan.cost * (levels.samples + 8) / kPanel, [&](i64 begin, i64 end) {
    const Scratch<RowSums> sums(kBand);
    for (i64 i = begin; i < end; i++) {
      const i64 band = i / levels.panels(), panel = i % levels.panels();
      if (panel < panels) {
        const Grid* grids = &levels.grid(4 * panel);
        sum_band(plan, band, &columns[panel * width], grids, sums.data());
        store_band(plan, band, sums.data(), grids, layer.scales, epilogue.from(panel * kPanel),
                   levels.samples_in(panel));
      } else {
        multiply_slices(plan, band, levels, panel, layer.scales, epilogue);
      }
    }
  });
}

}  // namespace sparsecl::int8
