// The arrays of one call, in so many copies on the device that each has left the cache before its turn comes again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "arch/buffer.h"
#include "harness/workloads/workload.h"

namespace blockscale {

class Arena {
 public:
  // A place in every copy, aligned to kBufferAlignment.
  struct Array {
    int64_t offset = 0;
  };

  explicit Arena(const RunSettings& settings) : settings_(settings) {}

  // It starts as NaNs, so that an output which is not written shows.
  Array add(int64_t bytes);
  Array add(const void* data, int64_t bytes);
  Array add(const HiddenStates& states) { return add(states.values.data(), states.values.bytes()); }
  // What each copy starts with, in host memory. It moves when an array is added.
  std::byte* initial(Array array) { return initial_.data() + array.offset; }

  // All copies share it, as a model's layers do.
  Workspace workspace(int64_t bytes);

  struct Launch {
    TimedCall call;                 // Takes its arrays from at().
    std::function<double()> error;  // Takes them from result().
    double tolerance = 0;
    bool repeatable = true;  // False if a call reads what the one before it wrote.
  };
  // Checks one call, times many, and checks the last of them. No array may be added afterwards.
  Outcome measure(const Launch& launch);

  template <class T = std::byte>
  T* at(Array array, int64_t copy) const {
    return reinterpret_cast<T*>(copies_.data() + copy * std::ssize(initial_) + array.offset);
  }
  template <class T = std::byte>
  const T* result(Array array) const {
    return reinterpret_cast<const T*>(result_.data() + array.offset);
  }

 private:
  void make_copies();
  void reset_first_copy();
  double error_of_first_copy(const Launch& launch);

  const RunSettings& settings_;
  std::vector<std::byte> initial_;
  Buffer copies_;
  int64_t count_ = 0;
  Buffer workspace_;
  Buffer result_;
};

}  // namespace blockscale
