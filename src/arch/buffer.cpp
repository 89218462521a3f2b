#include "arch/buffer.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "arch/cuda.h"
#include "base/error.h"

namespace blockscale {
namespace {

void* allocate_on_host(int64_t bytes) {
  // Weights are streamed from end to end at every call, which huge pages spare a TLB miss every 4 KiB.
  constexpr int64_t kHugePageBytes = int64_t{2} << 20;
  const bool large = bytes >= 4 * kHugePageBytes;
  void* pointer = nullptr;
  if (posix_memalign(&pointer, large ? kHugePageBytes : kBufferAlignment, bytes) != 0) {
    fail(Status::kOutOfMemory, "could not allocate {} bytes of host memory", bytes);
  }
  if (large) madvise(pointer, bytes, MADV_HUGEPAGE);
  return pointer;
}

}  // namespace

Buffer::Buffer(const Device& device, int64_t bytes) : data_(nullptr, Free{device.ordinal}), bytes_(bytes) {
  if (bytes < 0) fail(Status::kInternal, "a buffer of {} bytes was asked for", bytes);
  if (bytes == 0) return;
  const cuda::DeviceScope scope(device.ordinal);
  data_.reset(static_cast<std::byte*>(device.is_cpu() ? allocate_on_host(bytes) : cuda::allocate(bytes)));
}

void Buffer::Free::operator()(std::byte* data) const {
  if (ordinal == kCpuOrdinal) {
    std::free(data);
  } else {
    cuda::release(ordinal, data);
  }
}

void copy_bytes(const Device& device, void* to, const void* from, int64_t bytes) {
  if (bytes == 0) return;
  if (device.is_cpu()) {
    std::memcpy(to, from, bytes);
  } else {
    const cuda::DeviceScope scope(device.ordinal);
    cuda::copy(to, from, bytes);
  }
}

}  // namespace blockscale
