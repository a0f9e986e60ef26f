// How threads share a dense product.
#include "blocked.h"

namespace sparsecl::dense {
namespace {

using namespace sparse;

constexpr i64 kPackingRows = 12;  // that take as long to multiply by a panel as it takes to pack
constexpr i64 kVectorsPerThread = 1 << 15;
constexpr i64 kMostSummed = 1 << 15;  // elements of a result that each thread may keep a copy of

// A share that starts at a multiple of `step`.
Range aligned_share(i64 count, i64 step, i64 part, i64 parts) {
  const Range steps = share(ceil_div(count, step), part, parts);
  return overlap({steps.begin * step, steps.end * step}, {0, count});
}

void share_terms(i64 rows, i64 columns, i64 terms, i64 parts, const Take& take,
                 const std::function<void(Part, const Take&)>& run) {
  const i64 stride = ceil_div(columns, kLanes);
  const Scratch<Floats> partial(parts * rows * stride);
  const auto for_each_vector = [&](i64 part, Range some_rows, Range some_columns, auto body) {
    for (i64 r = 0; r < some_rows.size(); r++)
      for (i64 v = 0; v * kLanes < some_columns.size(); v++)
        body(r, v, partial[(part * rows + some_rows.begin + r) * stride + some_columns.begin / kLanes + v]);
  };
  parallel_parts(parts, [&](i64 part) {
    run({{0, rows}, {0, columns}, aligned_share(terms, kWordBits, part, parts)},
        [&](const Tile& tile, Range rows, Range columns) {
          for_each_vector(part, rows, columns, [&](i64 r, i64 v, Floats& kept) { kept = tile[r][v]; });
        });
  });
  for_each_run({0, rows}, kRows, [&](Range some_rows) {
    for_each_run({0, columns}, kColumns, [&](Range some_columns) {
      Tile sums = {};
      for (i64 part = 0; part < parts; part++)
        for_each_vector(part, some_rows, some_columns,
                        [&](i64 r, i64 v, Floats kept) { sums[r][v] += kept; });
      take(sums, some_rows, some_columns);
    });
  });
}

}  // namespace

// Threads that share out one side of the result each read all of the other operand, so long sums are cut
// instead.
void share_product(i64 rows, i64 columns, i64 terms, i64 packings, const Take& take,
                   const std::function<void(Part, const Take&)>& run) {
  const i64 parts = part_count((rows + packings * kPackingRows) * ceil_div(columns, kLanes) * (terms + 8),
                               kVectorsPerThread);
  if (parts > 1 && rows * columns <= kMostSummed && terms >= std::max({rows, columns, 128 * parts}))
    return share_terms(rows, columns, terms, parts, take, run);
  const bool by_rows =
      rows > columns || (packings == 1 && rows > (terms < kColumns ? 4 : 16) * kPackingRows * parts);
  parallel_parts(parts, [&](i64 part) {
    Part mine{{0, rows}, {0, columns}, {0, terms}};
    by_rows ? mine.rows = aligned_share(rows, kRows, part, parts)
            : mine.columns = aligned_share(columns, kLanes, part, parts);
    run(mine, take);
  });
}

}  // namespace sparsecl::dense
