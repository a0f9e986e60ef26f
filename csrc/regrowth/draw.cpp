// Random absent entries. sparsecl_kernels/ops/regrowth/shuffle.py defines the draw.
#include "exported.h"
#include "simd.h"
#include "sparse/csr.h"

namespace sparsecl::regrowth {
namespace {

using namespace sparse;

constexpr i64 kDrawsPerThread = 1 << 10;

SPARSECL_INLINE Words mixed(Words v) {
  v = (v ^ v >> 16) * 0x21f0aaad;
  v = (v ^ v >> 15) * 0x735a2d97;
  return v ^ v >> 15;
}

struct Shuffle {
  const i64* keys;
  i64 rounds, count;
  int low_bits, high_bits;

  // The images of `live` numbers from `first` on.
  SPARSECL_INLINE void apply(i64 first, i64 live, i64 (&images)[kLanes]) const {
    const uint32_t low_mask = (1u << low_bits) - 1, high_mask = (1u << high_bits) - 1;
    Words low, high;
    for (int i = 0; i < kLanes; i++) low[i] = (first + i) & low_mask, high[i] = (first + i) >> low_bits;
    for (LaneBits walking = first_lanes(live); walking;) {
      Words a = low, b = high;
      for (i64 round = 0; round < rounds; round += 2) {
        a ^= mixed(b ^ uint32_t(keys[round])) & low_mask;
        b ^= mixed(a ^ uint32_t(keys[round + 1])) & high_mask;
      }
      low = select(walking, a, low), high = select(walking, b, high);
      const uint32_t last_low = (count - 1) & low_mask, last_high = (count - 1) >> low_bits;
      walking &= to_bits((high > last_high) | ((high == last_high) & (low > last_low)));
    }
    for (int i = 0; i < kLanes; i++) images[i] = i64(high[i]) << low_bits | low[i];
  }
};

// Each lane's last index below `length` that `holds(lane, index)`, which index 0 is taken to do. The binary
// searches advance together, so that their cache misses overlap.
template <class Holds>
SPARSECL_INLINE void last_holding(i64 length, i64 (&found)[kLanes], Holds holds) {
  std::fill_n(found, kLanes, 0);
  for (i64 half; (half = length / 2); length -= half)
    for (int i = 0; i < kLanes; i++) found[i] += half * holds(i, found[i] + half);
}

void random_absent(Buffer keys, Buffer crow, Buffer col, i64 columns, int low_bits, int high_bits, i64 k,
                   Buffer out) {
  const Csr csr(crow, col, columns);
  const i64 absent = csr.rows * columns - csr.nnz;
  require(0 <= k && k <= absent, "k must be at most the number of absent entries");
  require(keys.size % 2 == 0 && 0 < low_bits && low_bits <= high_bits && high_bits < 32 &&
              absent <= i64(1) << (low_bits + high_bits),
          "the shuffle must have pairs of keys, and bits for every absent entry");
  csr.for_each_row(1, [&](i64, Range entries, const auto* col) { csr.check_row(entries, col); });
  const Shuffle shuffle{keys.as<const i64>(keys.size), keys.size, absent, low_bits, high_bits};
  i64* indices = out.as<i64>(2 * k);
  parallel_for(ceil_div(k, kLanes), kDrawsPerThread / kLanes, [&](i64 begin, i64 end) {
    for (i64 first = begin * kLanes; first < end * kLanes; first += kLanes) {
      i64 rank[kLanes], row[kLanes], before[kLanes], longest = 0;
      Range entries[kLanes];
      shuffle.apply(first, k - first, rank);
      last_holding(csr.rows, row,
                   [&](int i, i64 r) { return r * columns - csr.entries(r).begin <= rank[i]; });
      for (int i = 0; i < kLanes; i++) {
        entries[i] = csr.entries(row[i]);
        rank[i] -= row[i] * columns - entries[i].begin;
        longest = std::max(longest, entries[i].size());
      }
      // Entry n of a row has `col - n` absent ones to its left.
      csr.with_columns([&](const auto* col) {
        last_holding(longest + 1, before, [&](int i, i64 n) {
          const i64 e = entries[i].begin + n - 1;
          return (e < entries[i].end) & (col[std::min(e, csr.nnz - 1)] - (n - 1) <= rank[i]);
        });
      });
      for (i64 i = 0; i < std::min<i64>(kLanes, k - first); i++)
        indices[first + i] = row[i], indices[k + first + i] = rank[i] + before[i];
    }
  });
}

const Exported exported{"random_absent", random_absent};

}  // namespace
}  // namespace sparsecl::regrowth
