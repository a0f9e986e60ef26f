// Products with rows of bits. Each lane follows one row, and one shuffle looks up the sum of the values that
// the row's next few bits select.
#pragma once

#include <algorithm>

#include "simd.h"

namespace sparsecl {

constexpr i64 kTileBits = kLanes * kWordBits;
constexpr int kTableBits = kLanes == 16 ? 4 : kLanes == 8 ? 3 : 2;
constexpr int kTablesPerWord = ceil_div(kWordBits, kTableBits);

// Lane i holds the sum of the values whose bits are set in i. A value that is not selected, even NaN, is not
// in the sum.
SPARSECL_INLINE Floats subset_sums(const float* values) {
  constexpr LaneBits kLanesWithBit[] = {0xaaaa, 0xcccc, 0xf0f0, 0xff00};
  Floats sums = select(kLanesWithBit[0], splat(values[0]), Floats{});
  for (int bit = 1; bit < kTableBits; bit++) sums = select(kLanesWithBit[bit], sums + values[bit], sums);
  return sums;
}

constexpr i64 table_count(i64 values) { return ceil_div(values, kWordBits) * kTablesPerWord; }

// The tables of `count` values, of which `vector_at(index, left)` gives a vector, padded with zeros.
template <class VectorAt>
SPARSECL_INLINE void build_tables(i64 count, VectorAt vector_at, Floats* tables) {
  for (i64 first = 0; first < count; first += kWordBits) {
    alignas(64) float values[kWordBits + kTableBits] = {};
    for (i64 i = 0; i < kWordBits && first + i < count; i += kLanes)
      store(values + i, vector_at(first + i, count - first - i));
    for (int table = 0; table < kTablesPerWord; table++) *tables++ = subset_sums(values + table * kTableBits);
  }
}

// The 32 bits from bit `shift` of `low` on.
SPARSECL_INLINE Words shifted(Words low, Words high, int shift) {
  return low >> shift | high << 1 << (31 - shift);
}

// Rows of bits that lie `stride` bits apart in `size` words.
struct BitRows {
  const uint32_t* words;
  i64 size, stride;

  // Lane i of `tile[w]` gets word w of row `first + i`, counted from `bit`. Past the end of a row come the
  // next one's bits, and past the last word zeros.
  SPARSECL_INLINE void load_tile(i64 first, i64 bit, Words (&tile)[kLanes]) const {
    const i64 start = first * stride + bit;
    if ((start + (kLanes - 1) * stride) / kWordBits + kLanes >= size) return load_last_tile(start, tile);
    Words rows[kLanes];
    if ((start | stride) % 8 == 0) {
      const char* bytes = reinterpret_cast<const char*>(words) + start / 8;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; i++) rows[i] = load_as<Words>(bytes + i * (stride / 8));
    } else {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; i++) {
        const uint64_t at = start + i * stride;
        rows[i] = shifted(load(words + at / kWordBits), load(words + at / kWordBits + 1), at % kWordBits);
      }
    }
    transpose(rows);
    std::copy_n(rows, kLanes, tile);
  }

  // The same for the tile's first `count` words alone. A few are sooner fetched one by one.
  SPARSECL_INLINE void load_words(i64 first, i64 bit, i64 count, Words (&tile)[kLanes]) const {
    const uint64_t start = first * stride + bit;
    if (count > kLanes / 4 || i64(start + (kLanes - 1) * stride) / kWordBits + count >= size)
      return load_tile(first, bit, tile);
    for (i64 word = 0; word < count; word++) {
      Words column;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; i++) {
        const uint64_t at = start + i * stride;
        column[i] = load_as<uint64_t>(words + at / kWordBits + word) >> at % kWordBits;
      }
      tile[word] = column;
    }
  }

  // A vector of words of one row, from `bit` on.
  SPARSECL_INLINE Words load_run(i64 row, i64 bit) const {
    const uint64_t at = row * stride + bit;
    if (i64(at / kWordBits) + kLanes >= size) return load_last_run(at);
    return shifted(load(words + at / kWordBits), load(words + at / kWordBits + 1), at % kWordBits);
  }

  // No prefetcher follows the jump from one group of rows to the next.
  SPARSECL_INLINE void prefetch(i64 row, i64 bit) const {
    __builtin_prefetch(words + std::min<i64>(uint64_t(row * stride + bit) / kWordBits, size), 0, 2);
  }

 private:
  __attribute__((noinline)) void load_last_tile(i64 start, Words (&tile)[kLanes]) const {
    for (int i = 0; i < kLanes; i++) tile[i] = load_last_run(start + i * stride);
    transpose(tile);
  }

  __attribute__((noinline)) Words load_last_run(uint64_t at) const {
    const auto from = [&](i64 word) { return word < size ? load(words + word, size - word) : Words{}; };
    return shifted(from(at / kWordBits), from(at / kWordBits + 1), at % kWordBits);
  }
};

// For each of kLanes rows from `first` on: the sum of the tabled values under its `count` bits from `bit` on.
SPARSECL_INLINE Floats sums_under(const BitRows& rows, i64 first, i64 bit, i64 count, const Floats* tables) {
  Floats sums[4] = {};
  for (i64 done = 0; done < count; done += kTileBits) {
    Words tile[kLanes];
    rows.load_tile(first, bit + done, tile);
    const int words = std::min<i64>(kLanes, ceil_div(count - done, kWordBits));
    for (int word = 0; word < words; word++, tables += kTablesPerWord) {
      rows.prefetch(first + kLanes + word, bit + done);
#pragma GCC unroll 16
      for (int table = 0; table < kTablesPerWord; table++)
        sums[table % 4] += permute(tables[table], (Ints)(tile[word] >> table * kTableBits));
    }
    for (int row = words; row < kLanes; row++) rows.prefetch(first + kLanes + row, bit + done);
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// `value` as the element type holds it.
template <class T>
float rounded(float value) {
  T stored[kLanes];
  store(stored, splat(value));
  return to_float(stored[0]);
}

}  // namespace sparsecl
