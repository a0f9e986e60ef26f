// The entries of a matrix that pass their column's threshold. A first pass marks and counts them, so that
// the caller can make room for the second.
#include <numeric>

#include "exported.h"
#include "parallel.h"
#include "simd.h"

namespace sparsecl::winners {
namespace {

constexpr i64 kScoresPerThread = 1 << 16;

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

// Lists the marked entries' flat positions, in ascending order.
void list_marked(Buffer marks, Buffer starts, i64 rows, i64 columns, Buffer positions) {
  const i64 words = ceil_div(columns, kWordBits);
  const uint32_t* bits = marks.as<const uint32_t>(rows * words);
  const i64* start = starts.as<const i64>(rows + 1);
  i64* out = positions.as<i64>(start[rows]);
  parallel_for(rows, kScoresPerThread / (columns + 1), [=](i64 begin, i64 end) {
    i64* next = out + start[begin];
    for (i64 r = begin; r < end; r++)
      for (i64 word = 0; word < words; word++)
        for (uint32_t left = bits[r * words + word]; left; left &= left - 1)
          *next++ = r * columns + word * kWordBits + __builtin_ctz(left);
  });
}

const Exported exported[] = {
    {"mark_passing", mark_passing},
    {"list_marked", list_marked},
};

}  // namespace
}  // namespace sparsecl::winners
