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
  double fp4_decode = 87.4;
  double fp8_decode = 121;
  double w4a8_decode = 170;  // These chunks are twice as deep.
  double issue_per_slot = 1.15;
  double two_warpgroups_factor = 1.18;  // With fewer than four, their latencies show.
  double three_warpgroups_factor = 1.02;
  double power_per_slot = 0.292;  // The clock falls as more of the tensor cores work.
  double per_loaded_kib = 19.6;

  // The GEMM kernel.
  double gemm_task = 1590;
  double gemm_store_per_slot = 0.922;
  double last_store_per_slot = 3.31;
  double split_task = 425;
  double split_per_cta = 100;
  double send_per_slot = 24.2;
  double later_wave_start = 5678;  // A CTA that starts when another ends waits this long for its first stage.
  double hand_on = 1159;           // These four are stream-K's.
  double hand_on_per_slot = 11.7;
  double take_over = 531;
  double take_over_per_slot = 3.67;
  double gemm_stage = 44.4;
  double k_ways_factor = 1.14;
  double gemm_launch_us = 1.21;
  double skinny_launch_us = 0.524;   // It is short, since the kernel overlaps the one before.
  double skinny_us_per_cta = 0.316;  // Each CTA of the busiest SM leaves the next kernel less room.
  double gemm_dram_factor = 1.17;
  double gemm_idle_dram_us = 0.291;
  double idle_end_share = 0.852;  // DRAM also idles for this part of a task's end.

  // The layer's kernel.
  double gather = 0.227;
  double gather_per_slot = 0.0172;
  double k_ways_gather_per_slot = 0.142;
  double paired_factor = 1.15;  // This holds where a thread has two pairs of rows.
  double layer_task = 1220;
  double layer_store_per_slot = 8.95;
  double activation_per_slot = 5.16;
  double tail_waves = 0.48;        // Uneven tasks lengthen each product by this many waves.
  double idle_dram_waves = 0.407;  // DRAM idles for this part of the last wave, which favours small tasks.
  double layer_dram_factor = 0.962;
  double slot_output_bytes = 5.77;  // A layer writes each value of a slot's output, and
  double combine_bytes = 0.214;     // reads it back.
  double sort_and_combine_us = 8.18;
  double quantize_us = 5.61;

  // The few-token kernel.
  double few_fp4_chunk = 45.6;
  double few_fp8_chunk = 90.7;
  double few_chain_chunk = 65.3;
  double few_latency_us = 5.66;    // This includes the launches and the final sum.
  double few_dram_factor = 0.886;  // Its other terms hide behind DRAM in part.
  double few_us_per_partial_mib = 0.658;
};

inline const Costs& costs_of(const Device& device) {
  static constexpr Costs kFitted;
  return device.tuning.costs != nullptr ? *device.tuning.costs : kFitted;
}

}  // namespace blockscale::sm90
