// Between winners and dense rows of `units`, for products in which most units win.
#include "bags.h"
#include "exported.h"

namespace sparsecl::winners {
namespace {

void winners_to_dense(Buffer values, Buffer indices, i64 batch, i64 k, i64 units, Buffer out) {
  with_float_type(values, [&](auto element) {
    using T = decltype(element);
    const Bags<T> bags = sample_bags<T>(values, indices, batch, k, units);
    T* dense = out.as<T>(batch * units);
    parallel_for(batch, sparse::kEntriesPerThread / (k + units / kLanes + 1), [&](i64 begin, i64 end) {
      constexpr bool kRounds = !std::is_same_v<T, float>;
      const Scratch<float> wide(kRounds ? units : 0);
      for (i64 sample = begin; sample < end; sample++) {
        float* row = kRounds ? wide.data() : (float*)dense + sample * units;
        std::fill_n(row, units, 0.f);
        add_winners(bags, sample, 1, row);
        if (kRounds) round_row(row, units, dense + sample * units);
      }
    });
  });
}

void winners_of_dense(Buffer dense, Buffer indices, i64 batch, i64 k, i64 units, Buffer out) {
  with_float_type(dense, [&](auto element) {
    using T = decltype(element);
    const T* rows = dense.as<const T>(batch * units);
    const i64* unit = checked_indices(indices, batch * k, units);
    T* values = out.as<T>(batch * k);
    parallel_for(batch, sparse::kEntriesPerThread / (k + 1), [=](i64 begin, i64 end) {
      for (i64 sample = begin; sample < end; sample++)
        for (i64 i = sample * k; i < (sample + 1) * k; i++) values[i] = rows[sample * units + unit[i]];
    });
  });
}

const Exported exported[] = {
    {"winners_to_dense", winners_to_dense},
    {"winners_of_dense", winners_of_dense},
};

}  // namespace
}  // namespace sparsecl::winners
