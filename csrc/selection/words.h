// From elements to the words of bits that mark them, and back.
#pragma once

#include "keys.h"

namespace sparsecl::selection {

// These two hold for NaN, which ranks highest. The bound is a number.
SPARSECL_INLINE LaneBits reaching(Floats v, Floats bound) {
#ifdef __AVX512F__
  return widened(_mm512_cmp_ps_mask(bound, v, _CMP_NGT_UQ));
#else
  return to_bits(v < bound) ^ kAllLanes;
#endif
}

SPARSECL_INLINE LaneBits exceeding(Floats v, Floats bound) {
#ifdef __AVX512F__
  return widened(_mm512_cmp_ps_mask(bound, v, _CMP_NGE_UQ));
#else
  return to_bits(v <= bound) ^ kAllLanes;
#endif
}

// Bit i is `test` of element i, for a word's worth of them.
template <class T, class Test>
SPARSECL_INLINE uint32_t word_of(const T* x, Test test) {
#ifdef __AVX512F__
  return _mm512_kunpackw(test(load(x + kLanes)), test(load(x)));
#else
  uint32_t word = 0;
#pragma GCC unroll 8
  for (int i = 0; i < kWordBits; i += kLanes) word |= test(load(x + i)) << i;
  return word;
#endif
}

SPARSECL_INLINE uint32_t without_lowest(uint32_t bits, int count) {
#ifdef __BMI2__
  return _pdep_u32(~0u << count, bits);
#else
  while (count--) bits &= bits - 1;
  return bits;
#endif
}

inline void set_bits(uint32_t* words, i64 begin, i64 end) {
  if (begin >= end) return;
  const size_t first = size_t(begin) / kWordBits, last = size_t(end - 1) / kWordBits;
  const uint32_t head = ~0u << begin % kWordBits, tail = ~0u >> (-end & (kWordBits - 1));
  if (first == last) return void(words[first] |= head & tail);
  words[first] |= head, words[last] |= tail;
  std::fill(words + first + 1, words + last, ~0u);
}

// Copies a word's worth of elements, with zeros where its bits are clear. Halves are not widened for this.
template <class T>
SPARSECL_INLINE void copy_marked(const T* from, uint32_t word, T* to) {
  constexpr int kStep = sizeof(Floats) / sizeof(T);
#pragma GCC unroll 8
  for (int i = 0; i < kWordBits; i += kStep) {
    Words v = load_as<Words>(from + i);
#ifdef __AVX512F__
    v = (Words)(sizeof(T) == 4 ? _mm512_maskz_mov_epi32(word >> i, (__m512i)v)
                               : _mm512_maskz_mov_epi16(word, (__m512i)v));
#else
    using Halves = uint16_t __attribute__((vector_size(sizeof v)));
    const uint16_t bits = word >> i;
    if constexpr (sizeof(T) == 4)
      v &= ~(Words)((word & splat(1u) << (Words)(kLane + i)) == 0);
    else
      v &= ~(Words)((bits & (Halves)(splat(0x20001u) << 2 * (Words)kLane)) == 0);
#endif
    std::memcpy(to + i, &v, sizeof v);
  }
}

}  // namespace sparsecl::selection
