// The k largest of n, for many contests. This is the header for other kernels that select.
#pragma once

#include <optional>

#include "columns.h"
#include "parallel.h"
#include "row.h"

namespace sparsecl::selection {

// One thread's scratch memory and choice of method, for n below 2^31 and 0 <= k <= n.
class Selector {
 public:
  Selector(i64 n, i64 k) : n_(n), k_(k) {}

  // How many rows are best handed to `mark_rows` at a time.
  i64 rows_together() const { return !winners_are_rare() && network_pays(kLanes, false) ? kLanes : 1; }

  // Marks up to kLanes rows in `words`, `word_count(n)` a row.
  // `write(row, begin, count, keys)` writes some of a row's keys, and may spill up to a vector past them.
  template <class Write>
  void mark_rows(i64 rows, Write&& write, uint32_t* words) {
    if (winners_are_rare()) {
      for (i64 row = 0; row < rows; row++)
        mark_rare([&](i64 begin, i64 count, Key* keys) { write(row, begin, count, keys); },
                  words + row * words_);
      return;
    }
    if (!network_pays(rows, false)) {
      for (i64 row = 0; row < rows; row++) {
        write(row, 0, n_, row_keys(1));
        mark_padded(row_keys(1), words + row * words_);
      }
      return;
    }
    Key* keys = row_keys(kLanes);
    for (i64 row = 0; row < rows; row++) write(row, 0, n_, keys + row * stride_);
    Ints* columns = column_keys();
    for (i64 j = 0; j < n_; j += kLanes) transpose_keys(keys + j, stride_, (Key*)(columns + j), kLanes);
    mark_columns(columns, n_, k_, lane_words_.data());
    for (i64 w = 0; w < words_; w++)
      for (i64 row = 0; row < rows; row++) words[row * words_ + w] = lane_words_[w][row];
  }

  // Marks up to kLanes contests that lie side by side. `keys_at(j)` gives their keys at position j, and word
  // w of each goes to `words[w * stride + lane]`.
  template <class KeysAt>
  void mark_lanes(i64 lanes, KeysAt&& keys_at, uint32_t* words, i64 stride) {
    if (network_pays(lanes, true)) {
      Ints* columns = column_keys();
      for (i64 j = 0; j < n_; j++) columns[j] = keys_at(j);
      mark_columns(columns, n_, k_, lane_words_.data());
      for (i64 w = 0; w < words_; w++) store(words + w * stride, lane_words_[w], lanes);
      return;
    }
    Key* keys = row_keys(lanes);
    for (i64 j = 0; j < n_; j += kLanes) {
      Ints square[kLanes];
      for (int i = 0; i < kLanes; i++) square[i] = keys_at(std::min(j + i, n_ - 1));
      transpose(square);
      for (i64 lane = 0; lane < lanes; lane++) store(keys + lane * stride_ + j, square[lane]);
    }
    uint32_t* marked = (uint32_t*)lane_words_.data();
    for (i64 lane = 0; lane < lanes; lane++) {
      mark_padded(keys + lane * stride_, marked);
      for (i64 w = 0; w < words_; w++) words[w * stride + lane] = marked[w];
    }
  }

 private:
  bool winners_are_rare() const { return k_ > 0 && 3 * k_ + 12 <= words_; }

  // Every winner lies in one of the k words whose largest keys rank highest, so only those are searched.
  template <class Write>
  void mark_rare(Write write, uint32_t* words) {
    constexpr i64 kChunk = kLanes * kWordBits;
    Key *maxima = row_keys(1), *keys = maxima + key_room(words_), *work = work_.data();
    alignas(64) Key chunk[key_room(kChunk)];
    for (i64 first = 0; first < n_; first += kChunk) {
      if (first + kChunk <= n_) {
        write(first, kChunk, chunk);
      } else {
        write(first, n_ - first, chunk);
        pad_keys(chunk, n_ - first);
      }
      store(maxima + first / kWordBits, word_maxima(chunk));
    }
    pad_keys(maxima, words_);
    const Key floor = kth_largest(maxima, words_, k_, work);
    mark_to(maxima, words_, k_, floor, words);
    chosen_.resize(k_);
    list_marked(words, words_, k_, chosen_.data());

    i64 count = 0;
    for (const i64 word : chosen_) {
      const i64 size = std::min<i64>(kWordBits, n_ - word * kWordBits);
      write(word * kWordBits, size, keys + count);
      count += size;
    }
    pad_keys(keys, count);
    const i64 reaching = sift(keys, count, {floor - 1, kAboveAll}, work).inside;
    uint32_t* marked = (uint32_t*)lane_words_.data();
    mark_to(keys, count, k_, kth_largest(work, reaching, k_, work + key_room(reaching)), marked);
    std::fill_n(words, words_, 0);
    for (i64 i = 0; i < k_; i++) words[chosen_[i]] = marked[i];
  }

  // Lane i is the largest key of word i.
  static SPARSECL_INLINE Ints word_maxima(const Key* keys) {
    Ints largest[kLanes];
#pragma GCC unroll 16
    for (int w = 0; w < kLanes; w++) {
      largest[w] = load(keys + w * kWordBits);
      for (int i = kLanes; i < kWordBits; i += kLanes)
        largest[w] = maximum(largest[w], load(keys + w * kWordBits + i));
    }
    return maximum_each(largest);
  }

  // Rough cycles: the network's grow with the square of its depth, and each row pays for mispredictions.
  bool network_pays(i64 contests, bool side_by_side) const {
    constexpr i64 kLongest = 1 << 14, kRowSetup = 400, kRowVector = 4, kTranspose = 3;
    const i64 depth = __builtin_ctzll(network_), padded = (n_ + network_ - 1) & -network_;
    const i64 network = padded * (3 + depth * depth / 3) + (side_by_side ? 0 : n_ * kTranspose);
    const i64 rows = contests * (kRowSetup + n_ / kLanes * kRowVector) + (side_by_side ? n_ * kTranspose : 0);
    return n_ <= kLongest && network < rows;
  }

  void mark_padded(Key* keys, uint32_t* words) {
    pad_keys(keys, n_);
    mark_row(keys, n_, k_, work_.data(), words);
  }

  Key* row_keys(i64 rows) { return grown(rows_, row_capacity_, rows * stride_); }
  Ints* column_keys() { return (Ints*)grown(columns_, column_capacity_, column_room(n_, k_) * kLanes); }

  static Key* grown(std::optional<Scratch<Key>>& memory, i64& capacity, i64 count) {
    if (count > capacity) memory.emplace(capacity = count);
    return memory->data();
  }

  const i64 n_, k_, words_ = word_count(n_), network_ = network_size(n_, k_);
  const i64 stride_ = key_room(n_) + 16;  // an odd number of cache lines, so that rows use different sets
  Scratch<Key> work_{work_room(n_)};
  Scratch<Words> lane_words_{words_};
  std::optional<Scratch<Key>> rows_, columns_;
  std::vector<i64> chosen_;
  i64 row_capacity_ = 0, column_capacity_ = 0;
};

}  // namespace sparsecl::selection
