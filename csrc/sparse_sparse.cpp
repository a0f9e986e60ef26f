// Sparse activations times a sparse (in, out) weight. The winners' rows are rebuilt a strip of columns at a
// time, since faulting in a whole dense table, and its gradient, would take longer than the products.
#include "exported.h"
#include "sparse/bitmap.h"
#include "winners/indices.h"

namespace sparsecl::sparse {
namespace {

constexpr i64 kProductsPerThread = 1 << 18;
constexpr i64 kRowsAhead = 6;  // a strip of a row is too short for the hardware to fetch ahead

// The units that win somewhere in a batch. The others' rows are never read.
struct Winners {
  std::vector<i64> units;   // those that win, ascending
  std::vector<i64> starts;  // of each one's entries, were they sorted by unit
  Scratch<i64> slots;       // for each entry, where its unit stands in `units`

  Winners(const i64* indices, i64 entries, i64 width) : starts{0}, slots(entries) {
    std::vector<i64> place(width);
    for (i64 entry = 0; entry < entries; entry++) place[indices[entry]]++;
    for (i64 unit = 0; unit < width; unit++) {
      if (!place[unit]) continue;
      starts.push_back(starts.back() + place[unit]);
      place[unit] = units.size();
      units.push_back(unit);
    }
    for (i64 entry = 0; entry < entries; entry++) slots[entry] = place[indices[entry]];
  }
};

// Goes along some units' rows together, kVectors at a time, and keeps each one's place in the values.
template <int kVectors>
class Strips {
 public:
  static constexpr i64 kColumns = kVectors * kLanes;

  Strips(const Bitmap& bitmap, const i64* units, i64 count, i64 column)
      : bitmap_(bitmap), units_(units), count_(count), at_(count) {
    for (i64 i = 0; i < count; i++) {
      const uint64_t* words = bitmap.row_words(units[i]);
      at_[i] = bitmap.offset[units[i]];
      for (i64 before = 0; before < column; before += 64)
        at_[i] += __builtin_popcountll(words[before / 64] << std::max<i64>(before + 64 - column, 0));
    }
  }

  // Calls `visit(vector, bits, place in the values)` along the next strip of row i, which starts at `column`.
  template <class Visit>
  SPARSECL_INLINE void peek(i64 i, i64 column, Visit visit) {
    const uint64_t* words = bitmap_.row_words(units_[i]);
    const i64 columns = bitmap_.columns;
    next_ = at_[i];
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; v++) {
      const LaneBits bits = column + v * kLanes < columns ? lane_bits(words, column + v * kLanes) : 0;
      visit(v, bits, next_);
      next_ += count_lanes(bits);
    }
  }
  SPARSECL_INLINE void advance(i64 i) { at_[i] = next_; }

  template <class T>
  SPARSECL_INLINE void prefetch(i64 i, const T* values) const {
    const uintptr_t start = reinterpret_cast<uintptr_t>(values + at_[std::min(i + kRowsAhead, count_ - 1)]);
    for (size_t byte = 0; byte <= kColumns * sizeof(T) * 3 / 4; byte += 64)
      __builtin_prefetch(reinterpret_cast<const void*>(start + byte));
  }

 private:
  const Bitmap& bitmap_;
  const i64* units_;
  i64 count_, next_ = 0;
  Scratch<i64> at_;
};

// Threads share the strips. Within one, each sample sums its winners' rows in registers.
void fanout_product(const Bitmap& bitmap, i64 batch, i64 k, Buffer active, Buffer indices, Buffer values,
                    Buffer bias, Buffer out) {
  constexpr int kVectors = kLanes == 16 ? 4 : 8;
  constexpr i64 kColumns = Strips<kVectors>::kColumns;
  with_float_type(values, [&](auto element) {
    using T = decltype(element);
    const i64 columns = bitmap.columns, nnz = bitmap.nnz();
    const T *factors = active.as<const T>(batch * k), *weights = values.as<const T>(nnz);
    const T* offsets = bias.as_optional<const T>(columns);
    T* y = out.as<T>(batch * columns);
    const Winners winners(checked_indices(indices, batch * k, bitmap.rows), batch * k, bitmap.rows);
    const i64 count = winners.units.size(), *slots = winners.slots.data();
    const i64 grain = kProductsPerThread / ((batch * k + 8 * count + 1) * kColumns);
    parallel_for(ceil_div(columns, kColumns), grain, [&](i64 begin, i64 end) {
      Strips<kVectors> strips(bitmap, winners.units.data(), count, begin * kColumns);
      const Scratch<float> scratch(count * kColumns);
      float* table = scratch.data();
      for (i64 column = begin * kColumns; column < end * kColumns; column += kColumns) {
        for (i64 i = 0; i < count; i++) {
          strips.prefetch(i, weights);
          strips.peek(i, column, [&](int v, LaneBits bits, i64 at) {
            store(table + i * kColumns + v * kLanes, expand(bits, load(weights + at, nnz - at)));
          });
          strips.advance(i);
        }
        for (i64 sample = 0; sample < batch; sample++) {
          Floats sums[kVectors] = {};
          for (i64 entry = sample * k; entry < (sample + 1) * k; entry++) {
            const float factor = to_float(factors[entry]), *row = table + slots[entry] * kColumns;
            for (int v = 0; v < kVectors; v++) sums[v] += factor * load(row + v * kLanes);
          }
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; v++) {
            const i64 at = column + v * kLanes, left = columns - at;
            if (left > 0)
              store(y + sample * columns + at, offsets ? sums[v] + load(offsets + at, left) : sums[v], left);
          }
        }
      }
    });
  });
}

