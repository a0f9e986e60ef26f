// Many samples times a signed matrix or its transpose. Samples are the SIMD axis.
//
// Three inputs have 27 signed sums. Those of a word of inputs are tabled in the L1 cache, and each output
// then takes one load and one addition where a dense product takes three multiply-adds.
#include "bit_tiles.h"
#include "exported.h"
#include "parallel.h"
#include "signed.h"

namespace sparsecl {
namespace {

constexpr int kTriples = ceil_div(kWordBits, 3), kSums = 27;
constexpr int kEntries = (kTriples - 1) * kSums + kSums / 3;  // the last triple is a pair
constexpr int kMostVectors = kLanes == 16 ? 2 : 3;            // of samples, whose tables fit the cache
constexpr i64 kMostOutputs = 1024;                            // whose sums stay in the L2 cache
constexpr i64 kCodesAhead = 4;                                // between a prefetch and its use
// A code is its entry times this, the most that a byte holds, so that an address needs little scaling.
constexpr uint32_t kCodeStep = 8;

// Which entry each of kLanes outputs takes from each triple of one word: a byte a triple.
struct Codes {
  Words quads[ceil_div(kTriples, 4)];

  // An input counts 0, 1 or 2 times its power of 3, for a weight of 0, 1 or -1.
  SPARSECL_INLINE void set(Words kept, Words signs) {
    const Words negative = kept & signs;
#pragma GCC unroll 4
    for (int quad = 0; quad < ceil_div(kTriples, 4); quad++) {
      const Words ones = a_triple_a_byte(kept >> 12 * quad), twos = a_triple_a_byte(negative >> 12 * quad);
      const auto digit = [=](int place) {
        return (ones >> place & 0x01010101) + (twos >> place & 0x01010101);
      };
      quads[quad] = (digit(0) + 3 * digit(1) + 9 * digit(2)) * kCodeStep;
    }
  }

  SPARSECL_INLINE size_t offset(int lane, int triple) const {
    return reinterpret_cast<const uint8_t*>(&quads[triple / 4])[4 * lane + triple % 4] *
           (sizeof(Floats) / kCodeStep);
  }

 private:
  static SPARSECL_INLINE Words a_triple_a_byte(Words bits) {
    const Words halves = (bits & 0x3f) | (bits << 10 & 0x3f0000);
    return (halves & 0x070007) | (halves << 5 & 0x07000700);
  }
};

// The codes of some groups of kLanes outputs, for every word of inputs.
struct CodeBlock {
  Codes* codes;
  i64 first_output, groups, words;

  Codes& at(i64 word, i64 group) const { return codes[word * groups + group]; }

  void read_rows(const SignedRows& matrix) const {
    for (i64 group = 0; group < groups; group++)
      for (i64 first = 0; first < words; first += kLanes) {
        const i64 row = first_output + group * kLanes, count = std::min<i64>(kLanes, words - first);
        Words kept[kLanes], signs[kLanes];
        matrix.kept.load_words(row, first * kWordBits, count, kept);
        matrix.negative.load_words(row, first * kWordBits, count, signs);
        for (i64 word = 0; word < count; word++) at(first + word, group).set(kept[word], signs[word]);
      }
  }

  void read_columns(const SignedRows& matrix) const {
    for (i64 word = 0; word < words; word++)
      for (i64 first = 0; first < groups; first += kWordBits) {
        Words kept[kWordBits], signs[kWordBits];
        load_columns(matrix.kept, word * kWordBits, first_output + first * kLanes, kept);
        load_columns(matrix.negative, word * kWordBits, first_output + first * kLanes, signs);
        for (i64 group = first; group < std::min(first + kWordBits, groups); group++)
          at(word, group).set(kept[group - first], signs[group - first]);
      }
  }

  // A word for each of a tile's columns, whose bits are the rows from `row` on.
  static void load_columns(const BitRows& bits, i64 row, i64 column, Words (&tile)[kWordBits]) {
    for (int i = 0; i < kWordBits; i++) tile[i] = bits.load_run(row + i, column);
    interleave(tile);
    put_in_order(tile);
  }
};

// The entries of the triples of `inputs`, which are a word of them and a zero, `stride` vectors apart.
SPARSECL_INLINE void tabulate(const Floats (&inputs)[kWordBits + 1], Floats* table, int stride) {
  for (int triple = 0; triple < kTriples; triple++, table += kSums * stride) {
    const Floats a = inputs[3 * triple], b = inputs[3 * triple + 1], c = inputs[3 * triple + 2];
    const Floats pairs[] = {Floats{}, a, -a, b, b + a, b - a, -b, a - b, -a - b};
#pragma GCC unroll 9
    for (int i = 0; i < 9; i++) {
      table[i * stride] = pairs[i];
      if (triple + 1 < kTriples)
        table[(9 + i) * stride] = pairs[i] + c, table[(18 + i) * stride] = pairs[i] - c;
    }
  }
}

// Adds the entries of one word's first `triples` to each output's sums, or starts those afresh.
template <int kVectors, int kUsed = kTriples>
void add_word(const Codes* codes, i64 groups, i64 triples, const Floats* tables, bool afresh, Floats* sums) {
  if constexpr (constexpr int kFewer = (kUsed - 2) / 2 * 2; kFewer > 0)
    if (triples <= kFewer) return add_word<kVectors, kFewer>(codes, groups, triples, tables, afresh, sums);
  for (const Codes* end = codes + groups; codes < end; codes++) {
    __builtin_prefetch(codes + kCodesAhead);
#pragma GCC unroll 1
    for (int lane = 0; lane < kLanes; lane++, sums += kVectors) {
      Floats halves[kVectors][2];
#pragma GCC unroll 16
      for (int triple = 0; triple < kUsed; triple++) {
        const char* chosen = reinterpret_cast<const char*>(tables) + codes->offset(lane, triple) * kVectors;
        asm("" : "+r"(chosen));  // one pointer a triple, so that no load needs an index
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; v++) {
          const Floats entry = reinterpret_cast<const Floats*>(chosen)[triple * kSums * kVectors + v];
          halves[v][triple % 2] = triple < 2 ? entry : halves[v][triple % 2] + entry;
        }
      }
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; v++) {
        const Floats sum = halves[v][0] + halves[v][1];
        sums[v] = afresh ? sum : sums[v] + sum;
      }
    }
  }
}

