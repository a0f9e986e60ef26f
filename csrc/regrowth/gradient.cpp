// The absent weights with the largest gradients: a dense product whose epilogue is a threshold filter.
#include "dense/blocked.h"
#include "exported.h"
#include "largest.h"
#include "selection/global.h"

namespace sparsecl::regrowth {
namespace {

using namespace sparse;
using namespace dense;

constexpr i64 kOffered = 4096;  // candidates that a thread gathers before it takes the lock
constexpr i64 kProductsPerThread = 1 << 20;
// A filter costs more for each winner than ranking this many stored gradients does.
constexpr i64 kStoredPerWinner = 64, kAlwaysStored = 1 << 16;

// One thread's filter. It meets the tiles of each row from left to right.
class Filter {
 public:
  Filter(const Csr& csr, Largest& largest) : csr_(csr), largest_(largest) {}

  void take(const Tile& tile, Range rows, Range columns) {
    const auto ahead = [&](i64 row) -> Range& { return ahead_[row % kBlockRows]; };
    if (columns.begin == 0)
      for (i64 row = rows.begin; row < rows.end; row++) {
        ahead(row) = csr_.entries(row);
        csr_.with_columns([&](const auto* col) { csr_.check_row(ahead(row), col); });
      }
    const Ints bar = splat(threshold_.bar(place_of(rows.begin, columns.begin)));
    const uint64_t inside = ~uint64_t(0) >> (64 - columns.size());
    for (i64 row = rows.begin; row < rows.end; row++) {
      Ints keys[kVectors], highest = {};
      for (int v = 0; v < kVectors; v++)
        highest = maximum(highest, keys[v] = selection::magnitude_keys(tile[row - rows.begin][v]));
      if (!greater_bits(highest, bar)) continue;
      uint64_t passed = 0;
      for (int v = 0; v < kVectors; v++) passed |= uint64_t(greater_bits(keys[v], bar)) << v * kLanes;
      for (passed &= inside & ~present(ahead(row), columns.begin); passed; passed &= passed - 1) {
        const unsigned at = __builtin_ctzll(passed);
        keys_[count_] = keys[at / kLanes][at % kLanes];
        places_[count_++] = place_of(row, columns.begin + at);
      }
    }
    if (count_ > kOffered - kRows * kColumns) flush();
  }

  void flush() { threshold_ = largest_.offer(keys_.data(), places_.data(), std::exchange(count_, 0)); }

 private:
  // A bit for each of a row's entries among the kColumns from `column` on. Moves `ahead` past them.
  SPARSECL_INLINE uint64_t present(Range& ahead, i64 column) const {
    uint64_t bits = 0;
    csr_.with_columns([&](const auto* col) {
      i64 e = ahead.begin;
      for (; e < ahead.end && col[e] < column + kColumns; e++)
        bits |= uint64_t(col[e] >= column) << ((col[e] - column) & 63);
      ahead.begin = e;
    });
    return bits;
  }

  const Csr& csr_;
  Largest& largest_;
  Threshold threshold_;
  i64 count_ = 0;
  Range ahead_[kBlockRows];
  const Scratch<Key> keys_{kOffered};
  const Scratch<Place> places_{kOffered};
};

struct Gradient {
  Matrix grad, x;
  i64 batch;

  void sum(Part part, const Take& take) const { sum_outer(grad, x, {{{0, batch}, {}}}, part, take); }
};

void filter_gradients(const Gradient& gradient, const Csr& csr, i64 k, i64* row_of, i64* column_of) {
  Largest largest(k, kOffered);
  parallel_for(csr.rows, kProductsPerThread / ((gradient.batch + 8) * csr.columns), [&](i64 begin, i64 end) {
    Filter filter(csr, largest);
    gradient.sum({{begin, end}, {0, csr.columns}, {0, gradient.batch}},
                 [&](const Tile& tile, Range rows, Range columns) { filter.take(tile, rows, columns); });
    filter.flush();
  });
  largest.finish(csr.rows, row_of, column_of);
}

// Lists the set bits of a matrix of them, in row-major order.
void list_marked(const uint32_t* words, i64 size, i64 columns, i64 k, i64* row_of, i64* column_of) {
  const i64 count = selection::word_count(size), parts = part_count(k + count, kEntriesPerThread);
  parallel_parts(parts, [=](i64 part) {
    const Range mine = share(count, part, parts);
    i64 next = 0;
    for (i64 word = 0; word < mine.begin; word++) next += __builtin_popcount(words[word]);
    const i64 first = next;
    for (i64 word = mine.begin; word < mine.end; word++)
      for (uint32_t left = words[word]; left; left &= left - 1)
        column_of[next++] = word * kWordBits + __builtin_ctz(left);
    const double share_of_row = 1.0 / columns;  // a multiplication, unlike a division, is vectorised
    for (i64 i = first; i < next; i++) {
      row_of[i] = (column_of[i] + 0.5) * share_of_row;
      column_of[i] -= row_of[i] * columns;
    }
  });
}

void rank_gradients(const Gradient& gradient, const Csr& csr, i64 k, i64* row_of, i64* column_of) {
  const i64 width = csr.columns, size = csr.rows * width;
  const Scratch<Key> stored(size);
  Key* const keys = stored.data();
  expect_writes(keys, size * sizeof(Key));
  const Take keep = [=](const Tile& tile, Range rows, Range columns) {
    for (i64 r = 0; r < rows.size(); r++)
      for (i64 c = 0; c < columns.size(); c += kLanes)
        store(keys + (rows.begin + r) * width + columns.begin + c,
              selection::magnitude_keys(tile[r][c / kLanes]), columns.size() - c);
  };
  share_product(csr.rows, width, gradient.batch, 1, keep,
                [&](Part part, const Take& take) { gradient.sum(part, take); });
  csr.for_each_row(4, [&](i64 row, Range entries, const auto* col) {
    csr.check_row(entries, col);
    for (i64 e = entries.begin; e < entries.end; e++) keys[row * width + col[e]] = -1;
  });
  const Scratch<uint32_t> words(selection::word_count(size));
  selection::mark_globally(
      {{size, [=](i64 begin, i64 count, Key* to) { std::copy_n(keys + begin, count, to); }, words.data()}},
      k);
  list_marked(words.data(), size, width, k, row_of, column_of);
}

void topk_gradient(Buffer x, Buffer grad, Buffer crow, Buffer col, i64 batch, i64 columns, i64 k,
                   Buffer out) {
  const Csr csr(crow, col, columns);
  require(0 <= k && k <= csr.rows * columns - csr.nnz, "k must be at most the number of absent entries");
  require(batch > 0 && x.dtype == grad.dtype, "topk_gradient needs samples, of one dtype");
  i64* indices = out.as<i64>(2 * k);
  if (!k) return;
  const bool stores = csr.rows * columns <= std::max(kAlwaysStored, kStoredPerWinner * k);
  (stores ? rank_gradients : filter_gradients)({{grad, batch, csr.rows}, {x, batch, columns}, batch}, csr, k,
                                               indices, indices + k);
}

const Exported exported{"topk_gradient", topk_gradient};

}  // namespace
}  // namespace sparsecl::regrowth
