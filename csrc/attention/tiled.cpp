// Attention for a tile of queries at a time, over blocks of keys, with a running softmax.
//
// Queries lie along the lanes. The softmax then needs no sum across lanes, and its weights leave in the
// layout that the second product reads.
#include "arithmetic.h"
#include "parallel.h"
#include "problem.h"

namespace sparsecl::attention {
namespace {

constexpr int kVectors = 2, kTileQueries = kVectors * kLanes;
constexpr int kRows = kRegisters / 4;  // of the microkernel, whose sums take half of the registers
constexpr float kLowest = std::numeric_limits<float>::lowest();

// A bool mask as one word for each tile and key, with a bit a query. Heads usually share it.
class MaskWords {
 public:
  explicit MaskWords(const Problem& p)
      : keys_(p.keys),
        batch_(p.allowed.batch_stride ? p.batch : 1),
        heads_(p.allowed.head_stride ? p.heads : 1),
        tiles_(p.allowed.token_stride ? ceil_div(p.queries, kTileQueries) : 1),
        words_(batch_ * heads_ * tiles_ * keys_) {
    parallel_for(batch_ * heads_ * tiles_, 2048 / keys_, [&](i64 begin, i64 end) {
      for (i64 i = begin; i < end; i++) fill(p, i / tiles_ / heads_, i / tiles_ % heads_, i % tiles_);
    });
  }

  uint32_t* of(i64 batch, i64 head, i64 tile) const {
    return &words_[((batch % batch_ * heads_ + head % heads_) * tiles_ + tile % tiles_) * keys_];
  }

 private:
  void fill(const Problem& p, i64 batch, i64 head, i64 tile) const {
    uint32_t* __restrict words = of(batch, head, tile);
    std::fill_n(words, keys_, p.allowed.data ? 0 : ~0u);
    if (!p.allowed.data) return;
    const i64 first = tile * kTileQueries, keys = keys_;
    const i64 rows = p.allowed.token_stride ? std::min<i64>(kTileQueries, p.queries - first) : 1;
    for (i64 q = 0; q < rows; q++) {
      const auto* row = reinterpret_cast<const uint8_t*>(p.allowed.token(batch, head, first + q));
      const uint32_t bits = p.allowed.token_stride ? 1u << q : ~0u;
      for (i64 j = 0; j < keys; j++) words[j] |= row[j] ? bits : 0;
    }
  }

  const i64 keys_, batch_, heads_, tiles_;
  const Scratch<uint32_t> words_;
};

// sums[r] = the sum over i of left[r * row_stride + i * step] * right[i].
template <class Numbers, int kUsed>
SPARSECL_INLINE void microkernel(const uint32_t* left, i64 row_stride, i64 step, const Words* right,
                                 i64 depth, typename Numbers::Sums (&sums)[kRows][kUsed]) {
  do {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; r++) {
      const Words word = splat(left[r * row_stride]);
      for (int v = 0; v < kUsed; v++) Numbers::add_products(sums[r][v], word, right[v]);
    }
    left += step, right += kVectors;
  } while (--depth);
}

// One thread's packed operands.
template <class Numbers>
class Tiles {
 public:
  Tiles(const Problem& problem, const MaskWords& mask)
      : p(problem),
        mask_(mask),
        depth_(round_up(p.width, kPerWord * kLanes) / kPerWord),
        value_words_(round_up(p.value_width, kLanes)),
        padded_keys_(round_up(p.keys, kRows)),
        score_bits_(Numbers::score_bits(p.width)),
        keys_(padded_keys_ * depth_),
        values_(padded_keys_ / kPerWord * value_words_),
        query_rows_(kLanes * depth_),
        allowed_(padded_keys_),
        key_units_(padded_keys_),
        value_scales_(padded_keys_),
        queries_(depth_ * kVectors),
        weights_(kBlockKeys / kPerWord * kVectors),
        scores_(kBlockKeys * kVectors),
        outputs_(value_words_ * kVectors) {}

  void attend(i64 batch, i64 head, i64 tile) {
    if (batch != batch_ || p.key_head(head) != p.key_head(head_)) packed_keys_ = 0;
    if (batch != batch_ || head != head_) prefetched_ = 0;
    batch_ = batch, head_ = head, first_query_ = tile * kTileQueries;
    query_count_ = std::min<i64>(kTileQueries, p.queries - first_query_);
    const auto [begin, end] = visible_keys(mask_.of(batch, head, tile));
    pack_keys(end);
    query_count_ > kLanes ? attend<kVectors>(begin, end) : attend<1>(begin, end);
  }

 private:
  static constexpr int kPerWord = Numbers::kPerWord;

  // Fills `allowed_`, and returns the keys outside which the tile sees none: padding costs nothing.
  std::pair<i64, i64> visible_keys(const uint32_t* words) {
    i64 begin = 0, end = p.causal ? std::min(p.keys, first_query_ + query_count_) : p.keys;
    while (end > 0 && !words[end - 1]) end--;
    while (begin < end && !words[begin]) begin++;
    std::copy_n(words, end, allowed_.data());
    std::fill(&allowed_[end], &allowed_[round_up(end, kRows)], 0);
    if (p.causal)
      for (i64 j = first_query_; j < end; j++) allowed_[j] &= ~0u << (j - first_query_);
    return {begin / kRows * kRows, round_up(end, kRows)};
  }

