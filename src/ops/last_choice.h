#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace blockscale {

// Remembers which of some kernels was chosen for the last batch size, since a model's calls mostly repeat it. Threads
// that race only choose again.
class LastChoice {
 public:
  // `m` is at least 1.
  template <class Choose>
  size_t get(int64_t m, Choose choose) const {
    const std::atomic_ref word(word_);
    const uint64_t known = word.load(std::memory_order_relaxed);
    if (known >> 32 == static_cast<uint64_t>(m)) return static_cast<uint32_t>(known);
    const size_t index = choose();
    word.store(static_cast<uint64_t>(m) << 32 | index, std::memory_order_relaxed);
    return index;
  }

 private:
  alignas(std::atomic_ref<uint64_t>::required_alignment) mutable uint64_t word_ = 0;
};

}  // namespace blockscale
