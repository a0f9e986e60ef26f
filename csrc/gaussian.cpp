// Gaussian weight samples and their divergence from a scale mixture. Backward draws the noise again.
#include <numeric>

#include "exponentials.h"
#include "exported.h"
#include "parallel.h"
#include "philox.h"

namespace sparsecl {
namespace {

constexpr i64 kGroupsPerThread = 8;
constexpr float kLn2 = .693147181f, kPi = 3.14159265f;
constexpr float kLowestExponent = -120;  // sigma stops at 2^-120, a normal float; its logarithm goes on

SPARSECL_INLINE Floats magnitude(Floats v) { return (Floats)((Words)v & 0x7fffffff); }

// Box-Muller, as sparsecl_kernels/runtime/philox.py defines it. Half the angle needs no range reduction.
SPARSECL_INLINE void normal_group(uint64_t seed, i64 group, float (&noise)[kNoiseGroup]) {
  alignas(64) uint32_t words[kNoiseGroup];
  random_group(seed, group, words);
  for (i64 pair = 0; pair < kNoiseGroup; pair += 2 * kNoiseRun)
    for (i64 i = pair; i < pair + kNoiseRun; i += kLanes) {
      const Floats radius = square_root(log2_ratio(splat(1.f), to_uniform(load(words + i))) * (2 * kLn2));
      const Floats h = (to_uniform(load(words + i + kNoiseRun)) - .5f) * kPi, q = h * h;
      const Floats odd = (q * (-1 / 39916800.f) + 1 / 362880.f) * q - 1 / 5040.f;
      const Floats even = ((q * (1 / 479001600.f) - 1 / 3628800.f) * q + 1 / 40320.f) * q - 1 / 720.f;
      const Floats sine = (((odd * q + 1 / 120.f) * q - 1 / 6.f) * q + 1.f) * h;
      const Floats cosine = ((even * q + 1 / 24.f) * q - .5f) * q + 1.f;
      const Floats chord = 2.f * radius * sine;
      store(noise + i, radius - chord * sine);
      store(noise + i + kNoiseRun, chord * cosine);
    }
}

// A group's noise and sigma, and sigma's slope in rho. Apart from its uses, each loop is a short chain of
// dependent instructions, so several turns overlap.
template <bool kSlope>
struct Group {
  alignas(64) float noise[kNoiseGroup], sigma[kNoiseGroup], slope[kNoiseGroup];
  i64 first, size;

  template <class T>
  SPARSECL_INLINE Group(uint64_t seed, i64 group, const T* rho, i64 count)
      : first(group * kNoiseGroup), size(std::min(kNoiseGroup, count - first)) {
    normal_group(seed, group, noise);
    for (i64 i = 0; i < size; i += kLanes) {
      // log(1 + e) is 2 atanh(e / (2 + e)), whose series loses nothing where e is small.
      const Floats raw = load(rho + first + i, size - i);
      const Floats e = exp2(maximum(splat(kLowestExponent), magnitude(raw) * -kLog2E));
      const Floats s = e / (2.f + e), q = s * s;
      const Floats tail = ((q * (2 / 13.f) + 2 / 11.f) * q + 2 / 9.f) * q + 2 / 7.f;
      store(sigma + i, maximum(Floats{}, raw) + s * (((tail * q + 2 / 5.f) * q + 2 / 3.f) * q + 2.f));
      if constexpr (kSlope) store(slope + i, (raw > 0 ? splat(1.f) : e) / (1.f + e));
    }
  }
};

// The prior's two components. Each has the log density `offset - precision * w^2 / 2`.
struct Mixture {
  float first_offset = 0, first_precision = 0, second_offset = 0, second_precision = 0;
};

// From no numbers, where the divergence is not wanted, or from all four.
Mixture mixture_from(const std::vector<float>& numbers) {
  require(numbers.empty() || numbers.size() == 4, "a mixture is four numbers");
  return numbers.empty() ? Mixture{} : Mixture{numbers[0], numbers[1], numbers[2], numbers[3]};
}

struct Components {
  Floats first, second, odds;  // the last for the lesser one

