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
  double fp4_decode = 81.6;
  double fp8_decode = 117;
  double w4a8_decode = 167;  // These chunks are twice as deep.
  double issue_per_slot = 1.43;
  double tensor_per_slot = 2.09;
  double two_warpgroups_factor = 1.32;  // With fewer than four, their latencies show.
  double three_warpgroups_factor = 1.12;
  double per_loaded_kib = 27.3;

  // The GEMM kernel.
  double gemm_task = 1268;
  double gemm_store_per_slot = 1.64;
  double last_store_per_slot = 4.57;
  double split_task = 276;
  double split_per_cta = 123;
  double send_per_slot = 24.2;
  double later_wave_start = 5196;  // A CTA that starts when another ends waits this long for its first stage.
  double k_ways_factor = 1.08;
  double gemm_launch_us = 0.855;
  double skinny_launch_us = 0.899;    // It is short, since the kernel overlaps the one before.
  double skinny_us_per_cta = 0.0136;  // Each CTA of the busiest SM leaves the next kernel less room.
  double gemm_dram_factor = 1.25;
  double gemm_idle_dram_us = 0.444;
  double idle_end_share = 0.876;  // DRAM also idles for this part of a task's end.

  // The layer's kernel.
  double gather = 0.279;
  double gather_per_slot = 0.0215;
  double k_ways_gather_per_slot = 0.231;
  double paired_factor = 1.15;  // This holds where a thread has two pairs of rows.
  double layer_task = 1244;
  double layer_store_per_slot = 10;
  double activation_per_slot = 4.47;
  double tail_waves = 0.389;       // Uneven tasks lengthen each product by this many waves.
  double idle_dram_waves = 0.359;  // DRAM idles for this part of the last wave, which favours small tasks.
  double layer_dram_factor = 0.972;
  double slot_output_bytes = 6.05;  // A layer writes each value of a slot's output, and
  double combine_bytes = 0.263;     // reads it back.
  double sort_and_combine_us = 8.96;
  double quantize_us = 5.65;

  // The few-token kernel.
  double few_fp4_chunk = 85.3;
  double few_fp8_chunk = 214;
  double few_latency_us = 5.97;                // This includes the launches and the final sum.
  double few_dram_factor = 0.798;              // Its other terms hide behind DRAM in part.
  double few_thin_wave_us_per_chunk = 0.0136;  // A later wave may be too thin to keep DRAM busy.
  double few_us_per_partial_mib = 2.12;
};

inline const Costs& costs_of(const Device& device) {
  static constexpr Costs kFitted;
  return device.tuning.costs != nullptr ? *device.tuning.costs : kFitted;
}

}  // namespace blockscale::sm90
