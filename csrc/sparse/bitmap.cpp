// Builds bitmaps, and moves weights between their packed, masked and dense forms.
#include "bitmap.h"

#include <numeric>

#include "exported.h"
#include "pairs.h"

namespace sparsecl::sparse {
namespace {

constexpr i64 kElementsPerThread = 1 << 16;

// Starting a row costs about as much as 128 elements.
i64 rows_per_thread(i64 columns) { return kElementsPerThread / (columns + 128); }

Opaque bitmap_of_pattern(Buffer crow, Buffer col, i64 columns) {
  const Csr csr(crow, col, columns);
  Bitmap bitmap(csr.rows, columns);
  csr.for_each_row(1, [&](i64 row, Range entries, const auto* column) {
    csr.check_row(entries, column);
    uint64_t* words = bitmap.words.data() + row * bitmap.stride;
    uint64_t word = 0;
    for (i64 e = entries.begin, previous = 0; e < entries.end; e++) {
      const i64 index = uint32_t(column[e]) / 64;
      // Built in a register: reading the word back would wait for the last store.
      words[index] = word = (word & -uint64_t(index == previous)) | uint64_t(1) << (column[e] & 63);
      previous = index;
    }
    bitmap.offset[row + 1] = entries.end;
  });
  return Opaque::of(std::move(bitmap));
}

Opaque bitmap_of_mask(Buffer mask, i64 rows, i64 columns) {
  require(rows >= 0 && rows <= INT32_MAX && columns >= 0 && columns <= INT32_MAX,
          "a masked matrix has from 0 to 2**31 - 1 rows and columns");
  const i64 count = ceil_div(rows * columns, 32);
  const uint32_t* flat = mask.as<const uint32_t>(count);
  const auto word_at = [=](i64 index) -> uint64_t { return index < count ? flat[index] : 0; };
  Bitmap bitmap(rows, columns);
  parallel_for(rows, 8 * rows_per_thread(columns), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; row++) {
      const i64 first = row * columns / 32, shift = row * columns % 32;
      i64 kept = 0;
      for (i64 i = 0; i < bitmap.stride; i++) {
        const i64 at = first + 2 * i, left = columns - 64 * i;
        uint64_t word = (word_at(at) | word_at(at + 1) << 32) >> shift | word_at(at + 2)
                                                                             << 32 << (32 - shift);
        if (left < 64) word &= (uint64_t(1) << left) - 1;
        bitmap.words[row * bitmap.stride + i] = word;
        kept += __builtin_popcountll(word);
      }
      bitmap.offset[row + 1] = kept;
    }
  });
  std::partial_sum(bitmap.offset.begin(), bitmap.offset.end(), bitmap.offset.begin());
  return Opaque::of(std::move(bitmap));
}

// Fills an int64 `crow` and an int32 `col`.
void bitmap_indices(const Bitmap& bitmap, Buffer crow, Buffer col) {
  std::copy(bitmap.offset.begin(), bitmap.offset.end(), crow.as<i64>(bitmap.rows + 1));
  int32_t* indices = col.as<int32_t>(bitmap.nnz());
  parallel_for(bitmap.rows, rows_per_thread(bitmap.columns), [&](i64 begin, i64 end) {
    for (i64 row = begin; row < end; row++)
      walk_rows<1, true>(bitmap, indices, row,
                         [](i64 column, Ints(&v)[1]) { v[0] = kLane + int32_t(column); });
  });
}

// Moves a row's half-precision elements from `values` to a dense `line`, or back if that is const. False
// unless the CPU can do so without widening them.
template <class Value, class Element>
bool move_halves([[maybe_unused]] const Bitmap& bitmap, [[maybe_unused]] i64 row,
                 [[maybe_unused]] Range columns, [[maybe_unused]] Value* values,
                 [[maybe_unused]] Element* line) {
#ifdef __AVX512F__
  if (sizeof(Value) != 2 || !cpu_moves_halves()) return false;
  const uint64_t* words = bitmap.row_words(row) + columns.begin / 64;
  values += bitmap.entries_before(row, columns.begin);
  for (i64 at = 0, width = columns.size(); at < width; at += 32) {
    const __mmask32 kept = words[at / 64] >> at % 64, inside = _bzhi_u32(~0u, std::min<i64>(width - at, 32));
    const int count = __builtin_popcount(kept);
    if constexpr (std::is_const_v<Value>) {
      _mm512_mask_storeu_epi16(line + at, inside, (__m512i)expand_halves(kept, values));
    } else {
      __m512i v = (__m512i)load_halves(kept, line + at);
      asm("vpcompressw %0, %0%{%1%}" : "+v"(v) : "Yk"(kept));
      _mm512_mask_storeu_epi16(values, _bzhi_u32(~0u, count), v);
    }
    values += count;
  }
  return true;
#else
  return false;
#endif
}

