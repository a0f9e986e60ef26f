// A weighted sum of packed masks, and its transpose: the sum of some values under each mask.
#include "bit_tiles.h"
#include "exported.h"
#include "parallel.h"

namespace sparsecl {
namespace {

// Elements that go through all tasks together: a kilobyte of each mask, and sums or tables that stay cached.
constexpr i64 kSpan = 8192;
constexpr i64 kBitsPerThread = 1 << 19;
constexpr i64 kTasksAtOnce = kGroupsAtOnce * kTableBits;
// Too few to repay the tables in a sum under each mask, and in a weighted sum of the masks.
constexpr i64 kFewTasks = 32, kFewToMix = kLanes / 2;

struct Mixer {
  const uint32_t* stack;
  i64 tasks, size;
  const float* alpha;
  const Floats* tables;  // of alpha, a group of tasks each

  // Adds kTasksAtOnce tasks to a tile's sums. Lane i of `sums[b]` is bit b of word `word + i`.
  template <bool kWhole>
  SPARSECL_INLINE void add(i64 first_task, i64 word, Floats* sums) const {
    Words nibbles[kGroupsAtOnce][4] = {};
#pragma GCC unroll 4
    for (int group = 0; group < kGroupsAtOnce; group++) {
#pragma GCC unroll 4
      for (int i = 0; i < kTableBits; i++) {
        const i64 task = first_task + group * kTableBits + i;
        if (kWhole) __builtin_prefetch(stack + (task + kTasksAtOnce) * size + word, 0, 2);
        if (kWhole || task < tasks)
          nibbles[group][i] = load(stack + task * size + word, kWhole ? kLanes : size - word);
      }
      interleave(nibbles[group]);
    }
    Floats table[kGroupsAtOnce];
    std::copy_n(tables + first_task / kTableBits, kGroupsAtOnce, table);
    add_groups(nibbles, table, sums);
  }

