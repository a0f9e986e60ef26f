// Steps of Adam and SGD, with the gradients of the continual methods' penalties added in the same pass.
#include <cmath>

#include "exponentials.h"
#include "exported.h"
#include "parallel.h"
#include "simd.h"

namespace sparsecl {
namespace {

constexpr i64 kVectorsPerThread = 16384 / kLanes;

// The moments of a weight that gets no more gradient decay into subnormals, which many CPUs are slow on.
SPARSECL_INLINE Floats flushed(Floats v) { return ((Words)v & 0x7f800000) == 0 ? Floats{} : v; }

// As in ops/penalties.py.
struct Penalty {
  Buffer importance, anchor;
  float strength, l1;
  Buffer path;
};

// Takes `move(index, elements left, penalised gradient)` from each vector of weights.
template <class Move>
void descend(Buffer weight, Buffer grad, const Penalty& penalty, Move move) {
  const i64 count = weight.size;
  float *w = weight.as<float>(count), *path = penalty.path.as_optional<float>(count);
  const float *g = grad.as<const float>(count),
              *importance = penalty.importance.as_optional<const float>(count);
  const float* anchor = importance ? penalty.anchor.as<const float>(count) : nullptr;
  const float pull = 2 * penalty.strength, l1 = penalty.l1;
  parallel_for(ceil_div(count, kLanes), kVectorsPerThread, [=](i64 begin, i64 end) {
    for (i64 i = begin * kLanes; i < end * kLanes; i += kLanes) {
      const i64 left = count - i;
      const Floats before = load(w + i, left), own = load(g + i, left);
      Floats total = own + (before > 0 ? splat(l1) : before < 0 ? splat(-l1) : Floats{});
      if (importance) total += pull * load(importance + i, left) * (before - load(anchor + i, left));
      const Floats after = before - move(i, left, total);
      store(w + i, after, left);
      if (path) store(path + i, load(path + i, left) - own * (after - before), left);
    }
  });
}

void penalised_adam(Buffer weight, Buffer grad, Buffer importance, Buffer anchor, float strength, float l1,
                    Buffer path, Buffer mean, Buffer square, double step, double rate, double beta1,
                    double beta2, float eps) {
  float *m = mean.as<float>(weight.size), *v = square.as<float>(weight.size);
  const float size = rate / (1 - std::pow(beta1, step)), unbias = 1 / std::sqrt(1 - std::pow(beta2, step));
  const float fresh1 = 1 - beta1, fresh2 = 1 - beta2, stale2 = beta2;
  descend(weight, grad, {importance, anchor, strength, l1, path}, [=](i64 i, i64 left, Floats total) {
    const Floats old = load(m + i, left), first = flushed(old + (total - old) * fresh1);
    const Floats second = flushed(load(v + i, left) * stale2 + total * total * fresh2);
    store(m + i, first, left);
    store(v + i, second, left);
    return size * first / (square_root(second) * unbias + eps);
  });
}

void penalised_sgd(Buffer weight, Buffer grad, Buffer importance, Buffer anchor, float strength, float l1,
                   Buffer path, Buffer velocity, float rate, float momentum) {
  float* v = velocity.as<float>(weight.size);
  descend(weight, grad, {importance, anchor, strength, l1, path}, [=](i64 i, i64 left, Floats total) {
    const Floats speed = flushed(load(v + i, left) * momentum + total);
    store(v + i, speed, left);
    return rate * speed;
  });
}

const Exported exported[] = {
    {"penalised_adam", penalised_adam},
    {"penalised_sgd", penalised_sgd},
};

}  // namespace
}  // namespace sparsecl
