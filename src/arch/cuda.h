// The CUDA runtime, for host code that must also build without it. Every failure throws, with CUDA's name for it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace blockscale::cuda {

// 0 without a driver or a GPU, and in a CPU-only build.
int device_count();

// Why device_count() is 0.
std::string why_no_device();

// The newest CUDA that the driver serves, and the driver's own version where the system tells it.
std::string driver_identity();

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

struct Properties {
  std::string name;
  int sm = 0;
  int multiprocessors = 0;
  int clock_khz = 0;
  int memory_clock_khz = 0;
  int memory_bus_bits = 0;
  int l2_bytes = 0;
};

Properties properties(int ordinal);

// The GPU whose memory `pointer` is in; nothing for memory that the host can read, pinned and managed included.
std::optional<int> owner_of(const void* pointer);
bool is_managed(const void* pointer);

// Waits for the stream's work. Returns false, at once, if the stream is being captured.
bool finish_unless_captured(void* stream);

// On the current GPU. buffer.h wraps these.
void* allocate(int64_t bytes);
void copy(void* to, const void* from, int64_t bytes);
void release(int ordinal, void* pointer) noexcept;

}  // namespace blockscale::cuda
