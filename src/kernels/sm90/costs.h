// The constants of Hopper's cost models. `blockscale_fit fit` rewrites their values; docs/internals/selection.md says
// how.
//
// Unless a name says otherwise they are an SM's cycles. A band's chunk is the unit of work: 64 rows by 128 bytes of a
// slot.
#pragma once

#include "arch/device.h"

namespace blockscale::sm90 {

struct Costs {
  // The main loop, for a band's chunk. Decoding and the MMAs' accumulators take turns on the registers' ports.
  double fp4_decode = 83.2;
  double fp8_decode = 118;
  double w4a8_decode = 168;  // These chunks are twice as deep.
  double issue_per_slot = 1.48;
  double tensor_per_slot = 2.11;
  double two_warpgroups_factor = 1.26;  // With fewer than four, their latencies show.
  double three_warpgroups_factor = 1.04;
  double per_loaded_kib = 27.5;

  // The GEMM kernel.
  double gemm_task = 812;
  double gemm_store_per_slot = 2.42;
  double last_store_per_slot = 2.26;
  double split_task = 625;
  double split_per_cta = 53;
  double send_per_slot = 23.3;
  double later_wave_start = 4294;  // A CTA that starts when another ends waits this long for its first stage.
  double k_ways_factor = 1.13;
  double gemm_launch_us = 1.43;
  double skinny_launch_us = 0.767;   // It is short, since the kernel overlaps the one before.
  double skinny_us_per_cta = 0.462;  // Each CTA of the busiest SM leaves the next kernel less room.
  double gemm_dram_factor = 1.18;

  // The layer's kernel.
  double gather = 0.445;
  double gather_per_slot = 0.0266;
  double k_ways_gather_per_slot = 0.202;
  double paired_factor = 1.14;  // This holds where a thread has two pairs of rows.
  double layer_task = 1135;
  double layer_store_per_slot = 9.2;
  double activation_per_slot = 4.29;
  double tail_waves = 0.382;       // Uneven tasks lengthen each product by this many waves.
  double idle_dram_waves = 0.372;  // DRAM idles for this part of the last wave, which favours small tasks.
  double layer_dram_factor = 0.97;
  double slot_output_bytes = 5.83;  // A layer writes each value of a slot's output, and
  double combine_bytes = 0.37;      // reads it back.
  double sort_and_combine_us = 8.92;
  double quantize_us = 5.77;

  // The few-token kernel.
  double few_fp4_chunk = 86.2;
  double few_fp8_chunk = 214;
  double few_latency_us = 5.95;                // This includes the launches and the final sum.
  double few_dram_factor = 0.802;              // Its other terms hide behind DRAM in part.
  double few_thin_wave_us_per_chunk = 0.0181;  // A later wave may be too thin to keep DRAM busy.
  double few_us_per_partial_mib = 2.11;
};

inline const Costs& costs_of(const Device& device) {
  static constexpr Costs kFitted;
  return device.tuning.costs != nullptr ? *device.tuning.costs : kFitted;
}

}  // namespace blockscale::sm90