template <class T>
struct Product {
  const T* x;
  T* y;
  i64 batch, inputs, outputs;
  float scale;

  // The block's outputs, for some vectors of samples from `first` on. `sums` has a vector for each pair.
  template <int kVectors = kMostVectors>
  void run(const CodeBlock& block, i64 first, i64 vectors, Floats* sums) const {
    if constexpr (kVectors > 1)
      if (vectors < kVectors) return run<kVectors - 1>(block, first, vectors, sums);
    Floats tables[kEntries * kVectors];
    if (!block.words) std::fill_n(sums, block.groups * kLanes * kVectors, Floats{});
    for (i64 word = 0; word < block.words; word++) {
      for (int v = 0; v < kVectors; v++)
        tabulate_word(first + v * kLanes, word * kWordBits, tables + v, kVectors);
      add_word<kVectors>(&block.at(word, 0), block.groups, ceil_div(inputs - word * kWordBits, 3), tables,
                         !word, sums);
    }
    for (int v = 0; v < kVectors; v++)
      for (i64 group = 0; group < block.groups; group++)
        write(sums + group * kLanes * kVectors + v, kVectors, first + v * kLanes,
              block.first_output + group * kLanes);
  }

  // Past the last sample it repeats that one, and past the last input it takes zeros.
  void tabulate_word(i64 sample, i64 input, Floats* table, int stride) const {
    Floats turned[kWordBits + 1];
    turned[kWordBits] = Floats{};
    for (i64 done = 0; done < kWordBits; done += kLanes) {
      const i64 left = inputs - input - done;
      Floats rows[kLanes] = {};
      if (left > 0) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; i++) {
          const T* from = x + std::min(sample + i, batch - 1) * inputs + input + done;
          __builtin_prefetch(from + std::min<i64>(kWordBits, left), 0, 2);
          rows[i] = load(from, left);
        }
      }
      transpose(rows);
      std::copy_n(rows, kLanes, turned + done);
    }
    tabulate(turned, table, stride);
  }

  SPARSECL_INLINE void write(const Floats* sums, i64 stride, i64 sample, i64 output) const {
    Floats rows[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; i++) rows[i] = sums[i * stride] * scale;
    transpose(rows);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; i++)
      if (sample + i < batch) {
        T* const to = y + (sample + i) * outputs + output;
        __builtin_prefetch(to + std::min<i64>(4 * kLanes, outputs - output), 1);
        store(to, rows[i], outputs - output);
      }
  }
};

void signed_batch(Buffer x, Buffer words, Buffer negative, i64 batch, i64 inputs, i64 outputs, float scale,
                  bool transposed, Buffer out) {
  const SignedRows matrix(words, negative, transposed ? inputs : outputs, transposed ? outputs : inputs);
  const i64 vectors = ceil_div(batch, kLanes), groups = ceil_div(outputs, kLanes);
  const i64 parts = part_count(vectors * (outputs + 64) * (inputs + kWordBits), kSignedWeightsPerThread);
  // Threads that share out the samples each make all codes, and those that share out the outputs all tables.
  i64 blocks = ceil_div(outputs, kMostOutputs);
  if (vectors < 2 * parts || (vectors < 8 * parts && outputs > 256 * parts)) blocks = round_up(blocks, parts);
  blocks = std::min(blocks, groups);
  with_float_type(x, [&](auto element) {
    using T = decltype(element);
    const Product<T> product{
        x.as<const T>(batch * inputs), out.as<T>(batch * outputs), batch, inputs, outputs, rounded<T>(scale)};
    if (!blocks || !vectors) return;
    parallel_parts(parts, [&](i64 part) {
      const i64 begin = blocks * vectors * part / parts, end = blocks * vectors * (part + 1) / parts;
      const i64 most = ceil_div(groups, blocks), word_count = ceil_div(inputs, kWordBits);
      const Scratch<Codes> codes(most * word_count + kCodesAhead);
      const Scratch<Floats> sums(most * kLanes * kMostVectors);
      for (i64 index = begin / vectors; index * vectors < end; index++) {
        const i64 first = groups * index / blocks;
        const CodeBlock block{codes.data(), first * kLanes, groups * (index + 1) / blocks - first,
                              word_count};
        transposed ? block.read_columns(matrix) : block.read_rows(matrix);
        const i64 last = std::min(end - index * vectors, vectors);
        for (i64 v = std::max<i64>(begin - index * vectors, 0); v < last; v += kMostVectors)
          product.run(block, v * kLanes, last - v, sums.data());
      }
    });
  });
}

const Exported exported("signed_batch", signed_batch);

}  // namespace
}  // namespace sparsecl