  // Packs a query or a key, and returns its unit. Both pair their numbers alike, so any pairing serves.
  SPARSECL_INLINE float pack_token(const float* token, uint32_t* to) const {
    const i64 width = p.width, depth = depth_;
    const TokenScale scale = Numbers::scale_of(token, width, score_bits_);
    for (i64 word = 0; word < depth; word += kLanes) {
      Floats numbers[kPerWord];
      for (i64 i = 0, d = word * kPerWord; i < kPerWord; i++, d += kLanes)
        numbers[i] = load(token + d, width - d) * scale.factor;
      store(to + word, Numbers::pack(numbers));
    }
    return scale.unit;
  }

  // Brings the head's packed keys and values up to `end`. The last key stands in for those beyond it.
  void pack_keys(i64 end) {
    const i64 head = p.key_head(head_), width = p.value_width;
    for (i64 j = packed_keys_; j < end; j += kPerWord) {
      const float* values[kPerWord];
      for (int i = 0; i < kPerWord; i++) {
        const i64 token = std::min(j + i, p.keys - 1);
        key_units_[j + i] = pack_token(p.key.token(batch_, head, token), &keys_[(j + i) * depth_]);
        values[i] = p.value.token(batch_, head, token);
        value_scales_[j + i] = Numbers::scale_of(values[i], width, Numbers::kValueBits);
      }
      for (i64 d = 0; d < width; d += kLanes) {
        Floats numbers[kPerWord];
        for (int i = 0; i < kPerWord; i++)
          numbers[i] = load(values[i] + d, width - d) * value_scales_[j + i].factor;
        store(&values_[j / kPerWord * value_words_ + d], Numbers::pack(numbers));
      }
    }
    packed_keys_ = std::max(packed_keys_, end);
  }

  // A head's tokens lie too far apart for the hardware to prefetch, and waiting took a quarter of the time.
  void prefetch_token_of_next_head() {
    const bool wraps = head_ + 1 == p.heads;
    const i64 batch = batch_ + wraps, head = wraps ? 0 : head_ + 1, token = prefetched_++;
    const auto prefetch = [](const float* numbers, i64 width) {
      for (i64 d = 0; d < width; d += 16) __builtin_prefetch(numbers + d, 0, 2);
    };
    if (batch == p.batch) return;
    if (token < p.queries) {
      prefetch(p.query.token(batch, head, token), p.width);
      prefetch(p.out.token(batch, head, token), p.value_width);
    }
    if (token < p.keys) {
      prefetch(p.key.token(batch, p.key_head(head), token), p.width);
      prefetch(p.value.token(batch, p.key_head(head), token), p.value_width);
    }
  }

  i64 query_at(int vector, int lane) const {
    return first_query_ + std::min<i64>(vector * kLanes + lane, query_count_ - 1);
  }

  // Returns what turns each query's sums into scores.
  Floats pack_queries(int vector) {
    float units[kLanes];
    for (int lane = 0; lane < kLanes; lane++)
      units[lane] =
          pack_token(p.query.token(batch_, head_, query_at(vector, lane)), &query_rows_[lane * depth_]);
    for (i64 word = 0; word < depth_; word += kLanes) {
      Words block[kLanes];
      for (int i = 0; i < kLanes; i++) block[i] = load(&query_rows_[i * depth_ + word]);
      transpose(block);
      for (int i = 0; i < kLanes; i++) queries_[(word + i) * kVectors + vector] = block[i];
    }
    return load(units) * p.scale;
  }

  // Starts a block's scores at the additive mask.
  void load_bias(int vector, i64 first, i64 count) {
    for (i64 j = 0; j < count; j += kLanes) {
      Floats block[kLanes];
      for (int i = 0; i < kLanes; i++)
        block[i] = load(p.bias.token(batch_, head_, query_at(vector, i)) + first + j, p.keys - first - j);
      transpose(block);
      for (int i = 0; i < kLanes; i++) scores_[(j + i) * kVectors + vector] = block[i];
    }
  }

  // A value's unit joins its key's score as a logarithm, so that the weights are rounded with it inside.
  template <int kUsed>
  SPARSECL_INLINE void score(i64 first, i64 count, const Floats (&query_units)[kUsed],
                             Floats (&tops)[kUsed]) {
    const bool has_bias = kPerWord == 1 && p.bias.data;
    for (int v = 0; v < kUsed && has_bias; v++) load_bias(v, first, count);
    Floats* scores = scores_.data();
    for (i64 j = first; j < first + count; j += kRows) {
      typename Numbers::Sums sums[kRows][kUsed] = {};
      prefetch_token_of_next_head();
      microkernel<Numbers>(&keys_[j * depth_], depth_, 1, queries_.data(), depth_, sums);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; r++, scores += kVectors)
        for (int v = 0; v < kUsed; v++) {
          const Floats offset = has_bias ? scores[v] : splat(value_scales_[j + r].log_unit);
          const Floats sum = Numbers::total(sums[r][v]) * query_units[v] * key_units_[j + r] + offset;
          scores[v] = select(allowed_[j + r] >> v * kLanes, sum, splat(-INFINITY));
          tops[v] = maximum(scores[v], tops[v]);
        }
    }
  }

