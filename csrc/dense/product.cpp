// Dense products of a weight that may lie under one mask, or under each sample's own from a stack.
#include "blocked.h"
#include "exported.h"
#include "supermask/tasks.h"

namespace sparsecl::dense {

Take writer(const Buffer& out, i64 count, i64 width, const i64* picked, const Buffer& bias) {
  return with_float_type(out, [&](auto element) -> Take {
    using T = decltype(element);
    T* const data = out.as<T>(count * width);
    const T* const shifts = bias.as_optional<const T>(width);
    return [=](const Tile& tile, Range rows, Range columns) {
      const auto write = [&](i64 left) __attribute__((always_inline)) {
        Floats shift[kVectors] = {};
        for (int v = 0; shifts && v < kVectors && v * kLanes < left; v++)
          shift[v] = load(shifts + columns.begin + v * kLanes, left - v * kLanes);
        for (i64 row = rows.begin; row < rows.end; row++) {
          T* const to = data + (picked ? picked[row] : row) * width + columns.begin;
#pragma GCC unroll 4
          for (int v = 0; v < kVectors; v++)
            if (v * kLanes < left)
              store(to + v * kLanes, tile[row - rows.begin][v] + shift[v], left - v * kLanes);
        }
      };
      columns.size() == kColumns ? write(kColumns) : write(columns.size());
    };
  });
}

namespace {

// The samples in groups, one for each mask that is in use.
class Groups : public std::vector<Group> {
 public:
  Groups(const Buffer& stack, const Buffer& tasks, i64 masks, i64 batch, i64 weights)
      : by_task_(tasks, masks, batch) {
    const i64 size = ceil_div(weights, kWordBits);
    const uint32_t* words = stack.as_optional<const uint32_t>(masks * size);
    for (const auto& [task, samples] : by_task_.runs)
      push_back({samples, {words ? words + task * size : nullptr, size}});
  }

  Matrix samples(const Buffer& buffer, i64 batch, i64 columns) const {
    Matrix matrix(buffer, batch, columns);
    matrix.picked = by_task_.order();
    return matrix;
  }

 private:
  SamplesByTask by_task_;
};

// `out = x @ W.T + bias`, or `x @ W + bias` when transposed. W is `(rows, columns)`.
void blocked_product(Buffer x, Buffer weight, Buffer bias, Buffer stack, Buffer tasks, i64 masks, i64 batch,
                     i64 rows, i64 columns, bool transposed, Buffer out) {
  require(batch > 0 && rows > 0 && columns > 0, "blocked_product needs samples and weights");
  require(x.dtype == weight.dtype && x.dtype == out.dtype, "a kernel got a tensor of the wrong dtype");
  const i64 inputs = transposed ? rows : columns, outputs = transposed ? columns : rows;
  const Groups groups(stack, tasks, masks, batch, rows * columns);
  const Matrix samples = groups.samples(x, batch, inputs), whole(weight, rows, columns);
  const Take take = writer(out, batch, outputs, samples.picked, bias);
  share_product(batch, outputs, inputs, groups.size(), take, [&](Part part, const Take& take) {
    Matrix masked = whole;
    const Pack pack = [&](Range terms, Range outputs, Floats* panels) {
      (transposed ? pack_rows : pack_columns)(masked, terms, outputs, panels);
    };
    for (const Group& group : groups) {
      masked.mask = group.mask;
      multiply(samples, pack, transposed, {overlap(part.rows, group.samples), part.columns, part.terms},
               take);
    }
  });
}

// `out`, `(rows, columns)`, is the sum of each sample's `a.T @ b` under its mask.
void blocked_outer(Buffer a, Buffer b, Buffer stack, Buffer tasks, i64 masks, i64 batch, i64 rows,
                   i64 columns, Buffer out) {
  require(batch > 0 && rows > 0 && columns > 0, "blocked_outer needs samples and weights");
  require(a.dtype == b.dtype, "a kernel got a tensor of the wrong dtype");
  const Groups groups(stack, tasks, masks, batch, rows * columns);
  const Matrix left = groups.samples(a, batch, rows), right = groups.samples(b, batch, columns);
  const Take take = writer(out, rows, columns, nullptr, {});
  share_product(rows, columns, batch, groups.size(), take,
                [&](Part part, const Take& take) { sum_outer(left, right, groups, part, take); });
}

const Exported exported[] = {{"blocked_product", blocked_product}, {"blocked_outer", blocked_outer}};

}  // namespace
}  // namespace sparsecl::dense
