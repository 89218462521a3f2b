#include "arch/cuda.h"

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/stat.h>

#include <fstream>

#include "arch/device.h"
#include "arch/driver_function.h"
#include "base/error.h"

namespace blockscale::cuda {
namespace {

struct Census {
  int devices = 0;
  cudaError_t code = cudaSuccess;
};

const Census& census() {
  static const Census result = [] {
    int devices = 0;
    const cudaError_t code = cudaGetDeviceCount(&devices);
    cudaGetLastError();
    return Census{code == cudaSuccess ? devices : 0, code};
  }();
  return result;
}

std::string_view remedy(cudaError_t code) {
  switch (code) {
    case cudaErrorNoKernelImageForDevice: return "; add this GPU's target to -DBLOCKSCALE_TARGETS and build again";
    case cudaErrorUnsupportedPtxVersion:
      return "; the driver is older than this build's nvcc, so it cannot compile its PTX: update the NVIDIA driver";
    case cudaErrorJitCompilerNotFound: return "; install the driver's compiler of PTX, libnvidia-ptxjitcompiler";
    case cudaErrorJitCompilationDisabled:
      return "; this GPU runs the portable kernels from PTX, so unset CUDA_DISABLE_PTX_JIT";
    case cudaErrorInsufficientDriver: return "; install or update the NVIDIA driver";
    case cudaErrorInvalidResourceHandle: return "; check that the stream is alive and belongs to this GPU";
    case cudaErrorIllegalAddress:
    case cudaErrorMisalignedAddress:
    case cudaErrorLaunchFailure: return "; earlier work on this GPU faulted, and compute-sanitizer can tell which";
    default: return "";
  }
}

std::string describe(cudaError_t code) {
  return fmt::format("{} ({}){}", cudaGetErrorName(code), cudaGetErrorString(code), remedy(code));
}

cudaPointerAttributes attributes_of(const void* pointer) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, pointer), "asking where a pointer points");
  return attributes;
}

// The size and the date of libcuda, which an update of the driver replaces. Empty if it cannot be found.
std::string driver_library_stamp() {
  Dl_info library{};
  struct stat file{};
  if (dladdr(driver_function<void>("cuGetErrorName"), &library) == 0 || stat(library.dli_fname, &file) != 0) return {};
  return fmt::format("library of {} bytes, dated {}", file.st_size, file.st_mtime);
}

}  // namespace

int device_count() { return census().devices; }

std::string why_no_device() {
  int driver_version = 0;
  if (cudaDriverGetVersion(&driver_version) == cudaSuccess && driver_version == 0) {
    return "no NVIDIA driver is installed";
  }
  return census().code == cudaSuccess ? "the driver reports no GPU" : describe(census().code);
}

std::string driver_identity() {
  int version = 0;
  check(cudaDriverGetVersion(&version), "asking for the driver's version");
  std::string module;
  std::getline(std::ifstream("/proc/driver/nvidia/version"), module);
  return fmt::format("{} {}", version, module.empty() ? driver_library_stamp() : module);  // WSL has no such file.
}

void check(int code, std::string_view doing) {
  if (code == cudaSuccess) return;
  cudaGetLastError();  // Or the next launch would report this failure as its own.
  fail(code == cudaErrorMemoryAllocation ? Status::kOutOfMemory : Status::kCuda, "{} failed: {}", doing,
       describe(static_cast<cudaError_t>(code)));
}

DeviceScope::DeviceScope(int ordinal) {
  if (ordinal == kCpuOrdinal) return;
  if (ordinal == kNominalOrdinal) fail(Status::kUnsupported, "nothing can run on a nominal device");
  int current = 0;
  check(cudaGetDevice(&current), "asking for the current GPU");
  if (current == ordinal) return;
  check(cudaSetDevice(ordinal), "making a GPU current");
  previous_ = current;
}

DeviceScope::~DeviceScope() {
  if (previous_ >= 0) cudaSetDevice(previous_);
}

Properties properties(int ordinal) {
  const std::string doing = fmt::format("querying GPU {}", ordinal);
  const auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, which, ordinal), doing);
    return value;
  };
  cudaDeviceProp chip{};
  check(cudaGetDeviceProperties(&chip, ordinal), doing);
  return {.name = chip.name,
          .sm = 10 * chip.major + chip.minor,
          .multiprocessors = chip.multiProcessorCount,
          .clock_khz = attribute(cudaDevAttrClockRate),
          .memory_clock_khz = attribute(cudaDevAttrMemoryClockRate),
          .memory_bus_bits = attribute(cudaDevAttrGlobalMemoryBusWidth),
          .l2_bytes = attribute(cudaDevAttrL2CacheSize)};
}

std::optional<int> owner_of(const void* pointer) {
  const cudaPointerAttributes attributes = attributes_of(pointer);
  return attributes.type == cudaMemoryTypeDevice ? std::optional(attributes.device) : std::nullopt;
}

bool is_managed(const void* pointer) { return attributes_of(pointer).type == cudaMemoryTypeManaged; }

bool finish_unless_captured(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "asking about a stream");
  if (status != cudaStreamCaptureStatusNone) return false;
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "waiting for a stream");
  return true;
}

void* allocate(int64_t bytes) {
  void* pointer = nullptr;
  check(cudaMalloc(&pointer, bytes), fmt::format("allocating {} bytes of GPU memory", bytes));
  return pointer;
}

void copy(void* to, const void* from, int64_t bytes) {
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault), "copying to or from the GPU");
  // From pageable memory cudaMemcpy returns once the bytes are staged, before they arrive.
  check(cudaStreamSynchronize(nullptr), "copying to or from the GPU");
}

// Failures are dropped: at exit the runtime may be gone already, and the memory with it.
void release(int ordinal, void* pointer) noexcept {
  int current = ordinal;
  cudaGetDevice(&current);
  if (current != ordinal) cudaSetDevice(ordinal);
  cudaFree(pointer);
  if (current != ordinal) cudaSetDevice(current);
  cudaGetLastError();
}

}  // namespace blockscale::cuda