  // Packs a block's weights, relative to its own largest, and returns their sum.
  SPARSECL_INLINE Floats weigh(int vector, i64 first, i64 count, Floats top) {
    Floats totals[kPerWord] = {};
    const Floats* scores = &scores_[vector];
    const TokenScale* scales = &value_scales_[first];
    Words* packed = &weights_[vector];
    for (i64 j = 0; j < count; j += kPerWord, packed += kVectors) {
      Floats weights[kPerWord];
      for (int i = 0; i < kPerWord; i++) {
        weights[i] = Numbers::weight(scores[(j + i) * kVectors] - top);
        totals[i] += weights[i] * scales[j + i].factor;
      }
      *packed = Numbers::pack(weights);
    }
    return kPerWord == 1 ? totals[0] : totals[0] + totals[kPerWord - 1];
  }

  template <int kUsed>
  void attend(i64 begin, i64 end) {
    Floats query_units[kUsed], tops[kUsed], totals[kUsed] = {};
    for (int v = 0; v < kUsed; v++) query_units[v] = pack_queries(v), tops[v] = splat(kLowest);
    std::fill_n(outputs_.data(), value_words_ * kVectors, Floats{});

    for (i64 first = begin; first < end; first += kBlockKeys) {
      const i64 count = std::min<i64>(kBlockKeys, end - first);
      Floats block_tops[kUsed], earlier[kUsed], latest[kUsed];
      std::fill_n(block_tops, kUsed, splat(kLowest));
      score(first, count, query_units, block_tops);
      for (int v = 0; v < kUsed; v++) {
        const Floats top = maximum(tops[v], block_tops[v]);
        earlier[v] = decay(tops[v] - top), latest[v] = decay(block_tops[v] - top), tops[v] = top;
        totals[v] = totals[v] * earlier[v] + weigh(v, first, count, block_tops[v]) * latest[v];
      }
      Floats* outputs = outputs_.data();
      for (i64 d = 0; d < p.value_width; d += kRows) {
        typename Numbers::Sums sums[kRows][kUsed] = {};
        const uint32_t* values = &values_[first / kPerWord * value_words_ + d];
        prefetch_token_of_next_head();
        prefetch_token_of_next_head();
        microkernel<Numbers>(values, 1, value_words_, weights_.data(), count / kPerWord, sums);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; r++, outputs += kVectors)
          for (int v = 0; v < kUsed; v++)
            outputs[v] = outputs[v] * earlier[v] + Numbers::total(sums[r][v]) * latest[v];
      }
    }
    for (int v = 0; v < kUsed; v++) write(v, totals[v] == 0 ? Floats{} : 1 / totals[v]);
  }

  void write(int vector, Floats shares) {
    const i64 rows = query_count_ - vector * kLanes, width = p.value_width, stride = p.out.token_stride;
    float* out = p.out.token(batch_, head_, first_query_ + vector * kLanes);
    for (i64 d = 0; d < width; d += kLanes) {
      Floats block[kLanes];
      for (int i = 0; i < kLanes; i++) block[i] = outputs_[(d + i) * kVectors + vector] * shares;
      transpose(block);
      for (int i = 0; i < kLanes; i++)
        if (i < rows) store(out + i * stride + d, block[i], width - d);
    }
  }

  const Problem p;
  const MaskWords& mask_;
  const i64 depth_, value_words_, padded_keys_;
  const int score_bits_;
  const Scratch<uint32_t> keys_, values_, query_rows_, allowed_;
  const Scratch<float> key_units_;
  const Scratch<TokenScale> value_scales_;
  const Scratch<Words> queries_, weights_;
  const Scratch<Floats> scores_, outputs_;
  i64 batch_ = 0, head_ = 0, packed_keys_ = 0, prefetched_ = 0, first_query_ = 0, query_count_ = 0;
};

template <class Numbers>
void attend_in(const Problem& p) {
  const MaskWords mask(p);
  const i64 tiles = ceil_div(p.queries, kTileQueries);
  parallel_for(p.batch * p.heads * tiles, 4096 / (p.keys * p.width), [&](i64 begin, i64 end) {
    Tiles<Numbers> worker(p, mask);
    for (i64 i = begin; i < end; i++) worker.attend(i / tiles / p.heads, i / tiles % p.heads, i % tiles);
  });
}

}  // namespace

void attend_by_tile(const Problem& p, bool int16) { int16 ? attend_in<Int16>(p) : attend_in<Float32>(p); }

}  // namespace sparsecl::attention