// Fills `out`, `rows` by `columns`, with the part of the weight that starts at the given corner.
void expand_strip(const Bitmap& bitmap, Buffer weight, bool packed, i64 first_row, i64 rows, i64 first_column,
                  i64 columns, Buffer out) {
  require(first_row >= 0 && rows >= 0 && first_row + rows <= bitmap.rows && first_column >= 0 &&
              columns >= 0 && first_column % 64 == 0 && first_column + columns <= bitmap.columns,
          "a strip must lie inside the matrix");
  with_moved_type(weight, [&](auto element) {
    using T = decltype(element);
    const T* from = moved<const T>(weight, weight, weight_size(bitmap, packed));
    T* to = moved<T>(out, weight, rows * columns);
    with_flag(packed, [&](auto is_packed) {
      using Walk = RowWalk<1, decltype(is_packed)::value, const T>;
      parallel_for(rows, rows_per_thread(columns), [=, &bitmap](i64 begin, i64 end) {
        const Range strip{first_column, first_column + columns};
        for (i64 row = begin; row < end; row++)
          if (!(packed && move_halves(bitmap, first_row + row, strip, from, to + row * columns)))
            Walk(bitmap, from, first_row + row, strip)
                .run([strip, line = to + row * columns](i64 column, const auto& v) {
                  store_elements(line + (column - strip.begin), v[0], strip.end - column);
                });
      });
    });
  });
}

// Packs the kept elements of `rows` dense rows into their place in `values`.
void compress_strip(const Bitmap& bitmap, Buffer strip, i64 first_row, i64 rows, Buffer values) {
  require(first_row >= 0 && rows >= 0 && first_row + rows <= bitmap.rows,
          "a strip must lie inside the matrix");
  with_moved_type(strip, [&](auto element) {
    using T = decltype(element);
    const T* from = moved<const T>(strip, strip, rows * bitmap.columns);
    T* to = moved<T>(values, strip, bitmap.nnz());
    parallel_for(rows, rows_per_thread(bitmap.columns), [=, &bitmap](i64 begin, i64 end) {
      for (i64 row = begin, width = bitmap.columns; row < end; row++)
        if (!move_halves(bitmap, first_row + row, {0, width}, to, from + row * width))
          walk_rows<1, true>(bitmap, to, first_row + row,
                             [width, line = from + row * width](i64 column, auto& v) {
                               v[0] = load_elements(line + column, width - column);
                             });
    });
  });
}

// `out = where(mask, dense, 0)`, for a mask's flat words. `out` may be `dense`.
void apply_mask(Buffer dense, Buffer mask, Buffer out) {
  const uint32_t* words = mask.as<const uint32_t>(ceil_div(dense.size, 32));
  with_moved_type(dense, [&](auto element) {
    using T = decltype(element);
    const i64 count = dense.size;
    const T* from = moved<const T>(dense, dense, count);
    T* to = moved<T>(out, dense, count);
    parallel_for(ceil_div(count, kLanes), kElementsPerThread / kLanes, [=](i64 begin, i64 end) {
      const auto [in, bits, size] = std::tuple(from, words, count);  // out of reach of the stores
      T* const line = to;
      for (i64 i = begin * kLanes; i < end * kLanes; i += kLanes) {
        const auto v = load_elements(in + i, size - i);
        store_elements(line + i, select(lane_bits(bits, i), v, decltype(v){}), size - i);
      }
    });
  });
}

// For an output that torch will fill. Asking to write a buffer is what asks for huge pages.
void prefer_huge_pages(Buffer fresh) {
  with_float_type(fresh, [&](auto element) { fresh.as<decltype(element)>(fresh.size); });
}

const Exported exported[] = {
    {"bitmap_of_pattern", bitmap_of_pattern}, {"bitmap_of_mask", bitmap_of_mask},
    {"bitmap_indices", bitmap_indices},       {"expand_strip", expand_strip},
    {"compress_strip", compress_strip},       {"apply_mask", apply_mask},
    {"prefer_huge_pages", prefer_huge_pages},
};

}  // namespace
}  // namespace sparsecl::sparse
