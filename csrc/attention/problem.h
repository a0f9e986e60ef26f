// The operands of one call of attention, checked against their memory.
#pragma once

#include <array>

#include "buffer.h"

namespace sparsecl::attention {

// A `(batch, heads, tokens, width)` tensor whose last dimension is contiguous.
template <class T>
struct Heads {
  T* data = nullptr;
  i64 batch_stride = 0, head_stride = 0, token_stride = 0;

  Heads() = default;

  // `layout` is the offset in `memory`, then the three strides.
  Heads(const Buffer& memory, const i64* layout, std::array<i64, 4> shape)
      : batch_stride(layout[1]), head_stride(layout[2]), token_stride(layout[3]) {
    __int128 end = __int128(layout[0]) + shape[3];
    for (int i = 0; i < 4; i++) require(layout[i] >= 0, "attention takes no negative stride");
    for (int i = 0; i < 3; i++) end += __int128(shape[i] - 1) * layout[i + 1];
    require(end <= memory.size, "an operand of attention reaches beyond its memory");
    data = memory.as<T>(memory.size) + layout[0];
  }

  T* token(i64 batch, i64 head, i64 index) const {
    return data + batch * batch_stride + head * head_stride + index * token_stride;
  }
};

struct Problem {
  i64 batch, heads, key_heads, queries, keys, width, value_width;
  Heads<const float> query, key, value;
  Heads<const bool> allowed;  // the mask is one of these two, or neither
  Heads<const float> bias;
  Heads<float> out;
  float scale;
  bool causal;

  i64 key_head(i64 head) const { return heads == key_heads ? head : head / (heads / key_heads); }
};

void attend_by_query(const Problem& problem);
void attend_by_tile(const Problem& problem, bool int16);

}  // namespace sparsecl::attention
