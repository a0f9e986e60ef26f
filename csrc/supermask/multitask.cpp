// One weight under each sample's own mask. A few rows of it are read once, and meet every sample while they
// are in cache. Inputs are the SIMD axis, so a mask's bits are the multiply-add's predicate.
#include "exported.h"
#include "parallel.h"
#include "sparse/registers.h"
#include "tables.h"
#include "tasks.h"

namespace sparsecl {
namespace {

using namespace sparse;

constexpr int kRows = 4;
// Samples whose sums fit in registers, under one mask and under a mask each.
constexpr int kMostShared = kRegisters >= 32 ? 6 : 3, kMixed = kRegisters / 8;
constexpr i64 kBlockBytes = 1 << 19;  // of samples that stay in the L2 cache while the weight goes by
constexpr i64 kVectorsPerThread = 1 << 13;

#ifndef __AVX512F__
constexpr auto kLaneMasks = [] {
  std::array<std::array<int32_t, kLanes>, 1 << kLanes> masks{};
  for (int bits = 0; bits < 1 << kLanes; bits++)
    for (int lane = 0; lane < kLanes; lane++) masks[bits][lane] = -(bits >> lane & 1);
  return masks;
}();
#endif

SPARSECL_INLINE Floats kept(LaneBits bits, Floats w) {
#ifdef __AVX512F__
  return _mm512_maskz_mov_ps(bits, w);
#else
  return (Floats)((Ints)w & load(kLaneMasks[bits].data()));
#endif
}

SPARSECL_INLINE void add_kept(Floats& sum, LaneBits bits, Floats w, Floats x) {
#ifdef __AVX512F__
  sum = _mm512_mask3_fmadd_ps(w, x, sum, bits);
#else
  sum += kept(bits, w) * x;
#endif
}

// The sum of each vector's lanes, in the first kRows lanes.
SPARSECL_INLINE Floats row_sums(Floats a, Floats b, Floats c, Floats d) {
  a = fold(a, b, c, d);
  if constexpr (kLanes >= 16) a += swap_lanes<2>(a, kEachLane);
  if constexpr (kLanes >= 8) a += swap_lanes<1>(a, kEachLane);
  return permute(a, kLane * (kLanes / 4));
}

// The samples of one call of the microkernel.
struct Group {
  int size;
  bool shared;
  i64 samples[kMostShared], tasks[kMostShared];
};

// The samples of one task go together, and lone ones are mixed.
std::vector<Group> grouped(const SamplesByTask& by_task) {
  std::vector<Group> groups;
  Group lone{0, false, {}, {}};
  const auto add = [&](Group& group, i64 place, i64 task) {
    group.samples[group.size] = by_task.sample(place), group.tasks[group.size++] = task;
  };
  for (const auto& [task, samples] : by_task.runs) {
    if (samples.size() == 1) {
      add(lone, samples.begin, task);
      if (lone.size == kMixed) groups.push_back(lone), lone.size = 0;
      continue;
    }
    for (i64 part = 0, parts = ceil_div(samples.size(), kMostShared); part < parts; part++) {
      Group& group = groups.emplace_back(Group{0, true, {}, {}});
      const Range mine = share(samples.size(), part, parts);
      for (i64 i = mine.begin; i < mine.end; i++) add(group, samples.begin + i, task);
    }
  }
  for (int n = 0; n < lone.size; n++) groups.push_back({1, true, {lone.samples[n]}, {lone.tasks[n]}});
  return groups;
}

template <class T>
struct Product {
  BitRows masks;
  const T *x, *weight, *bias;
  T* y;
  i64 inputs, outputs;

  static constexpr i64 kLine = 64 / sizeof(T);

  i64 vectors() const { return ceil_div(inputs, kLanes); }

  // Into the L2 cache. It may lie past the end.
  SPARSECL_INLINE void prefetch(i64 element) const {
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(weight) + element * sizeof(T)), 0, 2);
  }

  // Interleaves the samples a vector at a time, so that the microkernel reads one stream.
  void pack(const Group& group, Floats* to) const {
    for (i64 i = 0; i < inputs; i += kLanes)
      for (int n = 0; n < group.size; n++) *to++ = load(x + group.samples[n] * inputs + i, inputs - i);
  }

