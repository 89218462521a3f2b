#pragma once

#include <cstdint>
#include <functional>

namespace blockscale {

// How many threads parallel_for uses at most.
int thread_count();

// Calls body(index, thread) for every index in [0, count), with thread in [0, thread_count()). Indices are handed out
// one at a time, so each should be a sizeable piece of work. The first exception is rethrown on the calling thread.
void parallel_for(int64_t count, const std::function<void(int64_t index, int thread)>& body);

}  // namespace blockscale
