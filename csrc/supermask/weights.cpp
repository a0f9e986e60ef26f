// Dense weights under one supermask.
#include "exported.h"
#include "parallel.h"
#include "tables.h"

namespace sparsecl {
namespace {

constexpr i64 kVectorsPerThread = (1 << 15) / kLanes;

// Stores `vector_at(index, left)` over `count` elements.
template <class T, class VectorAt>
void fill(T* out, i64 count, VectorAt vector_at) {
  parallel_for(ceil_div(count, kLanes), kVectorsPerThread, [=](i64 begin, i64 end) {
    const i64 whole = std::min(end, count / kLanes) * kLanes;
    const VectorAt local = vector_at;  // a local copy stays in registers across the stores
    T* const to = out;
    for (i64 i = begin * kLanes; i < whole; i += kLanes) store(to + i, local(i, kLanes));
    if (whole < end * kLanes) store(to + whole, local(whole, count - whole), count - whole);
  });
}

void supermask(Buffer weight, Buffer scores, float threshold, Buffer out) {
  with_float_type(weight, [&](auto element) {
    using T = decltype(element);
    const i64 count = weight.size;
    const T* w = weight.as<const T>(count);
    const T* s = scores.as<const T>(count);
    const float least = rounded<T>(threshold);
    fill(out.as<T>(count), count, [=](i64 i, i64 left) {
      const Floats value = load(w + i, left);
      return load(s + i, left) < least ? Floats{} : value;
    });
  });
}

void signed_weight(Buffer words, Buffer negative, float scale, Buffer out) {
  const i64 count = out.size, size = ceil_div(count, kWordBits);
  const auto *kept = words.as<const uint32_t>(size), *signs = negative.as<const uint32_t>(size);
  with_float_type(out, [&](auto element) {
    fill(out.as<decltype(element)>(count), count, [=](i64 i, i64) {
      return select(lane_bits(kept, i), select(lane_bits(signs, i), splat(-scale), splat(scale)), Floats{});
    });
  });
}

const Exported exported[] = {
    {"supermask", supermask},
    {"signed_weight", signed_weight},
};

}  // namespace
}  // namespace sparsecl
