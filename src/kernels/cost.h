// The unit of cost. A kernel counts its work, and the device's rates turn the counts into microseconds.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "arch/device.h"
#include "kernels/calls.h"

namespace blockscale {

// Kernels are ranked by tier first, and by estimated time within a tier.
enum class Tier : uint8_t {
  kTuned,
  // On a GPU whose own kernels have been measured, a portable one comes after them. Elsewhere it competes with them.
  kPortable,
  kLastResort,  // It runs only what no other kernel can.
};

struct WorkCounts {
  double sm_cycles = 0;  // The busiest SM works this long, over all of its waves.
  double dram_bytes = 0;
  double launches = 0;
  double latency_us = 0;  // Nothing overlaps this much more, such as a wait within a cluster.
};

// How many groups uniformly random routing would give a slot. The real routing is known only on the device.
inline double expected_groups(const Problem& problem) {
  const auto routed = static_cast<double>(problem.groups);
  const auto picks = static_cast<double>(problem.op == Op::kMoe ? problem.top_k : 1);
  const double passed_over = routed > picks ? std::pow(1 - picks / routed, std::max<int64_t>(problem.m, 1)) : 0;
  return routed * (1 - passed_over) + static_cast<double>(problem.shared_experts);
}

// The slower of the SMs and DRAM sets the time, and they hinder each other where they are close.
inline double time_us(const WorkCounts& work, const CostRates& rates) {
  const auto eighth_power = [](double x) { return x * x * x * x * (x * x * x * x); };
  const double sm_us = work.sm_cycles / rates.sm_cycles_per_us;
  const double dram_us = work.dram_bytes / rates.dram_bytes_per_us;
  const double overlapped_us = std::sqrt(std::sqrt(std::sqrt(eighth_power(sm_us) + eighth_power(dram_us))));
  return work.launches * rates.launch_us + work.latency_us + overlapped_us;
}

}  // namespace blockscale
