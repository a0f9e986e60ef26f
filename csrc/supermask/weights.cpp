// Dense weights under one supermask, and back to their bits.
#include <atomic>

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

// Packs `bits_of(vector)` over the elements of `from`. Spare bits are unspecified.
template <class T, class BitsOf>
SPARSECL_INLINE void pack(const T* from, i64 count, i64 first_word, i64 last_word, uint32_t* words,
                          BitsOf bits_of) {
  const i64 whole = std::min(last_word, count / kWordBits);
  const auto pack_word = [&](const T* elements) {
    uint32_t word = 0;
#pragma GCC unroll 8
    for (int i = 0; i < kWordBits; i += kLanes) word |= bits_of(load(elements + i)) << i;
    return word;
  };
  for (i64 word = first_word; word < whole; word++) words[word] = pack_word(from + word * kWordBits);
  if (whole == last_word) return;
  T padded[kWordBits];
  for (i64 i = 0; i < kWordBits; i++) padded[i] = from[std::min(whole * kWordBits + i, count - 1)];
  words[whole] = pack_word(padded);
}

// Packs the weights' signs and, given scores, which of those are not below the threshold. Returns the
// magnitude that all weights share, or NaN.
float pack_signed(Buffer weight, Buffer scores, float threshold, Buffer kept, Buffer negative) {
  const i64 count = weight.size, size = ceil_div(count, kWordBits);
  require(count > 0, "pack_signed needs a weight");
  uint32_t *signs = negative.as<uint32_t>(size), *mask = scores.present ? kept.as<uint32_t>(size) : nullptr;
  return with_float_type(weight, [&](auto element) {
    using T = decltype(element);
    const T *w = weight.as<const T>(count), *s = scores.as_optional<const T>(count);
    const float magnitude = __builtin_fabsf(to_float(w[0])), least = rounded<T>(threshold);
    // Weights of different magnitudes nearly always show it at once.
    if (__builtin_fabsf(to_float(w[count - 1])) != magnitude) return __builtin_nanf("");
    std::atomic<bool> shared = true;
    parallel_for(size, kVectorsPerThread * kLanes / kWordBits, [&](i64 begin, i64 end) {
      Ints differences = {};
      pack(w, count, begin, end, signs, [&](Floats v) {
        differences |= (Ints)v ^ (Ints)splat(magnitude);
        return to_bits((Ints)v < 0);
      });
      if (to_bits((differences & INT32_MAX) != 0)) shared = false;
      if (s) pack(s, count, begin, end, mask, [=](Floats v) { return to_bits(v < least) ^ kAllLanes; });
    });
    return shared ? magnitude : __builtin_nanf("");
  });
}

const Exported exported[] = {
    {"supermask", supermask},
    {"pack_signed", pack_signed},
    {"signed_weight", signed_weight},
};

}  // namespace
}  // namespace sparsecl