  // kRows outputs of a group. With each vector of inputs it prefetches `step` more weights from `ahead` on.
  template <int N, bool kShared>
  __attribute__((noinline)) void microkernel(const Group& group, const Floats* samples, i64 row, i64 ahead,
                                             i64 step) const {
    constexpr int kMasks = kShared ? 1 : N;
    Floats sums[N][kRows] = {};
    i64 starts[kRows];
    for (int r = 0; r < kRows; r++) starts[r] = std::min(row + r, outputs - 1) * inputs;
    for (i64 first = 0; first < inputs; first += kTileBits) {
      // Rows may start at any bit. Aligned copies also put them all at constant offsets from one register.
      Words bits[kMasks][kRows];
      for (int m = 0; m < kMasks; m++)
        for (int r = 0; r < kRows; r++) {
          bits[m][r] = masks.load_run(group.tasks[m], starts[r] + first);
          masks.prefetch(group.tasks[m], starts[r] + first + 2 * kRows * inputs);
        }
      const auto add = [&](i64 i, i64 left) SPARSECL_INLINE_LAMBDA {
        Floats input[N];
        unrolled<N>([&](auto n) SPARSECL_INLINE_LAMBDA { input[n] = in_register(*samples++); });
        fetch_ahead(weight, ahead);
        if constexpr (kShared &&
                      N < kMostShared - 1)  // so few samples wait on memory, and have slots to spare
          for (i64 more = kLine; more < step; more += kLine) prefetch(ahead + more);
        ahead += step;
        unrolled<kRows>([&](auto r) SPARSECL_INLINE_LAMBDA {
          Floats w = load(weight + starts[r] + first + i, left);
          w = in_register(kShared ? kept(lane_bits(&bits[0][r], i), w) : w);
          unrolled<N>([&](auto n) SPARSECL_INLINE_LAMBDA {
            if constexpr (kShared)
              sums[n][r] += w * input[n];
            else
              add_kept(sums[n][r], lane_bits(&bits[n][r], i), w, input[n]);
          });
        });
      };
      const i64 count = std::min(kTileBits, inputs - first);
      i64 i = 0;
      for (; i + kLanes <= count; i += kLanes) add(i, kLanes);
      if (i < count) add(i, count - i);
    }
    const i64 rows = std::min<i64>(kRows, outputs - row);
    const Floats shift = bias ? load(bias + row, rows) : Floats{};
    unrolled<N>([&](auto n) SPARSECL_INLINE_LAMBDA {
      const auto& s = sums[n];
      store(y + group.samples[n] * outputs + row, row_sums(s[0], s[1], s[2], s[3]) + shift, rows);
    });
  }

  // Rows from `begin` to `end`, for `count` groups. Between them, they prefetch the next rows.
  void multiply(const Group* groups, i64 count, const Floats* packed, i64 begin, i64 end) const {
    const i64 step = ceil_div(kRows * kLanes, count);
    for (i64 row = begin; row < end; row += kRows) {
      const Floats* samples = packed;
      for (i64 g = 0; g < count; samples += groups[g++].size * vectors()) {
        const i64 ahead = (row + kRows) * inputs + g * step * vectors();
        if (groups[g].shared)
          with_constant<kMostShared>(groups[g].size, [&](auto size) {
            microkernel<size(), true>(groups[g], samples, row, ahead, step);
          });
        else
          microkernel<kMixed, false>(groups[g], samples, row, ahead, step);
      }
    }
  }

  void run(const std::vector<Group>& groups, i64 batch) const {
    const i64 count = groups.size(), blocks = ceil_div(batch * (vectors() + 1) * sizeof(Floats), kBlockBytes);
    const i64 at_once = ceil_div(count, blocks),
              grain = kVectorsPerThread / (kRows * batch * (vectors() + 1));
    parallel_for(ceil_div(outputs, kRows), grain, [&](i64 begin, i64 end) {
      const Scratch<Floats> packed(at_once * kMostShared * vectors());
      for (i64 first = 0; first < count; first += at_once) {
        const i64 last = std::min(first + at_once, count);
        for (i64 g = first, at = 0; g < last; at += groups[g++].size * vectors())
          pack(groups[g], &packed[at]);
        multiply(&groups[first], last - first, packed.data(), begin * kRows, std::min(end * kRows, outputs));
      }
    });
  }
};

// Without `tasks`, every sample takes the first mask.
void multitask_product(Buffer x, Buffer weight, Buffer bias, Buffer stack, Buffer tasks, i64 batch,
                       i64 inputs, i64 outputs, i64 masks, Buffer out) {
  const i64 size = ceil_div(inputs * outputs, kWordBits);
  const std::vector<Group> groups = grouped(SamplesByTask(tasks, masks, batch));
  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    Product<T>{{stack.as<const uint32_t>(masks * size), masks * size, size * kWordBits},
               x.as<const T>(batch * inputs),
               weight.as<const T>(outputs * inputs),
               bias.as_optional<const T>(outputs),
               out.as<T>(batch * outputs),
               inputs,
               outputs}
        .run(groups, batch);
  });
}

i64 count_tasks(Buffer tasks, i64 masks) { return SamplesByTask(tasks, masks, tasks.size).runs.size(); }

const Exported exported[] = {{"multitask_product", multitask_product}, {"count_tasks", count_tasks}};

}  // namespace
}  // namespace sparsecl
