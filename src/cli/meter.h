// Clocks and ceilings: how long work takes on a device, and how fast that device can read and multiply.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "arch/device.h"
#include "formats/activations.h"

namespace blockscale::cli {

// Starts the index-th variant of some work: the same job on other memory. On a GPU it only enqueues.
using Work = std::function<void(int64_t index, void* stream)>;

// What it takes to find the caches cold at every call.
struct ColdCachePolicy {
  int64_t bytes_between_uses = 0;
  int64_t least_copies = 1;
  int64_t spare_bytes = 0;  // The memory that further copies may take.
};

class Meter {
 public:
  Meter() = default;
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;
  virtual ~Meter() = default;

  // The median time of a call, in a short burst that cycles through `variants`. The last call is of variant 0.
  virtual double median_us(int64_t variants, const Work& work) = 0;
  // Work that only reads. `data` is aligned to 256 bytes.
  virtual void read(const std::byte* data, int64_t bytes, void* stream) = 0;
  // Measured at the first call: BF16 on a GPU's tensor cores, and on the CPU its fastest instruction for the
  // activations.
  double flops_per_us() {
    if (flops_per_us_ == 0) flops_per_us_ = measure_flops_per_us();
    return flops_per_us_;
  }

  virtual ColdCachePolicy cold_cache_policy() const = 0;
  virtual void fill(std::byte* data, uint8_t value, int64_t bytes) = 0;

 private:
  virtual double measure_flops_per_us() = 0;

  double flops_per_us_ = 0;
};

inline double median(std::vector<double> samples) {
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

std::unique_ptr<Meter> make_cpu_meter(const Device& device, DType dtype, Activations activations);
std::unique_ptr<Meter> make_gpu_meter(const Device& device);  // Not in a CPU-only build.

inline std::unique_ptr<Meter> make_meter(const Device& device, DType dtype = DType::kF32,
                                         Activations activations = {}) {
#if BLOCKSCALE_HAS_CUDA
  if (!device.is_cpu()) return make_gpu_meter(device);
#endif
  return make_cpu_meter(device, dtype, activations);
}

}  // namespace blockscale::cli
