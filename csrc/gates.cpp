// Hard-concrete gates and their expected L0 norm. Noise is regenerated from the seed, never stored.
#include <numeric>

#include "exponentials.h"
#include "exported.h"
#include "parallel.h"
#include "philox.h"

namespace sparsecl {
namespace {

constexpr i64 kGroupsPerThread = 16;

struct Gates {
  const uint64_t* seed;  // null for test-time gates
  float sharpness, low, span;

  // Calls `visit(index, elements left, gate, slope)` on each vector of gates.
  template <class T, class Visit>
  void for_each(const T* log_alpha, i64 count, Visit visit) const {
    parallel_for(ceil_div(count, kNoiseGroup), kGroupsPerThread, [&](i64 begin, i64 end) {
      const Gates self = *this;  // a local copy stays in registers across the stores
      for (i64 group = begin; group < end; group++) {
        const i64 first = group * kNoiseGroup, size = std::min(kNoiseGroup, count - first);
        alignas(64) float noise[kNoiseGroup];
        self.logistic_noise(group, size, noise);
        for (i64 i = 0; i < size; i += kLanes) {
          const Floats logit = load(log_alpha + first + i, size - i) * kLog2E + load(noise + i);
          const Floats against = exp2(logit * -self.sharpness), open = 1.f / (1.f + against);
          const Floats stretched = open * self.span + self.low;
          const Floats gate = minimum(splat(1.f), maximum(Floats{}, stretched));
          const Floats slope = open * against * open * (self.span * self.sharpness);
          visit(first + i, size - i, gate, gate * (1.f - gate) == 0 ? Floats{} : slope);
        }
      }
    });
  }

  // In base 2.
  SPARSECL_INLINE void logistic_noise(i64 group, i64 size, float (&noise)[kNoiseGroup]) const {
    if (!seed) return void(std::fill_n(noise, kNoiseGroup, 0.f));
    alignas(64) uint32_t words[kNoiseGroup];
    random_group(*seed, group, words);
    for (i64 i = 0; i < size; i += kLanes) {
      const Floats u = to_uniform(load(words + i));
      store(noise + i, log2_ratio(u, 1.f - u));
    }
  }
};

Gates make_gates(Buffer seed, double temperature, double low, double high) {
  return {seed.as_optional<const uint64_t>(1), float(1 / temperature), float(low), float(high - low)};
}

void hard_concrete(Buffer log_alpha, Buffer weight, Buffer seed, double temperature, double low, double high,
                   Buffer out) {
  with_float_type(log_alpha, [&](auto element) {
    using T = decltype(element);
    const i64 count = log_alpha.size;
    const T* w = weight.as_optional<const T>(count);
    T* y = out.as<T>(count);
    make_gates(seed, temperature, low, high)
        .for_each(log_alpha.as<const T>(count), count, [=](i64 i, i64 left, Floats gate, Floats) {
          store(y + i, w ? gate * load(w + i, left) : gate, left);
        });
  });
}

// `grad` has one element when it is the same everywhere, as after a sum.
void hard_concrete_backward(Buffer grad, Buffer log_alpha, Buffer weight, Buffer seed, double temperature,
                            double low, double high, Buffer grad_log_alpha, Buffer grad_weight) {
  with_float_type(log_alpha, [&](auto element) {
    using T = decltype(element);
    const i64 count = log_alpha.size;
    const bool uniform = grad.size == 1;
    const T *g = grad.as<const T>(uniform ? 1 : count), *w = weight.as_optional<const T>(count);
    T *to_log_alpha = grad_log_alpha.as<T>(count), *to_weight = grad_weight.as_optional<T>(count);
    make_gates(seed, temperature, low, high)
        .for_each(log_alpha.as<const T>(count), count, [=](i64 i, i64 left, Floats gate, Floats slope) {
          const Floats incoming = uniform ? splat(to_float(*g)) : load(g + i, left);
          store(to_log_alpha + i, incoming * (w ? slope * load(w + i, left) : slope), left);
          if (to_weight) store(to_weight + i, incoming * gate, left);
        });
  });
}

SPARSECL_INLINE Floats odds_against(Floats log_alpha, float shift) {
  return exp2((log_alpha + shift) * -kLog2E);
}

double expected_l0(Buffer log_alpha, float shift) {
  return with_float_type(log_alpha, [&](auto element) {
    const i64 count = log_alpha.size, groups = ceil_div(count, kNoiseGroup);
    const auto* a = log_alpha.as<const decltype(element)>(count);
    const i64 parts = part_count(groups, 4 * kGroupsPerThread);
    std::vector<double> totals(parts);
    parallel_parts(parts, [&](i64 part) {
      double total = 0;
      for (i64 group = groups * part / parts; group < groups * (part + 1) / parts; group++) {
        Floats sum = {};
        for (i64 i = group * kNoiseGroup; i < std::min(count, (group + 1) * kNoiseGroup); i += kLanes) {
          const Floats open = 1.f / (1.f + odds_against(load(a + i, count - i), shift));
          sum += select(first_lanes(count - i), open, Floats{});
        }
        total += sum_lanes(sum);
      }
      totals[part] = total;
    });
    return std::accumulate(totals.begin(), totals.end(), 0.0);
  });
}

void expected_l0_backward(float grad, Buffer log_alpha, float shift, Buffer out) {
  with_float_type(log_alpha, [&](auto element) {
    using T = decltype(element);
    const i64 count = log_alpha.size;
    const T* a = log_alpha.as<const T>(count);
    T* y = out.as<T>(count);
    parallel_for(ceil_div(count, kNoiseGroup), 4 * kGroupsPerThread, [=](i64 begin, i64 end) {
      for (i64 i = begin * kNoiseGroup; i < std::min(count, end * kNoiseGroup); i += kLanes) {
        const Floats against = odds_against(load(a + i, count - i), shift), open = 1.f / (1.f + against);
        store(y + i, open * against * open * grad, count - i);
      }
    });
  });
}

const Exported exported[] = {
    {"hard_concrete", hard_concrete},
    {"hard_concrete_backward", hard_concrete_backward},
    {"expected_l0", expected_l0},
    {"expected_l0_backward", expected_l0_backward},
};

}  // namespace
}  // namespace sparsecl