  SPARSECL_INLINE Components(const Mixture& prior, Floats weight) {
    const Floats half_square = .5f * weight * weight;
    first = prior.first_offset - prior.first_precision * half_square;
    second = prior.second_offset - prior.second_precision * half_square;
    odds = exp2(magnitude(first - second) * -kLog2E);
  }
};

double gaussian_sample(Buffer mu, Buffer rho, Buffer seed, const std::vector<float>& mixture, Buffer out) {
  return with_float_type(mu, [&](auto element) {
    using T = decltype(element);
    const i64 count = mu.size, groups = ceil_div(count, kNoiseGroup),
              parts = part_count(groups, kGroupsPerThread);
    const T *mean = mu.as<const T>(count), *raw = rho.as<const T>(count);
    const uint64_t key = *seed.as<const uint64_t>(1);
    T* y = out.as<T>(count);
    const bool diverges = !mixture.empty();
    std::vector<double> totals(parts);
    parallel_parts(parts, [=, &totals](i64 part) {
      const Mixture prior = mixture_from(mixture);
      double total = 0;
      for (i64 index = groups * part / parts; index < groups * (part + 1) / parts; index++) {
        const Group<false> group(key, index, raw, count);
        Floats sum = {};
        for (i64 i = 0; i < group.size; i += kLanes) {
          const i64 at = group.first + i, left = group.size - i;
          const Floats noise = load(group.noise + i), sigma = load(group.sigma + i);
          const Floats weight = load(mean + at, left) + sigma * noise;
          store(y + at, weight, left);
          if (!diverges) continue;
          const Components each(prior, weight);
          const Floats below = minimum(Floats{}, load(raw + at, left) * kLog2E - kLowestExponent);
          const Floats logs = (log2_ratio(sigma * (1.f + each.odds), splat(1.f)) + below) * kLn2;
          sum -= select(first_lanes(left), logs + .5f * noise * noise + maximum(each.first, each.second),
                        Floats{});
        }
        total += sum_lanes(sum);
      }
      totals[part] = total;
    });
    return std::accumulate(totals.begin(), totals.end(), 0.0);
  });
}

void gaussian_sample_backward(Buffer grad, Buffer grad_divergence, Buffer mu, Buffer rho, Buffer seed,
                              const std::vector<float>& mixture, Buffer grad_mu, Buffer grad_rho) {
  with_float_type(mu, [&](auto element) {
    using T = decltype(element);
    const i64 count = mu.size;
    const T *g = grad.as<const T>(count), *mean = mu.as<const T>(count), *raw = rho.as<const T>(count);
    const uint64_t key = *seed.as<const uint64_t>(1);
    const bool diverges = !mixture.empty() && grad_divergence.present;
    const float scale = diverges ? *grad_divergence.as<const float>(1) : 0;
    T *to_mu = grad_mu.as<T>(count), *to_rho = grad_rho.as<T>(count);
    parallel_for(ceil_div(count, kNoiseGroup), kGroupsPerThread, [=](i64 begin, i64 end) {
      const Mixture prior = mixture_from(mixture);
      for (i64 index = begin; index < end; index++) {
        const Group<true> group(key, index, raw, count);
        for (i64 i = 0; i < group.size; i += kLanes) {
          const i64 at = group.first + i, left = group.size - i;
          const Floats noise = load(group.noise + i), sigma = load(group.sigma + i),
                       slope = load(group.slope + i);
          Floats incoming = load(g + at, left), from_entropy = {};
          if (diverges) {
            const Floats weight = load(mean + at, left) + sigma * noise;
            const Components each(prior, weight);
            const Floats precision = each.first > each.second
                                         ? prior.first_precision + each.odds * prior.second_precision
                                         : prior.second_precision + each.odds * prior.first_precision;
            incoming += scale * weight * precision / (1.f + each.odds);
            from_entropy = scale * (slope / sigma);
          }
          store(to_mu + at, incoming, left);
          store(to_rho + at, incoming * noise * slope - from_entropy, left);
        }
      }
    });
  });
}

const Exported exported[] = {
    {"gaussian_sample", gaussian_sample},
    {"gaussian_sample_backward", gaussian_sample_backward},
};

}  // namespace
}  // namespace sparsecl
