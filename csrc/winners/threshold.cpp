// The entries of a matrix that pass their column's threshold. A first pass marks and counts them, so that
// the caller can make room for the second.
#include <numeric>

#include "exported.h"
#include "parallel.h"
#include "simd.h"

namespace sparsecl::winners {
namespace {

constexpr i64 kScoresPerThread = 1 << 16, kEntriesPerThread = 1 << 15;

// The bits of those among `left` scores, or a word's worth, that are NaN or above their thresholds.
template <class T>
SPARSECL_INLINE uint32_t passing_word(const T* scores, const float* thresholds, i64 left, Words kept_bits) {
  uint32_t failing = 0;
  for (int i = 0; i < kWordBits && i < left; i += kLanes)
    failing |=
        to_bits((Floats)((Words)load(scores + i, left - i) & kept_bits) <= load(thresholds + i, left - i))
        << i;
  return ~failing & uint32_t((uint64_t(1) << left) - 1);
}

// Sets a bit of `marks`, `(rows, words)`, for each entry that passes, and `starts[r]` to the number that pass
// before row r. Returns how many pass in all.
i64 mark_passing(Buffer scores, Buffer thresholds, i64 rows, i64 columns, bool magnitude, Buffer marks,
                 Buffer starts) {
  const i64 words = ceil_div(columns, kWordBits), whole = columns / kWordBits;
  const float* limits = thresholds.as<const float>(columns);
  uint32_t* bits = marks.as<uint32_t>(rows * words);
  i64* start = starts.as<i64>(rows + 1);
  const Words kept_bits = splat(magnitude ? 0x7fffffffu : 0xffffffffu);
  with_float_type(scores, [&](auto element) {
    using T = decltype(element);
    const T* all = scores.as<const T>(rows * columns);
    parallel_for(rows, kScoresPerThread / (columns + 1), [=](i64 begin, i64 end) {
      for (i64 r = begin; r < end; r++) {
        i64 count = 0;
        const auto mark = [&](i64 word, i64 left) __attribute__((always_inline)) {
          const i64 c = word * kWordBits;
          bits[r * words + word] = passing_word(all + r * columns + c, limits + c, left, kept_bits);
          count += __builtin_popcount(bits[r * words + word]);
        };
        for (i64 word = 0; word < whole; word++) mark(word, kWordBits);
        if (whole < words) mark(whole, columns % kWordBits);
        start[r + 1] = count;
      }
    });
  });
  start[0] = 0;
  std::partial_sum(start, start + rows + 1, start);
  return start[rows];
}

// Calls `one(entry, row, column)` for the marked entries, or `several(entry, row, column, bits)` for those in
// a vector of columns. That one may write a whole vector of entries.
template <class One, class Several>
void for_each_marked(const Buffer& marks, const i64* start, i64 rows, i64 columns, One one, Several several) {
  const i64 words = ceil_div(columns, kWordBits);
  const uint32_t* bits = marks.as<const uint32_t>(rows * words);
  const i64 work = rows * (words + 8) + start[rows];
  parallel_for(rows, rows * kEntriesPerThread / (work + 1), [=](i64 begin, i64 end) {
    const i64 last = start[end];
    for (i64 r = begin, entry = start[begin]; r < end; r++) {
      const bool is_crowded = 12 * (start[r + 1] - entry) > columns && start[r + 1] + kLanes <= last;
      for (i64 c = 0; c < columns; c += is_crowded ? kLanes : kWordBits)
        if (is_crowded) {
          const LaneBits some = lane_bits(bits + r * words, c);
          several(entry, r, c, some);
          entry += __builtin_popcount(some);
        } else {
          for (uint32_t left = bits[r * words + c / kWordBits]; left; left &= left - 1)
            one(entry++, r, c + __builtin_ctz(left));
        }
    }
  });
}

// The numbers of the lanes in `bits`, counted from `first`.
SPARSECL_INLINE void store_lanes(i64* to, LaneBits bits, i64 first) {
  using Longs = i64 __attribute__((vector_size(8 * kLanes)));
  const Longs numbers = __builtin_convertvector(compress(bits, kLane), Longs) + first;
  std::memcpy(to, &numbers, sizeof numbers);
}

// Lists the marked entries' flat positions, in ascending order.
void list_marked(Buffer marks, Buffer starts, i64 rows, i64 columns, Buffer positions) {
  const i64* start = starts.as<const i64>(rows + 1);
  i64* out = positions.as<i64>(start[rows]);
  for_each_marked(
      marks, start, rows, columns, [=](i64 entry, i64 r, i64 c) { out[entry] = r * columns + c; },
      [=](i64 entry, i64 r, i64 c, LaneBits bits) { store_lanes(out + entry, bits, r * columns + c); });
}

// Lists them as ragged winners.
void take_marked(Buffer scores, Buffer marks, Buffer starts, i64 rows, i64 columns, Buffer values,
                 Buffer indices, Buffer lengths) {
  const i64* start = starts.as<const i64>(rows + 1);
  i64 *index = indices.as<i64>(start[rows]), *length = lengths.as<i64>(rows);
  for (i64 r = 0; r < rows; r++) length[r] = start[r + 1] - start[r];
  with_float_type(scores, [&](auto element) {
    using T = decltype(element);
    const T* all = scores.as<const T>(rows * columns);
    T* value = values.as<T>(start[rows]);
    for_each_marked(
        marks, start, rows, columns,
        [=](i64 entry, i64 r, i64 c) { value[entry] = all[r * columns + c], index[entry] = c; },
        [=](i64 entry, i64 r, i64 c, LaneBits bits) {
          store(value + entry, compress(bits, load(all + r * columns + c, (rows - r) * columns - c)));
          store_lanes(index + entry, bits, c);
        });
  });
}

const Exported exported[] = {
    {"mark_passing", mark_passing},
    {"list_marked", list_marked},
    {"take_marked", take_marked},
};

}  // namespace
}  // namespace sparsecl::winners
