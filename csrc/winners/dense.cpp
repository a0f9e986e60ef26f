// Between winners and dense rows of `units`, for products in which most units win.
#include "bags.h"
#include "exported.h"

namespace sparsecl::winners {
namespace {

void winners_to_dense(Buffer values, Buffer indices, Buffer lengths, i64 batch, i64 units, Buffer out) {
  const Samples samples(indices, lengths, batch, units);
  with_float_type(values, [&](auto element) {
    using T = decltype(element);
    const Bags<T> bags = samples.bags(values.as<const T>(indices.size));
    T* dense = out.as<T>(batch * units);
    parallel_for(batch, sparse::kEntriesPerThread / (bags.size + units / kLanes + 1),
                 [&](i64 begin, i64 end) {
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

void winners_of_dense(Buffer dense, Buffer indices, Buffer lengths, i64 batch, i64 units, Buffer out) {
  const Samples samples(indices, lengths, batch, units);
  with_float_type(dense, [&](auto element) {
    using T = decltype(element);
    const T* rows = dense.as<const T>(batch * units);
    const Bags<T> bags = samples.bags<T>();
    T* values = out.as<T>(indices.size);
    parallel_for(batch, sparse::kEntriesPerThread / (bags.size + 1), [=](i64 begin, i64 end) {
      for (i64 sample = begin; sample < end; sample++)
        for (i64 i = bags.start(sample), stop = bags.start(sample + 1); i < stop; i++)
          values[i] = rows[sample * units + bags.rows[i]];
    });
  });
}

// torch's own copy of a large transposed matrix takes ten times as long.
void transpose_matrix(Buffer matrix, i64 rows, i64 columns, Buffer out) {
  constexpr i64 kBlock = 256;
  with_float_type(matrix, [&](auto element) {
    using T = decltype(element);
    const T* from = matrix.as<const T>(rows * columns);
    T* to = out.as<T>(rows * columns);
    parallel_for(
        ceil_div(columns, kBlock), kProductsPerThread / (kBlock * rows + 1), [=](i64 begin, i64 end) {
          for (i64 c = begin * kBlock; c < std::min(end * kBlock, columns); c += kBlock)
            transpose_block(from + c, columns, rows, std::min(kBlock, columns - c), to + c * rows, rows);
        });
  });
}

// Whether the first `count` elements are.
bool is_finite(Buffer elements, i64 count) {
  require(count <= elements.size, "is_finite needs as many elements as it reads");
  return with_float_type(elements, [&](auto element) {
    const auto* from = elements.as<const decltype(element)>(elements.size);
    Floats zeros = {};
    for (i64 i = 0; i < count; i += kLanes) zeros += load(from + i, count - i) * 0.f;
    return sum_lanes(zeros) == 0;
  });
}

const Exported exported[] = {
    {"is_finite", is_finite},
    {"winners_to_dense", winners_to_dense},
    {"winners_of_dense", winners_of_dense},
    {"transpose_matrix", transpose_matrix},
};

}  // namespace
}  // namespace sparsecl::winners
