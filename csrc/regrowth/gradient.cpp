// The absent weights with the largest gradients: a dense product whose epilogue is a threshold filter.
#include "exported.h"
#include "largest.h"
#include "sparse/csr.h"
#include "sparse/registers.h"

namespace sparsecl::regrowth {
namespace {

using namespace sparse;

// The microkernel's tile of the gradient fills three quarters of the registers.
constexpr int kRows = 6, kVectors = kRegisters / 8, kColumns = kVectors * kLanes;
constexpr i64 kSamples = 128;           // of a panel of inputs, which then fits the L1 cache
constexpr i64 kBlockRows = 32 * kRows;  // that share each panel
constexpr i64 kOffered = 4096;          // candidates that a thread gathers before it takes the lock
constexpr i64 kProductsPerThread = 1 << 20;

using Tile = Floats[kRows][kVectors];

// `grads` is `(samples, kRows)` and `panel` is `(samples, kColumns)`.
__attribute__((noinline)) void microkernel(const float* grads, const Floats* panel, i64 samples, bool adds,
                                           Tile& tile) {
  Tile sums;
  const auto each = [](auto body) SPARSECL_INLINE_LAMBDA {
    unrolled<kRows * kVectors>([&](auto i) SPARSECL_INLINE_LAMBDA { body(i / kVectors, i % kVectors); });
  };
  each([&](int r, int v) SPARSECL_INLINE_LAMBDA { sums[r][v] = adds ? tile[r][v] : Floats{}; });
  for (i64 n = 0; n < samples; n++, grads += kRows, panel += kVectors) {
    Floats inputs[kVectors];
    unrolled<kVectors>([&](auto v) SPARSECL_INLINE_LAMBDA { inputs[v] = in_register(panel[v]); });
    each([&](int r, int v) SPARSECL_INLINE_LAMBDA { sums[r][v] += inputs[v] * grads[r]; });
  }
  each([&](int r, int v) SPARSECL_INLINE_LAMBDA { tile[r][v] = sums[r][v]; });
}

// One thread's filter. It meets the tiles of each row from left to right.
class Filter {
 public:
  Filter(const Csr& csr, Largest& largest) : csr_(csr), largest_(largest) {}

  void begin_block(i64 first, i64 rows) {
    first_ = first, rows_ = rows;
    for (i64 r = 0; r < rows; r++) {
      ahead_[r] = csr_.entries(first + r);
      csr_.with_columns([&](const auto* col) { csr_.check_row(ahead_[r], col); });
    }
  }

  // For the tile at row `top` of the block.
  void take(const Tile& tile, i64 top, i64 column) {
    Ints keys[kRows][kVectors], highest = {};
    for (int r = 0; r < kRows; r++)
      for (int v = 0; v < kVectors; v++)
        highest = maximum(highest, keys[r][v] = selection::magnitude_keys(tile[r][v]));
    const Ints bar = splat(threshold_.bar(place_of(first_ + top, column)));
    if (!greater_bits(highest, bar)) return;

    const uint64_t inside = ~uint64_t(0) >> (64 - std::min<i64>(kColumns, csr_.columns - column));
    for (i64 r = 0; r < std::min<i64>(kRows, rows_ - top); r++) {
      uint64_t passed = 0;
      for (int v = 0; v < kVectors; v++) passed |= uint64_t(greater_bits(keys[r][v], bar)) << v * kLanes;
      if (!passed) continue;
      for (passed &= inside & ~present(ahead_[top + r], column); passed; passed &= passed - 1) {
        const unsigned at = __builtin_ctzll(passed);
        keys_[count_] = keys[r][at / kLanes][at % kLanes];
        places_[count_++] = place_of(first_ + top + r, column + at);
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
  i64 first_ = 0, rows_ = 0, count_ = 0;
  Range ahead_[kBlockRows];
  const Scratch<Key> keys_{kOffered};
  const Scratch<Place> places_{kOffered};
};

// `(batch, width)`, in any float type.
struct Operand {
  const Buffer& buffer;
  i64 batch, width;

  // Copies `count` columns of some samples as `(samples, kWidth)`, padded with zeros. It may write up to a
  // vector further.
  template <int kWidth>
  void pack(Range samples, i64 column, i64 count, float* to) const {
    with_float_type(buffer, [&](auto element) {
      const auto* from = buffer.as<const decltype(element)>(batch * width) + column;
      for (i64 n = samples.begin; n < samples.end; n++, to += kWidth)
        for (int i = 0; i < kWidth; i += kLanes) {
          fetch_ahead(from, n * width + i + kWidth);
          store(to + i, i < count ? load(from + n * width + i, count - i) : Floats{});
        }
    });
  }
};

void stream_rows(const Operand& x, const Operand& grad, Range rows, Filter& filter) {
  const i64 batch = x.batch, strip = batch * kRows;
  const Scratch<float> grads(ceil_div(std::min(rows.size(), kBlockRows), kRows) * strip + kLanes);
  const Scratch<Floats> panel(kSamples * kVectors);
  const Scratch<Tile> tiles(kBlockRows / kRows);
  for (i64 first = rows.begin; first < rows.end; first += kBlockRows) {
    const i64 height = std::min(kBlockRows, rows.end - first), strips = ceil_div(height, kRows);
    filter.begin_block(first, height);
    for (i64 s = 0; s < strips; s++)
      grad.pack<kRows>({0, batch}, first + s * kRows, height - s * kRows, &grads[s * strip]);
    for (i64 column = 0; column < x.width; column += kColumns)
      for (i64 n = 0; n == 0 || n < batch; n += kSamples) {
        const Range samples{n, std::min(n + kSamples, batch)};
        x.pack<kColumns>(samples, column, x.width - column, reinterpret_cast<float*>(panel.data()));
        for (i64 s = 0; s < strips; s++) {
          Tile& tile = tiles[batch > kSamples ? s : 0];
          microkernel(&grads[s * strip + n * kRows], panel.data(), samples.size(), n > 0, tile);
          if (samples.end == batch) filter.take(tile, s * kRows, column);
        }
      }
  }
  filter.flush();
}

void topk_gradient(Buffer x, Buffer grad, Buffer crow, Buffer col, i64 batch, i64 columns, i64 k,
                   Buffer out) {
  const Csr csr(crow, col, columns);
  require(0 <= k && k <= csr.rows * columns - csr.nnz, "k must be at most the number of absent entries");
  i64* indices = out.as<i64>(2 * k);
  if (!k) return;
  Largest largest(k, kOffered);
  const i64 grain = kProductsPerThread / ((batch + 8) * columns * kRows);
  parallel_for(ceil_div(csr.rows, kRows), grain, [&](i64 begin, i64 end) {
    Filter filter(csr, largest);
    stream_rows({x, batch, columns}, {grad, batch, csr.rows},
                {begin * kRows, std::min(end * kRows, csr.rows)}, filter);
  });
  largest.finish(csr.rows, indices, indices + k);
}

const Exported exported{"topk_gradient", topk_gradient};

}  // namespace
}  // namespace sparsecl::regrowth
