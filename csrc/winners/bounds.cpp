// bfloat16 matrices whose product bounds a float32 linear layer's outputs from above.
//
// With X and W the rounded rows, x.w - X.W = (x - X).w + X.(w - W), which is at most
// |x - X| |w| + |X| |w - W|. Those norms, and the bias, ride along as three more columns.
#include <cmath>

#include "exported.h"
#include "table.h"

namespace sparsecl::winners {
namespace {

// Every stored bound is raised by this share, which outweighs its own rounding to bfloat16.
constexpr float kRoundingUp = 0x1.1p-8f;
// Covers what squares lose to underflow, and the subnormals that bfloat16 instructions flush.
constexpr float kLeast = 0x1p-45f;

// `out` is `(rows, padded)`. Only weights take a bias.
void round_with_bounds(Buffer matrix, Buffer bias, i64 rows, i64 features, i64 padded, bool is_weight,
                       Buffer out) {
  require(0 <= features && features + 3 <= padded, "the bounds need three more columns");
  const Table<float> table{matrix.as<const float>(rows * features), rows, features};
  const float* shifts = bias.as_optional<const float>(rows);
  BFloat16* rounded = out.as<BFloat16>(rows * padded);
  const float summing = 0x1p-23f * padded;  // the most that two float32 sums can lose, for their terms' size
  parallel_for(rows, kProductsPerThread / padded, [&](i64 begin, i64 end) {
    for (i64 r = begin; r < end; r++) {
      BFloat16* to = rounded + r * padded;
      Floats squares = {}, errors = {};
      for (i64 c = 0; c < padded; c += kLanes) {
        const Floats exact = load(table.row(r) + std::min(c, features), features - c);
        const Floats coarse = decode(encode(exact, BFloat16{}), BFloat16{}), error = exact - coarse;
        store(to + c, exact, padded - c);
        squares += exact * exact, errors += error * error;
      }
      const float length = std::sqrt(sum_lanes(squares)), lost = std::sqrt(sum_lanes(errors));
      const float norm = length + lost + kLeast, error = lost + summing * length + kLeast;
      const float shift = shifts ? shifts[r] : 0;
      Floats bounds = is_weight ? Floats{norm, error, shift} : Floats{error, norm, 0};
      bounds += (kRoundingUp + summing) * maximum(bounds, -bounds);
      if (!is_weight) bounds[2] = 1;
      store(to + features, bounds, 3);
    }
  });
}

const Exported exported{"round_with_bounds", round_with_bounds};

}  // namespace
}  // namespace sparsecl::winners
