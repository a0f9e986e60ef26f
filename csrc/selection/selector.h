// The k largest of n, for many segments.
#pragma once

#include <optional>

#include "block_maxima.h"

namespace sparsecl::selection {

// Scratch memory that is taken only by the methods that need it. Growing it loses its contents.
template <class T>
class Room {
 public:
  T* of(i64 count) {
    if (count > capacity_) memory_.emplace(capacity_ = count);
    return memory_->data();
  }

 private:
  std::optional<Scratch<T>> memory_;
  i64 capacity_ = -1;
};

// One thread's scratch memory and choice of method, for 0 <= k <= n and 0 < n.
class Selector {
 public:
  Selector(i64 n, i64 k);

  // How many rows are best handed to `mark_rows` at a time.
  i64 rows_together() const;

  // Marks up to kLanes rows that lie `stride` apart, or one that is as long as kLongRow.
  template <class T>
  void mark_rows(const T* x, i64 stride, i64 rows);

  // Their words, one row's after another's, until the next call. A vector past them may be read.
  const uint32_t* marked() const { return own_words(0); }

  // The ascending positions of their winners, k for each row.
  void list(i64 rows, i64* positions) const;

  // Whether segments that lie side by side are best marked as they lie, one a lane.
  bool suits_lanes(i64 lanes) const;

  // Where to put their keys, a vector for each competitor. Then `mark_lanes` gives a vector for each word.
  Ints* lane_keys();
  const Words* mark_lanes();

 private:
  enum End : uint8_t { kNeither, kFirst, kLast };

  template <class T>
  bool mark_sorted(const T* x, i64 n, i64 row);
  bool mark_end(i64 row, End end);
  template <bool kSkips, class T>
  i64 mark_by_maxima(const T* x, i64 stride, int* rows, i64 count);
  Floats find_floors(Key* maxima, i64 count, i64 rows);
  template <bool kSkips, class T>
  bool settle(Slicing<kSkips> slicing, const T* x, const Floats* peaks, Floats floor, i64 count,
              uint32_t* words);
  template <class T>
  void drop_surplus(const T* x, i64 count, uint32_t* words);
  template <class T>
  void mark_by_keys(const T* x, i64 stride, const int* rows, i64 count);

  uint32_t* own_words(i64 row) const { return &bits_[row * words_]; }

  const i64 n_, k_, words_;
  const Scratch<uint32_t> bits_;
  End ends_[kLanes] = {};  // which k bits a row's words still hold, from an earlier call
  Room<Key> keys_, work_;
  Room<Floats> peaks_;
  Room<Ints> columns_;
  Room<Words> spare_words_;
  Room<i64> positions_;
};

}  // namespace sparsecl::selection
