// The rows of a weight that a batch reads.
#include "exported.h"
#include "indices.h"
#include "parallel.h"

namespace sparsecl {
namespace {

constexpr i64 kIndicesPerThread = 1 << 14;

// Writes the distinct `indices`, ascending, to the front of `rows`, and where each index stands among them to
// `slots`. Returns how many there are.
i64 distinct_rows(Buffer indices, i64 units, Buffer rows, Buffer slots) {
  const i64 count = indices.size, words = ceil_div(std::max<i64>(units, 0), 64);
  const i64* index = checked_indices(indices, count, units);
  i64 *row = rows.as<i64>(count), *slot = slots.as<i64>(count), found = 0;
  const Scratch<uint64_t> seen(words);
  const Scratch<i64> earlier(words);
  std::fill_n(seen.data(), words, 0);
  for (i64 i = 0; i < count; i++) seen[uint64_t(index[i]) / 64] |= uint64_t(1) << index[i] % 64;
  for (i64 word = 0; word < words; word++) {
    earlier[word] = found;
    for (uint64_t bits = seen[word]; bits; bits &= bits - 1) row[found++] = word * 64 + __builtin_ctzll(bits);
  }
  parallel_for(count, kIndicesPerThread, [&](i64 begin, i64 end) {
    for (i64 i = begin; i < end; i++) {
      const uint64_t unit = index[i];
      slot[i] = earlier[unit / 64] + __builtin_popcountll(seen[unit / 64] << 1 << (63 - unit % 64));
    }
  });
  return found;
}

const Exported exported("distinct_rows", distinct_rows);

}  // namespace
}  // namespace sparsecl
