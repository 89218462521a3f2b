#include "base/parallel.h"

#include <omp.h>

#include <atomic>
#include <exception>

namespace blockscale {

int thread_count() { return omp_get_max_threads(); }

void parallel_for(int64_t count, const std::function<void(int64_t, int)>& body) {
  std::atomic<bool> failed = false;
  std::exception_ptr first_error;
#pragma omp parallel for schedule(dynamic) num_threads(thread_count()) if (count > 1)
  for (int64_t index = 0; index < count; ++index) {
    if (failed) continue;
    try {
      body(index, omp_get_thread_num());
    } catch (...) {
      if (!failed.exchange(true)) first_error = std::current_exception();
    }
  }
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace blockscale