// Threads share the units. A unit's strip and its gradient stay in registers while its samples go by.
void fanout_product_backward(const Bitmap& bitmap, i64 batch, i64 k, Buffer grad, Buffer active,
                             Buffer indices, Buffer values, Buffer grad_active, Buffer grad_values) {
  constexpr int kVectors = kRegisters / 4;
  constexpr i64 kColumns = Strips<kVectors>::kColumns;
  struct Entry {
    i64 sample, place;
    float factor, dot;
  };
  with_float_type(values, [&](auto element) {
    using T = decltype(element);
    const i64 columns = bitmap.columns, nnz = bitmap.nnz(), total = batch * k;
    const T *g = grad.as<const T>(batch * columns), *factors = active.as<const T>(total);
    const T* weights = values.as<const T>(nnz);
    T *to_active = grad_active.as<T>(total), *to_values = grad_values.as<T>(nnz);
    const Winners winners(checked_indices(indices, total, bitmap.rows), total, bitmap.rows);
    const i64 count = winners.units.size(), *starts = winners.starts.data();

    const Scratch<Entry> sorted(total);
    Entry* entries = sorted.data();
    std::vector<i64> next(winners.starts);
    for (i64 sample = 0; sample < batch; sample++)
      for (i64 place = sample * k; place < (sample + 1) * k; place++)
        entries[next[winners.slots[place]]++] = {sample, place, to_float(factors[place]), 0};

    // The rows from the one after unit i - 1 up to unit i have no winner.
    parallel_for(count + 1, count * kProductsPerThread / (nnz + 1), [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end; i++)
        std::fill(to_values + (i ? bitmap.offset[winners.units[i - 1] + 1] : 0),
                  to_values + (i < count ? bitmap.offset[winners.units[i]] : nnz), T{});
    });

    const auto cost_before = [&](i64 i) { return starts[i] + 4 * i; };
    const i64 parts = part_count(cost_before(count) * columns, kProductsPerThread);
    parallel_parts(parts, [&](i64 part) {
      const Range mine = balanced_share(count, part, parts, cost_before);
      Strips<kVectors> strips(bitmap, winners.units.data() + mine.begin, mine.size(), 0);
      const Scratch<float> scratch(batch * kColumns);
      float* panel = scratch.data();
      for (i64 column = 0; column < columns; column += kColumns) {
        for (i64 sample = 0; sample < batch; sample++)
          for (i64 at = column; at < column + kColumns; at += kLanes)
            store(panel + sample * kColumns + at - column,
                  at < columns ? load(g + sample * columns + at, columns - at) : Floats{});
        for (i64 i = 0; i < mine.size(); i++) {
          Floats row[kVectors], sums[kVectors] = {};
          strips.prefetch(i, weights);
          strips.prefetch(i, to_values);
          strips.peek(i, column, [&](int v, LaneBits bits, i64 at) {
            row[v] = expand(bits, load(weights + at, nnz - at));
          });
          for (Entry *entry = entries + starts[mine.begin + i], *end = entries + starts[mine.begin + i + 1];
               entry < end; entry++) {
            const float factor = entry->factor, *line = panel + entry->sample * kColumns;
            Floats dots[2] = {};
#pragma GCC unroll 8
            for (int v = 0; v < kVectors; v++) {
              const Floats incoming = load(line + v * kLanes);
              sums[v] += factor * incoming;
              dots[v % 2] += row[v] * incoming;
            }
            entry->dot += sum_lanes(dots[0] + dots[1]);
          }
          // What a store writes past its own values, the row's later ones replace.
          const i64 row_end = bitmap.offset[winners.units[mine.begin + i] + 1];
          strips.peek(i, column, [&](int v, LaneBits bits, i64 at) {
            store(to_values + at, compress(bits, sums[v]), row_end - at);
          });
          strips.advance(i);
        }
      }
      for (i64 entry = starts[mine.begin]; entry < starts[mine.end]; entry++)
        store(to_active + entries[entry].place, splat(entries[entry].dot), 1);
    });
  });
}

const Exported exported[] = {
    {"fanout_product", fanout_product},
    {"fanout_product_backward", fanout_product_backward},
};

}  // namespace
}  // namespace sparsecl::sparse
