// A pattern or a mask as rows of bits, for the kernels whose SIMD axis is the columns.
#pragma once

#include "csr.h"
#include "registers.h"

namespace sparsecl::sparse {

// Holds nothing of the caller's. Each row starts a new word, and spare bits are zero.
struct Bitmap {
  Bitmap(i64 rows, i64 columns)
      : rows(rows), columns(columns), stride(ceil_div(columns, 64)), words(rows * stride), offset(rows + 1) {}

  i64 nnz() const { return offset.back(); }
  i64 nbytes() const { return 8 * (words.size() + offset.size()); }
  const uint64_t* row_words(i64 row) const { return words.data() + row * stride; }

  // `column` is a multiple of 64.
  i64 entries_before(i64 row, i64 column) const {
    i64 count = offset[row];
    for (i64 word = 0; word < column / 64; word++) count += __builtin_popcountll(row_words(row)[word]);
    return count;
  }

  i64 rows, columns, stride;
  std::vector<uint64_t> words;
  std::vector<i64> offset;  // the entries before each row
};

SPARSECL_INLINE i64 count_lanes(LaneBits bits) {
  if constexpr (kLanes == 4) return 0x4332322132212110 >> 4 * bits & 7;  // the baseline has no instruction
  return __builtin_popcount(bits);
}

// Half-precision elements that are only moved, and so need no conversion.
enum class Raw16 : uint16_t {};

template <class T>
SPARSECL_INLINE auto load_elements(const T* from, i64 count) {
  if constexpr (std::is_same_v<T, Raw16>) {
    if (__builtin_expect(count >= kLanes, 1)) return widen(load_as<Shorts>(from));
    return (Words)load(reinterpret_cast<const BFloat16*>(from), count) >> 16;
  } else {
    return load(from, count);
  }
}

template <class T, class V>
SPARSECL_INLINE void store_elements(T* to, V v, i64 count) {
  if constexpr (std::is_same_v<T, Raw16>) {
#ifdef __AVX512F__
    const __m256i narrow = _mm512_maskz_cvtepi32_epi16(kAllLanes, (__m512i)v);
    if (__builtin_expect(count >= kLanes, 1))
      return _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), narrow);
    _mm256_mask_storeu_epi16(to, first_lanes(count), narrow);
#else
    const Shorts narrow = __builtin_convertvector(v, Shorts);
    if (__builtin_expect(count >= kLanes, 1)) return void(std::memcpy(to, &narrow, sizeof narrow));
    for (i64 i = 0; i < count; i++) to[i] = Raw16(narrow[i]);
#endif
  } else {
    store(to, v, count);
  }
}

// Calls `body` with a value of a type that moves the buffer's elements, once its dtype has been checked.
template <class Body>
void with_moved_type(const Buffer& buffer, Body&& body) {
  buffer.dtype == DType::kFloat32 ? body(float{}) : body(Raw16{});
}

template <class T>
T* moved(const Buffer& buffer, const Buffer& like, i64 count) {
  return with_float_type(like, [&](auto element) {
    using Element = std::conditional_t<std::is_const_v<T>, const decltype(element), decltype(element)>;
    return reinterpret_cast<T*>(buffer.as<Element>(count));
  });
}

// Walks along R rows of a weight together, a vector at a time. The weight is either packed (only the kept
// elements, in row-major order) or dense; absent elements read as zero either way. A const T is read, any
// other written.
template <int R, bool kPacked, class T>
class RowWalk {
 public:
  using Vector = decltype(load_elements(std::declval<const T*>(), 0));

  SPARSECL_INLINE RowWalk(const Bitmap& bitmap, T* weight, i64 row, Range columns)
      : words_(bitmap.row_words(row)), stride_(bitmap.stride), columns_(columns) {
    const auto start = [&](i64 row) {
      return weight + (kPacked ? bitmap.offset[row] : row * bitmap.columns);
    };
    for (int r = 0; r < R; r++) {
      at_[r] =
          kPacked ? weight + bitmap.entries_before(row + r, columns.begin) : start(row + r) + columns.begin;
      // A reader may run into the next row, which is quicker than stopping short.
      end_[r] = start(kReads ? bitmap.rows : row + r + 1);
    }
    next_rows_ = start(row + R) - start(row);
  }

  // Calls `body(column, vectors)`, which takes the rows' next vectors from a reader and gives them to a
  // writer. The columns start at a multiple of 64.
  template <class Body>
  SPARSECL_INLINE void run(Body&& body) {
    i64 column = columns_.begin;
    for (; column + 64 <= columns_.end && has_room(); column += 64) {
      uint64_t bits[R];
      for (int r = 0; r < R; r++) bits[r] = words_[r * stride_ + column / 64];
#pragma GCC unroll 4
      for (int lane = 0; lane < 64; lane += kLanes)
        step<true>(column + lane, body, [&](int r) { return LaneBits(bits[r] >> lane) & kAllLanes; });
    }
    for (; column < columns_.end; column += kLanes)
      step<false>(column, body, [&](int r) { return lane_bits(words_ + r * stride_, column); });
  }

 private:
  static constexpr bool kReads = std::is_const_v<T>;

  SPARSECL_INLINE bool has_room() const {
    bool room = true;
    for (int r = kReads ? R - 1 : 0; r < R; r++) room &= end_[r] - at_[r] >= 64;
    return room;
  }

  template <bool kHasRoom, class Body, class Bits>
  SPARSECL_INLINE void step(i64 column, Body& body, Bits bits_of) {
    Vector vectors[R];
    if constexpr (!kReads) body(column, vectors);
#pragma GCC unroll 4
    for (int r = 0; r < R; r++) {
      const LaneBits bits = bits_of(r);
      const i64 room = kHasRoom ? kLanes : end_[r] - at_[r];
      if constexpr (kReads) {
        // Rows are too short for the hardware to find each in time.
        if (kHasRoom) fetch_ahead(at_[r], next_rows_);
        const Vector v = load_elements(at_[r], room);
        vectors[r] = kPacked ? expand(bits, v) : select(bits, v, Vector{});
      } else {
        store_elements(at_[r], kPacked ? compress(bits, vectors[r]) : select(bits, vectors[r], Vector{}),
                       room);
      }
      at_[r] += kPacked ? count_lanes(bits) : kLanes;
    }
    if constexpr (kReads) body(column, vectors);
  }

  const uint64_t* words_;
  const i64 stride_;
  const Range columns_;
  i64 next_rows_;
  T *at_[R], *end_[R];
};

template <int R, bool kPacked, class T, class Body>
SPARSECL_INLINE void walk_rows(const Bitmap& bitmap, T* weight, i64 row, Body&& body) {
  RowWalk<R, kPacked, T>(bitmap, weight, row, {0, bitmap.columns}).run(body);
}

// Calls `body` with std::true_type or std::false_type.
template <class Body>
void with_flag(bool flag, Body&& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

inline i64 weight_size(const Bitmap& bitmap, bool packed) {
  return packed ? bitmap.nnz() : bitmap.rows * bitmap.columns;
}

}  // namespace sparsecl::sparse
