// The hash of ops/fingerprint/reference.py, which a masked layer takes of each new mask.
#include <algorithm>

#include "exported.h"

namespace sparsecl {
namespace {

constexpr i64 kBits = 32, kBlanks = 8, kWordsAtOnce = 1 << 20;
constexpr uint32_t kGolden = 0x9E3779B9, kMix = 0x2C1B3C6D;

template <class T>
uint32_t add_words(uint32_t total, const T* words, i64 count) {
  for (i64 first = 0; first < std::max<i64>(count, 1); first += kWordsAtOnce) {
    total *= kMix;
    for (uint32_t i = 0, length = std::min(count - first, kWordsAtOnce); i < length; i++) {
      uint32_t mixed = (i + 1) * kGolden ^ uint32_t(words[first + i]);
      for (int round = 0; round < 2; round++) mixed = (mixed ^ int32_t(mixed) >> 15) * kMix;
      total += mixed;
    }
  }
  return total;
}

void fingerprint(std::vector<Buffer> tensors, Buffer out) {
  uint32_t total = 0;
  for (const Buffer& each : tensors)
    total = each.dtype == DType::kInt16 ? add_words(total, each.as<const int16_t>(each.size), each.size)
                                        : add_words(total, each.as<const int32_t>(each.size), each.size);
  float* pairs = out.as<float>(2 * kBits + kBlanks);
  for (int bit = 0; bit < kBits; bit++) pairs[bit] = total >> bit & 1, pairs[kBits + bit] = 1 - pairs[bit];
  std::fill_n(pairs + 2 * kBits, kBlanks, 0.f);
}

const Exported exported("fingerprint", fingerprint);

}  // namespace
}  // namespace sparsecl
