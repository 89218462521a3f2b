#include "base/parallel.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <utility>

#include "base/cpu_quota.h"

namespace blockscale {
namespace {

thread_local int scoped_threads = 0;

// A forked child inherits libgomp's record of its threads but not the threads, and would wait for them for ever.
std::atomic<bool> pool_lost = false;

void watch_for_fork() {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, [] { pool_lost = true; });
}

// OpenMP and PyTorch count the host's cores, and threads past a container's quota only get it throttled.
int openmp_threads() {
  static const std::optional<int> quota = std::getenv("OMP_NUM_THREADS") != nullptr ? std::nullopt : cpu_quota();
  const int threads = omp_get_max_threads();
  return std::min(threads, quota.value_or(threads));
}

}  // namespace

int thread_count() { return scoped_threads > 0 ? scoped_threads : openmp_threads(); }

ThreadScope::ThreadScope(int threads) : previous_(std::exchange(scoped_threads, threads)) {}
ThreadScope::~ThreadScope() { scoped_threads = previous_; }

void parallel_for(int64_t count, const std::function<void(int64_t, int)>& body) {
  const int threads = thread_count();
  if (count <= 1 || threads == 1 || pool_lost) {
    for (int64_t index = 0; index < count; ++index) body(index, 0);
    return;
  }
  watch_for_fork();
  std::atomic<bool> failed = false;
  std::exception_ptr first_error;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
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
