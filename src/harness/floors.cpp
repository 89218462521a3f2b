#include "harness/floors.h"

#include <algorithm>

namespace blockscale {
namespace {

int64_t longest_read_bytes(const RunSettings& settings) {
  constexpr int64_t kGpuBytes = int64_t{1} << 30;  // Long enough that starting the kernel no longer counts.
  const ColdCachePolicy policy = settings.timer.cold_cache_policy();
  const int64_t wanted =
      settings.device.is_cpu() ? policy.bytes_between_uses : std::max(2 * policy.bytes_between_uses, kGpuBytes);
  return round_up(std::min(wanted, policy.spare_bytes), kBufferAlignment);
}

}  // namespace

Floors::Floors(const RunSettings& settings)
    : timer_(settings.timer), longest_bytes_(longest_read_bytes(settings)), memory_(settings.device, longest_bytes_) {
  timer_.fill(memory_.data(), kPoison, memory_.bytes());
}

Floor Floors::of(const Cost& cost, const MmaProbe* probe) {
  const int64_t timed_bytes = std::min(cost.bytes, longest_bytes_);
  return {.read_us = read_us(timed_bytes) * static_cast<double>(cost.bytes) / static_cast<double>(timed_bytes),
          .multiply_us = cost.flops / timer_.flops_per_us(probe)};
}

double Floors::read_us(int64_t bytes) {
  if (const auto known = known_us_.find(bytes); known != known_us_.end()) return known->second;
  // Calls take turns among windows on the memory.
  const int64_t stride = round_up(bytes, kBufferAlignment);
  const int64_t windows = longest_bytes_ / stride;
  return known_us_[bytes] = timer_.median_us(windows, [&](int64_t window, void* stream) {
    timer_.read(memory_.data() + window * stride, bytes, stream);
  });
}

}  // namespace blockscale
