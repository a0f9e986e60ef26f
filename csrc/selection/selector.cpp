// Sorted rows and rows with few winners are settled by comparing their floats, at about the speed of reading
// them. Any other row is turned into keys.
#include "selector.h"

#include "columns.h"
#include "global.h"
#include "row.h"
#include "sorted.h"

namespace sparsecl::selection {
namespace {

// Rough cycles: the network's grow with the square of its depth, and each row pays for mispredictions.
bool network_pays(i64 n, i64 k, i64 segments, bool side_by_side) {
  constexpr i64 kLongest = 1 << 14, kRowSetup = 400, kRowVector = 4, kTranspose = 3;
  const i64 size = network_size(n, k), depth = __builtin_ctzll(size), padded = (n + size - 1) & -size;
  const i64 network = padded * (3 + depth * depth / 3) + (side_by_side ? 0 : n * kTranspose);
  const i64 rows = segments * (kRowSetup + n / kLanes * kRowVector) + (side_by_side ? n * kTranspose : 0);
  return n <= kLongest && network < rows;
}

void transpose_rows(const Key* rows, i64 n, Ints* columns) {
  for (i64 j = 0; j < n; j += kLanes) transpose_keys(rows + j, key_stride(n), (Key*)(columns + j), kLanes);
}

}  // namespace

Selector::Selector(i64 n, i64 k)
    : n_(n), k_(k), words_(word_count(n)), bits_((n < kLongRow ? kLanes : 1) * words_ + kLanes) {}

void Selector::list(i64 rows, i64* positions) const {
  const i64 k = k_, step = words_ * kWordBits;
  list_marked(marked(), rows * step, positions);
  for (i64 row = 1; row < rows; row++)
    for (i64 i = row * k; i < (row + 1) * k; i++) positions[i] -= row * step;
}

i64 Selector::rows_together() const {
  constexpr i64 kCached = 1 << 16;  // elements
  const bool uses_lanes = has_few_winners(n_, k_) || network_pays(n_, k_, kLanes, false);
  return uses_lanes && n_ * kLanes <= kCached ? kLanes : 1;
}

bool Selector::suits_lanes(i64 lanes) const { return network_pays(n_, k_, lanes, true); }

Ints* Selector::lane_keys() { return columns_.of(column_room(n_, k_)); }

const Words* Selector::mark_lanes() {
  Words* words = spare_words_.of(words_);
  mark_columns(lane_keys(), n_, k_, words);
  return words;
}

SPARSECL_INLINE bool Selector::mark_end(i64 row, End end) {
  if (std::exchange(ends_[row], end) == end) return true;
  std::fill_n(own_words(row), words_, 0);
  end == kFirst ? set_bits(own_words(row), 0, k_) : set_bits(own_words(row), n_ - k_, n_);
  return true;
}

// Fails unless the row is sorted, or its order does not matter.
template <class T>
SPARSECL_INLINE bool Selector::mark_sorted(const T* x, i64 n, i64 row) {
  if (k_ == 0 || k_ == n) return mark_end(row, kFirst);
  if (n <= kWordBits) return false;
  const Floats first = load(x), second = load(x + 1);
  if (!exceeding(second, first) && is_sorted<false>(x, n)) return mark_end(row, kFirst);
  if (exceeding(first, second) || !is_sorted<true>(x, n)) return false;
  if (to_float(x[n - k_ - 1]) < to_float(x[n - k_])) return mark_end(row, kLast);
  ends_[row] = kNeither;
  return mark_rising_with_ties(x, n, k_, own_words(row)), true;
}

Floats Selector::find_floors(Key* maxima, i64 count, i64 rows) {
  Ints floors = {};
  if (network_pays(count, k_, rows, false) && rows > 1) {
    Ints* columns = columns_.of(column_room(count, k_));
    transpose_rows(maxima, count, columns);
    floors = find_thresholds(columns, count, k_);
  } else {
    for (i64 row = 0; row < rows; row++, maxima += key_stride(count)) {
      pad_keys(maxima, count);
      floors[row] = kth_largest(maxima, count, k_, work_.of(work_room(count)));
    }
  }
  return key_values(floors);
}

// Leaves the k best of the `count` elements that are marked.
template <class T>
void Selector::drop_surplus(const T* x, i64 count, uint32_t* words) {
  i64* positions = positions_.of(count);
  Key* keys = keys_.of(key_room(count));
  uint32_t* stays = (uint32_t*)spare_words_.of(word_count(count));
  list_marked(words, n_, positions);
  for (i64 i = 0; i < count; i++) keys[i] = __builtin_bit_cast(Key, to_float(x[positions[i]]));
  for (i64 i = 0; i < count; i += kLanes) store(keys + i, value_keys((Floats)load(keys + i)));
  pad_keys(keys, count);
  mark_row(keys, count, k_, work_.of(work_room(count)), stays);
  for (i64 w = 0, surplus = count - k_; surplus; w++)
    for (uint32_t lost = ~stays[w]; lost && surplus; lost &= lost - 1, surplus--) {
      const size_t position = positions[w * kWordBits + __builtin_ctz(lost)];
      words[position / kWordBits] ^= 1u << position % kWordBits;
    }
}

// For a row in which more than k elements reach the floor. Fails where too many exceed it.
template <bool kSkips, class T>
__attribute__((noinline)) bool Selector::settle(Slicing<kSkips> slicing, const T* x, const Floats* peaks,
                                                Floats floor, i64 count, uint32_t* words) {
  if (count > 2 * k_ + kWordBits) {
    count = slicing.template mark<true>(x, peaks, floor, words);
    if (count <= k_) return slicing.add_ties(x, floor, k_ - count, words), true;
    if (count > 2 * k_ + n_ / 8) return false;
  }
  return drop_surplus(x, count, words), true;
}

// Returns how many of the rows it failed in, and leaves those at the front.
template <bool kSkips, class T>
i64 Selector::mark_by_maxima(const T* x, i64 stride, int* rows, i64 count) {
  const Slicing<kSkips> slicing(n_, k_);
  const i64 maxima_stride = key_stride(slicing.groups * kLanes), slices = slicing.slices;
  Floats* peaks = peaks_.of(count * slices);
  Key* maxima = keys_.of((count > 1 ? kLanes : 1) * maxima_stride);
  for (i64 i = 0; i < count; i++) slicing.write_peaks(x + rows[i] * stride, peaks + i * slices);
  for (i64 i = 0; i < count; i++) slicing.write_maxima(peaks + i * slices, maxima + i * maxima_stride);
  float floors[kLanes];
  store(floors, find_floors(maxima, slicing.groups * kLanes, count));
  i64 reached[kLanes], failed = 0;
  LaneBits unsettled = 0;
  for (i64 i = 0; i < count; i++) {
    const T* row = x + rows[i] * stride;
    reached[i] = slicing.template mark<false>(row, peaks + i * slices, splat(floors[i]), own_words(rows[i]));
    unsettled |= LaneBits(reached[i] != k_) << i;
  }
  for (; unsettled; unsettled &= unsettled - 1) {
    const int i = __builtin_ctz(unsettled), row = rows[i];
    if (!settle(slicing, x + row * stride, peaks + i * slices, splat(floors[i]), reached[i], own_words(row)))
      rows[failed++] = row;
  }
  return failed;
}

template <class T>
void Selector::mark_by_keys(const T* x, i64 stride, const int* rows, i64 count) {
  const i64 n = n_;
  if (count > 1 && network_pays(n, k_, count, false)) {
    Key* keys = keys_.of(kLanes * key_stride(n));
    for (i64 i = 0; i < count; i++) write_keys(x + rows[i] * stride, n, keys + i * key_stride(n));
    transpose_rows(keys, n, lane_keys());
    const Words* lanes = mark_lanes();
    for (i64 w = 0; w < words_; w++)
      for (i64 i = 0; i < count; i++) own_words(rows[i])[w] = lanes[w][i];
    return;
  }
  for (i64 i = 0; i < count; i++) {
    const T* row = x + rows[i] * stride;
    if (rows_are_long(1, n)) {
      const auto write = [=](i64 begin, i64 size, Key* keys) { write_keys(row + begin, size, keys); };
      mark_globally({{n, write, own_words(rows[i])}}, k_);
    } else {
      Key* keys = keys_.of(key_room(n));
      write_keys(row, n, keys);
      pad_keys(keys, n);
      mark_row(keys, n, k_, work_.of(work_room(n)), own_words(rows[i]));
    }
  }
}

template <class T>
void Selector::mark_rows(const T* x, i64 stride, i64 rows) {
  // Sorted rows come together, so the search ends at the first that is not.
  int row = 0, open[kLanes], count = 0;
  for (const i64 n = n_; row < rows && mark_sorted(x + row * stride, n, row);) row++;
  for (; row < rows; row++) ends_[row] = kNeither, open[count++] = row;
  if (count && has_few_winners(n_, k_))
    count = skips_slices(n_, k_) ? mark_by_maxima<true>(x, stride, open, count)
                                 : mark_by_maxima<false>(x, stride, open, count);
  if (count) mark_by_keys(x, stride, open, count);
}

template void Selector::mark_rows(const float*, i64, i64);
template void Selector::mark_rows(const BFloat16*, i64, i64);
template void Selector::mark_rows(const Float16*, i64, i64);

}  // namespace sparsecl::selection
