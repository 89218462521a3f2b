// What selection knows of the machine: a row of the table, and this chip's own numbers.
#pragma once

#include <cstdint>
#include <string>

#include "arch/table.h"

namespace blockscale {

inline constexpr int kCpuOrdinal = -1;
inline constexpr int kNominalOrdinal = -2;

// What turns a kernel's counts of work into time on a GPU. See kernels/cost.h.
struct CostRates {
  double sm_cycles_per_us = 0;     // The clock that an SM sustains under load.
  double dram_bytes_per_us = 0;    // The rate that streaming kernels reach.
  double mma_flops_per_cycle = 0;  // One SM's rate with 16-bit mma.sync.
  double launch_us = 0;            // A launch takes this long to fill the GPU and to drain it.
  bool fitted = false;             // The cost models of this GPU's own kernels were fitted to measurements.
};

namespace sm90 {
struct Costs;
}

class Calibration;

// What is put in place of the cost models' own numbers, as by a test or the tool that fits them. Zeros change nothing.
struct Tuning {
  const sm90::Costs* costs = nullptr;
  int32_t tile_slots = 0;  // These two say how a dense GEMM is cut.
  int32_t cluster_ctas = 0;
  const Calibration* calibration = nullptr;  // It takes the place of the recorded one.
};

struct Device {
  int ordinal = kCpuOrdinal;  // CUDA's.
  std::string name;
  const Arch* arch = nullptr;  // Null for the CPU.
  EnumSet<Feature> features;
  int cores = 1;                 // SMs, or threads.
  double clock_mhz = 0;          // GPU only: the highest clock.
  double dram_bytes_per_us = 0;  // GPU only: the bus's peak.
  int64_t l2_bytes = 0;          // GPU only.
  CostRates rates;               // GPU only: default_rates(). A calibration has others for each kernel.
  Tuning tuning;

  bool is_cpu() const { return arch == nullptr; }
  bool is_nominal() const { return ordinal == kNominalOrdinal; }
};

// They follow from the architecture table and the chip's clocks alone, so they are the same in every process.
CostRates default_rates(const Device& gpu);

Device cpu_device();

// Fails with the reason if there is no such GPU, or the table has no row for it.
const Device& cuda_device(int ordinal);

// A typical chip of that architecture, to ask what would run there. Nothing can be launched on it.
Device nominal_device(const Arch& arch);

}  // namespace blockscale
