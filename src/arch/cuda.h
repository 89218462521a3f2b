// The CUDA runtime, for host code that must also build without it. Every failure throws, with CUDA's name for it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace blockscale::cuda {

// 0 without a driver or a GPU, and in a CPU-only build.
int device_count();

// Why device_count() is 0.
std::string why_no_device();

// Throws unless `code` is cudaSuccess. `doing` completes "... failed", as in "launching sm90_x on NVIDIA H100".
void check(int code, std::string_view doing);

// Makes a GPU current until the end of the scope. Does nothing for kCpuOrdinal.
class DeviceScope {
 public:
  explicit DeviceScope(int ordinal);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int previous_ = -1;
};

}  // namespace blockscale::cuda
