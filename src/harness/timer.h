// Clocks and ceilings: how long work takes on a device, and how fast that device can read and multiply.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "arch/device.h"
#include "formats/input_quant.h"

namespace blockscale {

struct MmaProbe;

// Starts the index-th variant of some work: the same job on other memory. On a GPU it only enqueues.
using TimedCall = std::function<void(int64_t index, void* stream)>;

// What it takes to find the caches cold at every call.
struct ColdCachePolicy {
  int64_t bytes_between_uses = 0;
  int64_t least_copies = 1;
  int64_t spare_bytes = 0;  // The memory that further copies may take.
};

inline constexpr uint8_t kPoison = 0xFF;  // A NaN in every type, and one that no arithmetic makes.
inline constexpr int64_t kMaxTimedCalls = 1'000'000;

// How many calls to make. What is not given is chosen by the time of one.
struct Repeats {
  std::optional<int64_t> warmups;
  std::optional<int64_t> calls;
  std::optional<double> burst_us;  // In place of `calls`.
  int64_t least_calls = 1;
};

// Of one call.
struct Timing {
  double median_us = 0;
  double min_us = 0;
  double max_us = 0;
  double spread = 0;  // From the first quartile to the third, as a share of the median.
  int64_t calls = 0;
};

inline Timing summarize(std::vector<double> samples_us, int64_t calls) {
  std::ranges::sort(samples_us);
  const size_t count = samples_us.size();
  const double median_us = samples_us[count / 2];
  const double spread = (samples_us[count - 1 - count / 4] - samples_us[count / 4]) / median_us;
  return {median_us, samples_us.front(), samples_us.back(), spread, calls};
}

// The least time that the device could take.
struct Floor {
  double read_us = 0;      // To read the bytes, and nothing else.
  double multiply_us = 0;  // For the arithmetic alone.

  double us() const { return std::max(read_us, multiply_us); }
};

class Timer {
 public:
  Timer() = default;
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;
  virtual ~Timer() = default;

  // A short burst that cycles through `variants`. The last call is of variant 0.
  virtual Timing time(int64_t variants, const TimedCall& work, const Repeats& repeats) = 0;
  double median_us(int64_t variants, const TimedCall& work) { return time(variants, work, {}).median_us; }
  // Work that only reads. `data` is aligned to 256 bytes.
  virtual void read(const std::byte* data, int64_t bytes, void* stream) = 0;
  // Measured at the first call. Without a probe it is that of BF16 in wgmma or mma.sync on a GPU, and on the CPU that
  // of its fastest instruction for the activations.
  double flops_per_us(const MmaProbe* probe = nullptr) {
    const auto known = flops_per_us_.find(probe);
    return known != flops_per_us_.end() ? known->second : flops_per_us_[probe] = measure_flops_per_us(probe);
  }

  virtual ColdCachePolicy cold_cache_policy() const = 0;
  virtual void fill(std::byte* data, uint8_t value, int64_t bytes) = 0;

 private:
  virtual double measure_flops_per_us(const MmaProbe* probe) = 0;

  std::map<const MmaProbe*, double> flops_per_us_;
};

std::unique_ptr<Timer> make_cpu_timer(const Device& device, DType dtype, InputQuant input_quant);
std::unique_ptr<Timer> make_gpu_timer(const Device& device);  // Not in a CPU-only build.

inline std::unique_ptr<Timer> make_timer(const Device& device, DType dtype = DType::kF32, InputQuant input_quant = {}) {
#if BLOCKSCALE_HAS_CUDA
  if (!device.is_cpu()) return make_gpu_timer(device);
#endif
  return make_cpu_timer(device, dtype, input_quant);
}

}  // namespace blockscale