  void mix_few(i64 first, i64 words, Floats* sums) const {
    constexpr int kPerWord = kWordBits / kLanes;
    for (i64 word = 0; word < words; word++) {
      Floats own[kPerWord] = {};
      for (i64 task = 0; task < tasks; task++) {
        const Words bits = splat(stack[task * size + first + word]);
        const Floats share = splat(alpha[task]);
#pragma GCC unroll 8
        for (int i = 0; i < kPerWord; i++) {
          const Words bit = 1u << (Words)(i * kLanes + kLane);
          own[i] += (Floats)((Ints)share & ((bits & bit) == bit));
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kPerWord; i++) sums[word * kPerWord + i] = own[i];
    }
  }

  // The weighted sum of the masks at `count` elements from `first` on, in order.
  void mix(i64 first, i64 count, float* mixed) const {
    const i64 tiles = ceil_div(count, kTileBits);
    Floats* const sums = reinterpret_cast<Floats*>(mixed);
    if (tasks <= kFewToMix) return mix_few(first / kWordBits, ceil_div(count, kWordBits), sums);
    std::fill_n(sums, tiles * kWordBits, Floats{});
    for (i64 task = 0; task < tasks; task += kTasksAtOnce)
      for (i64 tile = 0; tile < tiles; tile++) {
        const i64 word = first / kWordBits + tile * kLanes;
        if (task + 2 * kTasksAtOnce <= tasks && word + kLanes <= size)
          add<true>(task, word, sums + tile * kWordBits);
        else
          add<false>(task, word, sums + tile * kWordBits);
      }
    for (i64 tile = 0; tile < tiles; tile++) put_in_order(sums + tile * kWordBits);
  }
};

// Gives each thread an equal share of the elements, and calls `visit(part, first, count)` on its spans.
template <class Visit>
void for_each_span(i64 count, i64 parts, Visit visit) {
  const i64 tiles = ceil_div(count, kTileBits);
  parallel_parts(parts, [&](i64 part) {
    const i64 end = std::min(count, tiles * (part + 1) / parts * kTileBits);
    for (i64 first = tiles * part / parts * kTileBits; first < end; first += kSpan)
      visit(part, first, std::min(kSpan, end - first));
  });
}

i64 parts_for(i64 count, i64 tasks) { return part_count(count * (tasks + kTasksAtOnce), kBitsPerThread); }

void superpose(Buffer weight, Buffer stack, Buffer alpha, Buffer out) {
  const i64 count = weight.size, tasks = alpha.size, size = ceil_div(count, kWordBits);
  std::vector<float> padded(round_up(tasks, kTasksAtOnce));
  std::copy_n(alpha.as<const float>(tasks), tasks, padded.begin());
  const i64 groups = padded.size() / kTableBits;
  const Scratch<Floats> tables(groups);
  for (i64 group = 0; group < groups; group++) tables[group] = subset_sums(&padded[group * kTableBits]);
  const Mixer mixer{stack.as<const uint32_t>(tasks * size), tasks, size, padded.data(), tables.data()};

  with_float_type(weight, [&](auto element) {
    using T = decltype(element);
    const T* w = weight.as<const T>(count);
    T* y = out.as<T>(count);
    for_each_span(count, parts_for(count, tasks), [=](i64, i64 first, i64 length) {
      const Scratch<float> mixed(kSpan);
      mixer.mix(first, length, mixed.data());
      for (i64 i = 0; i < length; i += kLanes) {
        const Floats share = load(&mixed[i]), scaled = share * load(w + first + i, length - i);
        store(y + first + i, share == 0 ? Floats{} : scaled, length - i);
      }
    });
  });
}

// `terms` is padded with zeros to whole words.
float sum_under_one(const uint32_t* words, const Floats* terms, i64 count) {
  constexpr int kPerWord = kWordBits / kLanes;
  Floats sums[2][kPerWord] = {};
  const auto add = [&](Floats* to, i64 word) {
    for (int i = 0; i < kPerWord; i++)
      to[i] = select(words[word] >> i * kLanes, to[i] + terms[word * kPerWord + i], to[i]);
  };
  const i64 size = ceil_div(count, kWordBits);
  for (i64 word = 0; word + 1 < size; word += 2) add(sums[0], word), add(sums[1], word + 1);
  if (size % 2) add(sums[0], size - 1);
  Floats total = {};
  for (int i = 0; i < kPerWord; i++) total += sums[0][i] + sums[1][i];
  return sum_lanes(total);
}

void masked_sums(Buffer weight, Buffer grad, Buffer stack, Buffer out) {
  const i64 count = weight.size, tasks = out.size, size = ceil_div(count, kWordBits);
  const BitRows rows{stack.as<const uint32_t>(tasks * size), tasks * size, size * kWordBits};
  const i64 parts = parts_for(count, tasks), groups = ceil_div(tasks, kLanes);
  const Scratch<Floats> sums(parts * groups);
  std::fill_n(sums.data(), parts * groups, Floats{});

  with_float_type(weight, [&](auto element) {
    using T = decltype(element);
    const T *w = weight.as<const T>(count), *g = grad.as<const T>(count);
    for_each_span(count, parts, [&](i64 part, i64 first, i64 length) {
      const auto term = [=](i64 i, i64 left) {
        return load(w + first + i, left) * load(g + first + i, left);
      };
      const Scratch<Floats> work(table_count(kSpan));
      Floats* const own = sums.data() + part * groups;
      if (tasks < kFewTasks) {
        for (i64 i = 0; i < round_up(length, kWordBits); i += kLanes)
          work[i / kLanes] = i < length ? term(i, length - i) : Floats{};
        for (i64 task = 0; task < tasks; task++)
          own[task / kLanes][task % kLanes] +=
              sum_under_one(rows.words + task * size + first / kWordBits, work.data(), length);
      } else {
        build_tables(length, term, work.data());
        for (i64 group = 0; group < groups; group++)
          own[group] += sums_under(rows, group * kLanes, first, length, work.data());
      }
    });
  });

  float* totals = out.as<float>(tasks);
  for (i64 group = 0; group < groups; group++) {
    for (i64 part = 1; part < parts; part++) sums[group] += sums[part * groups + group];
    store(totals + group * kLanes, sums[group], tasks - group * kLanes);
  }
}

const Exported exported[] = {
    {"superpose", superpose},
    {"masked_sums", masked_sums},
};

}  // namespace
}  // namespace sparsecl
