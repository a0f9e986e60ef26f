// One weight under each sample's own mask. A few rows of it are read once, and meet every sample while they
// are in cache. Inputs are the SIMD axis, so a mask's bits are the multiply-add's predicate.
#include <numeric>

#include "exported.h"
#include "parallel.h"
#include "sparse/registers.h"
#include "tables.h"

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
  swap_blocks<kLanes / 2>(a, c, kEachLane), swap_blocks<kLanes / 2>(b, d, kEachLane);
  a += c, b += d;
  swap_blocks<kLanes / 4>(a, b, kEachLane);
  a += b;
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

// `tasks` has one for each run of `run` samples. Those of one task go together, and lone ones are mixed.
std::vector<Group> grouped(const i64* tasks, i64 batch, i64 run) {
  const auto task_of = [=](i64 sample) { return tasks ? tasks[sample / run] : 0; };
  std::vector<i64> order(batch), lone;
  std::iota(order.begin(), order.end(), 0);
  if (tasks)
    std::stable_sort(order.begin(), order.end(), [&](i64 a, i64 b) { return task_of(a) < task_of(b); });
  std::vector<Group> groups;
  const auto add = [&](const i64* samples, int size, bool shared) {
    Group& group = groups.emplace_back(Group{size, shared, {}, {}});
    for (int n = 0; n < size; n++) group.samples[n] = samples[n], group.tasks[n] = task_of(samples[n]);
  };
  for (i64 begin = 0, end = 0; begin < batch; begin = end) {
    while (end < batch && task_of(order[end]) == task_of(order[begin])) end++;
    const i64 count = end - begin, parts = ceil_div(count, kMostShared);
    if (count == 1) lone.push_back(order[begin]);
    for (i64 part = 0; count > 1 && part < parts; part++)
      add(&order[begin + count * part / parts], count * (part + 1) / parts - count * part / parts, true);
  }
  size_t done = 0;
  for (; done + kMixed <= lone.size(); done += kMixed) add(&lone[done], kMixed, false);
  for (; done < lone.size(); done++) add(&lone[done], 1, true);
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
  const i64 size = ceil_div(inputs * outputs, kWordBits), runs = tasks.present ? tasks.size : 1;
  require(batch > 0 && runs > 0 && batch % runs == 0, "each task must have the same number of rows");
  const std::vector<Group> groups = grouped(tasks.as_optional<const i64>(runs), batch, batch / runs);
  for (const Group& group : groups)
    for (int n = 0; n < group.size; n++)
      if (group.tasks[n] < 0 || group.tasks[n] >= masks)
        throw std::out_of_range("tasks must be at least 0 and below " + std::to_string(masks) +
                                ", the number of masks; got " + std::to_string(group.tasks[n]));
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

const Exported exported{"multitask_product", multitask_product};

}  // namespace
}  // namespace sparsecl
