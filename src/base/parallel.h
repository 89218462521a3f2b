#pragma once

#include <cstdint>
#include <functional>

namespace blockscale {

// How many threads parallel_for uses at most.
int thread_count();

// Sets thread_count() on this thread until the end of the scope.
class ThreadScope {
 public:
  explicit ThreadScope(int threads);
  ~ThreadScope();
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;

 private:
  int previous_;
};

// Calls body(index, thread) for every index in [0, count), with thread in [0, thread_count()). Indices are handed out
// one at a time, so each should be a sizeable piece of work. The first exception is rethrown on the calling thread.
void parallel_for(int64_t count, const std::function<void(int64_t index, int thread)>& body);

}  // namespace blockscale
