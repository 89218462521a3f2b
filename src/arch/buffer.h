// Memory on the CPU or on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "arch/device.h"

namespace blockscale {

inline constexpr int64_t kBufferAlignment = 256;

// Uninitialised, and aligned to kBufferAlignment.
class Buffer {
 public:
  Buffer() = default;
  Buffer(const Device& device, int64_t bytes);

  std::byte* data() const { return data_.get(); }
  template <class T>
  T* as() const {
    return reinterpret_cast<T*>(data());
  }
  int64_t bytes() const { return bytes_; }

 private:
  struct Free {
    int ordinal;
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Free> data_;
  int64_t bytes_ = 0;
};

// Between host memory and `device`'s, or within either. Ordered on the default stream, and complete on return.
void copy_bytes(const Device& device, void* to, const void* from, int64_t bytes);

}  // namespace blockscale
