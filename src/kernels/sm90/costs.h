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
  double fp4_decode = 86.7;
  double fp8_decode = 118;
  double w4a8_decode = 168;  // These chunks are twice as deep.
  double issue_per_slot = 1.15;
  double two_warpgroups_factor = 1.2;  // With fewer than four, their latencies show.
  double three_warpgroups_factor = 1.04;
  double power_per_slot = 0.302;  // The clock falls as more of the tensor cores work.
  double per_loaded_kib = 19.5;

  // The GEMM kernel.
  double gemm_task = 1637;
  double gemm_store_per_slot = 0.755;
  double last_store_per_slot = 2.57;
  double split_task = 421;
  double split_per_cta = 98.4;
  double send_per_slot = 23.1;
  double later_wave_start = 5109;  // A CTA that starts when another ends waits this long for its first stage.
  double stream_extra = 0.0465;    // These five are stream-K's.
  double hand_on = 1221;
  double hand_on_per_slot = 8.02;
  double take_over = 492;
  double take_over_per_slot = 3.39;
  double gemm_stage = 36.9;
  double meeting_per_slot = 0.0785;
  double k_ways_factor = 1.14;
  double gemm_launch_us = 1.31;
  double skinny_launch_us = 0.391;   // It is short, since the kernel overlaps the one before.
  double skinny_us_per_cta = 0.435;  // Each CTA of the busiest SM leaves the next kernel less room.
  double gemm_dram_factor = 1.18;
  double gemm_idle_dram_us = 0.201;
  double idle_end_share = 0.851;  // DRAM also idles for this part of a task's end.

  // The layer's kernel.
  double gather = 0.194;
  double gather_per_slot = 0.0144;
  double k_ways_gather_per_slot = 0.103;
  double paired_factor = 1.15;  // This holds where a thread has two pairs of rows.
  double layer_task = 1239;
  double layer_store_per_slot = 8.91;
  double activation_per_slot = 5.59;
  double tail_waves = 0.481;       // Uneven tasks lengthen each product by this many waves.
  double idle_dram_waves = 0.429;  // DRAM idles for this part of the last wave, which favours small tasks.
  double layer_dram_factor = 0.967;
  double slot_output_bytes = 5.59;  // A layer writes each value of a slot's output, and
  double combine_bytes = 0.182;     // reads it back.
  double sort_and_combine_us = 8.22;
  double quantize_us = 5.58;

  // The few-token kernel.
  double few_fp4_chunk = 46.8;
  double few_fp8_chunk = 89.7;
  double few_chain_chunk = 67.7;
  double few_latency_us = 5.67;    // This includes the launches and the final sum.
  double few_dram_factor = 0.901;  // Its other terms hide behind DRAM in part.
  double few_us_per_partial_mib = 0.491;
};

inline const Costs& costs_of(const Device& device) {
  static constexpr Costs kFitted;
  return device.tuning.costs != nullptr ? *device.tuning.costs : kFitted;
}

}  // namespace blockscale::sm90
