// Scaled dot-product attention in float32: the entry point, and the kernel for a query or two.
#include <tuple>

#include "arithmetic.h"
#include "exported.h"
#include "parallel.h"
#include "problem.h"

namespace sparsecl::attention {
namespace {

constexpr i64 kFewestTiledQueries = 4;  // with fewer, packing the keys costs more than it saves

float dot(const float* a, const float* b, i64 width) {
  Floats sums{};
  for (i64 d = 0; d < width; d += kLanes) sums += load(a + d, width - d) * load(b + d, width - d);
  return sum_lanes(sums);
}

void attend(const Problem& p, i64 batch, i64 head, i64 index, float* weights) {
  const i64 keys = p.causal ? std::min(p.keys, index + 1) : p.keys;
  const float *query = p.query.token(batch, head, index), *bias = p.bias.token(batch, head, index);
  const float *key = p.key.token(batch, p.key_head(head), 0),
              *value = p.value.token(batch, p.key_head(head), 0);
  const bool* allowed = p.allowed.token(batch, head, index);

  float top = std::numeric_limits<float>::lowest();
  for (i64 j = 0; j < keys; j++) {
    const float score = dot(query, key + j * p.key.token_stride, p.width) * p.scale + (bias ? bias[j] : 0);
    weights[j] = allowed && !allowed[j] ? -INFINITY : score;
    top = std::max(top, weights[j]);
  }
  store(weights + keys, splat(-INFINITY));
  Floats totals{};
  for (i64 j = 0; j < keys; j += kLanes) {
    const Floats weight = decay(load(weights + j) - top);
    store(weights + j, weight);
    totals += weight;
  }
  const float total = sum_lanes(totals), share = total == 0 ? 0 : 1 / total;

  constexpr int kVectors = 4;
  float* out = p.out.token(batch, head, index);
  for (i64 d = 0; d < p.value_width; d += kVectors * kLanes) {
    Floats sums[kVectors] = {};
    const i64 left = p.value_width - d;
    for (i64 j = 0; j < keys; j++)
      for (int v = 0; v < kVectors; v++)
        sums[v] += weights[j] * load(value + j * p.value.token_stride + d + v * kLanes, left - v * kLanes);
    for (int v = 0; v < kVectors; v++) store(out + d + v * kLanes, sums[v] * share, left - v * kLanes);
  }
}

// `sizes` are the first seven members of a `Problem`, then the layouts of the four inputs. `out` is
// `(batch, queries, heads, value_width)`.
void attention(std::vector<i64> sizes, Buffer query, Buffer key, Buffer value, Buffer mask, float scale,
               bool causal, bool int16, Buffer out) {
  require(sizes.size() == 7 + 4 * 4, "attention takes seven sizes and four layouts");
  for (int i = 0; i < 7; i++) require(sizes[i] > 0 && sizes[i] < 1 << 30, "attention takes no empty operand");
  Problem p{};
  std::tie(p.batch, p.heads, p.key_heads) = std::tie(sizes[0], sizes[1], sizes[2]);
  std::tie(p.queries, p.keys, p.width, p.value_width) = std::tie(sizes[3], sizes[4], sizes[5], sizes[6]);
  require(p.heads % p.key_heads == 0, "each head of keys must serve as many heads of queries");
  const i64 *layouts = sizes.data() + 7, row = p.heads * p.value_width;
  require(out.size / row / p.queries == p.batch, "attention got an output of the wrong size");
  const i64 out_layout[] = {0, p.queries * row, p.value_width, row};
  p.query = {query, layouts, {p.batch, p.heads, p.queries, p.width}};
  p.key = {key, layouts + 4, {p.batch, p.key_heads, p.keys, p.width}};
  p.value = {value, layouts + 8, {p.batch, p.key_heads, p.keys, p.value_width}};
  p.out = {out, out_layout, {p.batch, p.heads, p.queries, p.value_width}};
  if (mask.present && mask.dtype == DType::kBool)
    p.allowed = {mask, layouts + 12, {p.batch, p.heads, p.queries, p.keys}};
  else if (mask.present)
    p.bias = {mask, layouts + 12, {p.batch, p.heads, p.queries, p.keys}};
  p.scale = scale, p.causal = causal;

  // A bias of -1e38 would swallow the logarithm of a value's scale, which int16 adds to the score.
  if (p.queries >= kFewestTiledQueries) return attend_by_tile(p, int16 && !p.bias.data);
  attend_by_query(p);
}

const Exported exported("attention", attention);

}  // namespace

void attend_by_query(const Problem& p) {
  parallel_for(p.batch * p.heads * p.queries, (1 << 14) / (p.keys * p.width), [&](i64 begin, i64 end) {
    const Scratch<float> weights(p.keys + kLanes);
    for (i64 i = begin; i < end; i++)
      attend(p, i / p.queries / p.heads, i / p.queries % p.heads, i % p.queries, weights.data());
  });
}

}  // namespace sparsecl::attention
