// Runs parts on torch's OpenMP pool. The runtime is called by name, because Clang's pragmas would start a
// second one, whose idle threads spin against torch's. Outside Linux the kernels run on one thread.
#include "parallel.h"

#include <exception>
#include <mutex>

#ifdef __linux__
extern "C" {
void GOMP_parallel(void (*run)(void*), void* data, unsigned threads, unsigned flags);
int omp_get_max_threads();
int omp_get_num_threads();
int omp_get_thread_num();
int omp_in_parallel();
}

namespace sparsecl {

int thread_count() { return omp_in_parallel() ? 1 : omp_get_max_threads(); }

void share_parts(i64 parts, void (*run)(void* body, i64 part), void* body) {
  std::exception_ptr failure;
  std::mutex failing;
  auto take_share = [&] {
    const i64 threads = omp_get_num_threads(), thread = omp_get_thread_num();
    const auto first_of = [&](i64 taker) {
      return parts / threads * taker + std::min(taker, parts % threads);
    };
    for (i64 part = first_of(thread); part < first_of(thread + 1); part++) {
      try {
        run(body, part);
      } catch (...) {
        const std::lock_guard lock(failing);
        failure = std::current_exception();
      }
    }
  };
  GOMP_parallel([](void* erased) { (*static_cast<decltype(take_share)*>(erased))(); }, &take_share, 0, 0);
  if (failure) std::rethrow_exception(failure);
}

}  // namespace sparsecl
#else
int sparsecl::thread_count() { return 1; }

void sparsecl::share_parts(i64 parts, void (*run)(void* body, i64 part), void* body) {
  for (i64 part = 0; part < parts; part++) run(body, part);
}
#endif
