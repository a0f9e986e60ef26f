// Adam's step, with the gradients of the continual methods' penalties added in the same pass.
#include <cmath>

#include "binding.h"
#include "parallel.h"
#include "simd.h"

namespace sparsecl {
namespace {

constexpr i64 kVectorsPerThread = 16384 / kLanes;

SPARSECL_INLINE Floats square_root(Floats v) {
  for (int lane = 0; lane < kLanes; lane++) v[lane] = __builtin_sqrtf(v[lane]);
  return v;
}

// The moments of a weight that gets no more gradient decay into subnormals, which many CPUs are slow on.
SPARSECL_INLINE Floats flushed(Floats v) { return ((Words)v & 0x7f800000) == 0 ? Floats{} : v; }

void penalised_adam(Buffer weight, Buffer grad, Buffer mean, Buffer square, double step, double rate,
                    double beta1, double beta2, float eps, Buffer importance, Buffer anchor, float strength,
                    float l1, Buffer path) {
  const i64 count = weight.size;
  float *w = weight.as<float>(count), *m = mean.as<float>(count), *v = square.as<float>(count);
  const float *g = grad.as<const float>(count), *omega = importance.as_optional<const float>(count);
  const float* anchors = omega ? anchor.as<const float>(count) : nullptr;
  float* work = path.as_optional<float>(count);
  const float size = rate / (1 - std::pow(beta1, step)), unbias = 1 / std::sqrt(1 - std::pow(beta2, step));
  const float fresh1 = 1 - beta1, fresh2 = 1 - beta2, stale2 = beta2;
  parallel_for(ceil_div(count, kLanes), kVectorsPerThread, [=](i64 begin, i64 end) {
    for (i64 i = begin * kLanes; i < end * kLanes; i += kLanes) {
      const i64 left = count - i;
      const Floats before = load(w + i, left), own = load(g + i, left), old_mean = load(m + i, left);
      Floats total = own + (before > 0 ? splat(l1) : before < 0 ? splat(-l1) : Floats{});
      if (omega) total += 2 * strength * load(omega + i, left) * (before - load(anchors + i, left));
      const Floats first = flushed(old_mean + (total - old_mean) * fresh1);
      const Floats second = flushed(load(v + i, left) * stale2 + total * total * fresh2);
      const Floats after = before - size * first / (square_root(second) * unbias + eps);
      store(m + i, first, left);
      store(v + i, second, left);
      store(w + i, after, left);
      if (work) store(work + i, load(work + i, left) - own * (after - before), left);
    }
  });
}

const Exports exports([](py::module_& module) { module.def("penalised_adam", penalised_adam, Kernel()); });

}  // namespace
}  // namespace sparsecl
