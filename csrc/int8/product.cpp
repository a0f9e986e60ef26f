#include "product.h"

#include "panels.h"
#include "slices.h"

namespace sparsecl::int8 {

void multiply_bands(const Layer& layer, const Levels& levels, i64 begin, i64 end,
                    const Epilogue<float>& epilogue, const Runs& next_inputs) {
  const Plan& plan = layer.plan;
  if (!plan.suits_panel(levels.samples)) {
    for (i64 band = begin; band < end; band++)
      multiply_slices(plan, band, levels, epilogue,
                      {plan, band, begin, end, levels.samples, epilogue, next_inputs});
    return;
  }
  multiply_panel(plan, begin, end, Columns(plan, levels), levels.grids, levels.samples, epilogue,
                 next_inputs);
}

}  // namespace sparsecl::int8
