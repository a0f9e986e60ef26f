// A pattern or a mask as rows of bits, for the kernels whose SIMD axis is the columns.
#pragma once

#include "csr.h"
#include "simd.h"

namespace sparsecl::sparse {

// Holds nothing of the caller's. Each row starts a new word, and spare bits are zero.
struct Bitmap {
  Bitmap(i64 rows, i64 columns)
      : rows(rows), columns(columns), stride(ceil_div(columns, 64)), words(rows * stride), offset(rows + 1) {}

  i64 nnz() const { return offset.back(); }
  const uint64_t* row_words(i64 row) const { return words.data() + row * stride; }

  i64 rows, columns, stride;
  std::vector<uint64_t> words;
  std::vector<i64> offset;  // the entries before each row
};

// The bits of the vector that starts at `column`, a multiple of kLanes.
SPARSECL_INLINE LaneBits lane_bits(const void* words, i64 column) {
  const uint8_t* byte = static_cast<const uint8_t*>(words) + uint64_t(column) / 8;
  if constexpr (kLanes == 16) return load_as<uint16_t>(byte);
  return *byte >> (kLanes == 8 ? 0 : column % 8) & kAllLanes;
}

SPARSECL_INLINE i64 count_lanes(LaneBits bits) {
  if constexpr (kLanes == 4) return 0x4332322132212110 >> 4 * bits & 7;  // the baseline has no instruction
  return __builtin_popcount(bits);
}

#ifndef __AVX512F__
// These hide the two in simd.h. GCC makes its tables unique in the process, so that AVX2 would read the
// baseline's.
static constexpr auto kPackOrders = kLaneOrders<true>, kSpreadOrders = kLaneOrders<false>;

template <class V>
SPARSECL_INLINE V compress(LaneBits bits, V v) {
  return permute(v, load(kPackOrders[bits].data()));
}

template <class V>
SPARSECL_INLINE V expand(LaneBits bits, V v) {
  return select(bits, permute(v, load(kSpreadOrders[bits].data())), V{});
}
#endif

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
    const Shorts narrow = __builtin_convertvector(v, Shorts);
    if (__builtin_expect(count >= kLanes, 1))
      std::memcpy(to, &narrow, sizeof narrow);
    else
      for (i64 i = 0; i < count; i++) to[i] = Raw16(narrow[i]);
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

// Walks along one row of a weight, a vector at a time. The weight is either packed (only the kept elements,
// in row-major order) or dense; absent elements read as zero either way.
template <class T, bool kPacked>
class RowCursor {
 public:
  RowCursor() = default;
  // `column` is a multiple of 64.
  RowCursor(const Bitmap& bitmap, T* weight, i64 row, i64 column = 0) : words_(bitmap.row_words(row)) {
    at_ = weight + (kPacked ? bitmap.offset[row] : row * bitmap.columns + column);
    // A reader may run into the next row, which is quicker than stopping short. A writer may not.
    const i64 last = std::is_const_v<T> ? bitmap.rows : row + 1;
    end_ = weight + (kPacked ? bitmap.offset[last] : last * bitmap.columns);
    if (kPacked)
      for (i64 word = 0; word < column / 64; word++) at_ += __builtin_popcountll(words_[word]);
  }

  SPARSECL_INLINE auto read(i64 column) {
    const LaneBits bits = lane_bits(words_, column);
    const auto v = load_elements(at_, end_ - at_);
    at_ += kPacked ? count_lanes(bits) : kLanes;
    return kPacked ? expand(bits, v) : select(bits, v, decltype(v){});
  }

  template <class V>
  SPARSECL_INLINE void write(i64 column, V v) {
    const LaneBits bits = lane_bits(words_, column);
    store_elements(at_, kPacked ? compress(bits, v) : select(bits, v, V{}), end_ - at_);
    at_ += kPacked ? count_lanes(bits) : kLanes;
  }

  SPARSECL_INLINE void prefetch() const { __builtin_prefetch(reinterpret_cast<const char*>(at_) + 512); }

 private:
  const uint64_t* words_;
  T *at_, *end_;
};

// Calls `body` with std::true_type or std::false_type.
template <class Body>
void with_flag(bool flag, Body&& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

inline i64 weight_size(const Bitmap& bitmap, bool packed) {
  return packed ? bitmap.nnz() : bitmap.rows * bitmap.columns;
}

}  // namespace sparsecl::sparse
