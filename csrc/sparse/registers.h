// Hints that keep the inner loops' values where they belong.
#pragma once

#include "simd.h"

#define SPARSECL_INLINE_LAMBDA __attribute__((always_inline))

namespace sparsecl::sparse {

// On x86 the compiler would rather load a vector again for each use, and loads are what these kernels lack.
template <class V>
SPARSECL_INLINE V in_register(V v) {
#ifdef __AVX2__
  asm("" : "+v"(v));
#endif
  return v;
}

// One base register: on Intel, an indexed address splits a multiply-add in two.
template <class T>
SPARSECL_INLINE T* as_base(T* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

}  // namespace sparsecl::sparse
