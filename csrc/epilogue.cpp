#include "epilogue.h"

#include <cmath>

#include "exported.h"
#include "parallel.h"

namespace sparsecl {

#ifdef __AVX512F__
// Each piece interpolates at Chebyshev's nodes. The last is zero.
const std::array<Floats, 5> kTailPieces = [] {
  std::array<Floats, 5> pieces{};
  for (int piece = 0; piece < kLanes - 1; piece++) {
    double nodes[5], c[5];
    for (int i = 0; i < 5; i++) {
      nodes[i] = (piece + std::cos(M_PI * (i + .5) / 5) / 2) * kTailEnd / 15;
      c[i] = std::erfc(nodes[i] * M_SQRT1_2) / 2;
    }
    for (int order = 1; order < 5; order++)  // Newton's divided differences
      for (int i = 4; i >= order; i--) c[i] = (c[i] - c[i - 1]) / (nodes[i] - nodes[i - order]);
    for (int order = 3; order >= 0; order--)  // multiplied out into powers
      for (int i = order; i < 4; i++) c[i] -= nodes[order] * c[i + 1];
    for (int power = 0; power < 5; power++) pieces[power][piece] = c[power];
  }
  return pieces;
}();
#endif

void activate(Activation activation, float* values, i64 count) {
  with_activation(activation, [&](auto function) {
    i64 i = 0;
    for (; i + kLanes <= count; i += kLanes) store(values + i, function(load(values + i)));
    if (i < count) store(values + i, function(load(values + i, count - i)), count - i);
  });
}

namespace {

// In place, after a product that had no epilogue of its own.
void apply_epilogue(Buffer sums, Buffer residual, int activation) {
  with_float_type(sums, [&](auto element) {
    using T = decltype(element);
    const Epilogue<T> epilogue{sums.as<T>(sums.size), sums.size, nullptr,
                               residual.as_optional<const T>(sums.size), checked_activation(activation)};
    constexpr i64 kRun = 32 * kLanes;
    parallel_for(ceil_div(sums.size, kRun), (1 << 15) / kRun, [&](i64 begin, i64 end) {
      Floats run[kRun / kLanes];
      for (i64 first = begin * kRun; first < end * kRun; first += kRun) {
        const i64 count = std::min(kRun, sums.size - first);
        for (i64 i = 0; i < count; i += kLanes) run[i / kLanes] = load(epilogue.out + first + i, count - i);
        epilogue.store_row(run, 0, first, count);
      }
    });
  });
}

const Exported exported("apply_epilogue", apply_epilogue);

}  // namespace
}  // namespace sparsecl
