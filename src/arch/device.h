// What selection knows of the machine: a row of the table, and this chip's own numbers.
#pragma once

#include <cstdint>
#include <string>

#include "arch/table.h"

namespace blockscale {

inline constexpr int kCpuOrdinal = -1;
inline constexpr int kNominalOrdinal = -2;

struct Device {
  int ordinal = kCpuOrdinal;  // CUDA's.
  std::string name;
  const Arch* arch = nullptr;  // Null for the CPU.
  EnumSet<Feature> features;
  int cores = 1;                 // SMs, or threads.
  double clock_mhz = 0;          // GPU only: the highest clock.
  double dram_bytes_per_us = 0;  // GPU only: the bus's peak.
  int64_t l2_bytes = 0;          // GPU only.

  bool is_cpu() const { return arch == nullptr; }
  bool is_nominal() const { return ordinal == kNominalOrdinal; }
};

Device cpu_device();

// Fails with the reason if there is no such GPU, or the table has no row for it.
const Device& cuda_device(int ordinal);

// A typical chip of that architecture, to ask what would run there. Nothing can be launched on it.
Device nominal_device(const Arch& arch);

}  // namespace blockscale
