#include "machine.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "exported.h"
#include "simd.h"

namespace sparsecl::sparse {

std::set<std::string> matrix_features() {
  std::set<std::string> features;
#ifdef __AVX512F__
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx);
  if (edx >> 22 & 1) features.insert("amx_bf16");
  if (edx >> 23 & 1) features.insert("avx512_fp16");
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
  if (eax >> 5 & 1) features.insert("avx512_bf16");
  if (eax >> 21 & 1) features.insert("amx_fp16");
  if (__builtin_cpu_is("amd")) features.insert("avx512_amd");
#endif
  return features;
}

namespace {

i64 lanes() { return kLanes; }

std::vector<std::string> list_matrix_features() {
  const std::set<std::string> features = matrix_features();
  return {features.begin(), features.end()};
}

const Exported exported[] = {
    {"lanes", lanes},
    {"matrix_features", list_matrix_features},
};

}  // namespace
}  // namespace sparsecl::sparse
