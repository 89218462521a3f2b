// The cost models count one SM's cycles, and compare them with DRAM's time. costs.h has their constants.
#include "kernels/sm90/planner.h"

#include <algorithm>
#include <cmath>

#include "kernels/cost.h"
#include "kernels/sm90/costs.h"
#include "kernels/sm90/gemm_params.h"

namespace blockscale::sm90 {
namespace {

// What uniformly random routing would give. The real one is known only on the device.
struct Load {
  double groups;  // This many are expected to get a slot.
  double token_tiles;
  double tile_slots;
};

Load expected_load(const Problem& problem, int max_slots) {
  const auto tokens = static_cast<double>(problem.m);
  const auto picks = static_cast<double>(problem.op == Op::kMoe ? problem.top_k : 1);
  const auto shared = static_cast<double>(problem.shared_experts);
  if (problem.groups == 0) {
    const double tiles = shared * std::ceil(tokens / max_slots);
    return {shared, tiles, tokens * shared / tiles};
  }
  const double routed = expected_groups(problem) - shared;
  const double mean = tokens * picks / routed;
  const auto tiles_for = [&](double slots) { return std::ceil(slots / max_slots - 1e-9); };
  // Sizes scatter about their mean, so some groups need one more tile than it does.
  const double scatter = problem.groups > 1 ? std::sqrt(mean) : 0;
  const double group_tiles = (tiles_for(mean) + tiles_for(mean + scatter)) / 2;
  const double tiles = routed * group_tiles + shared * tiles_for(tokens);
  return {routed + shared, tiles, tokens * (picks + shared) / tiles};
}

double task_cycles(const Tiling& tiling, const GroupShape& shape, double width, const Costs& costs) {
  const auto chunks = static_cast<double>(ceil_div(input_halves(tiling, shape.format, shape.k), kChunkK));
  const double chunk = chunk_cycles(tiling, shape.format, width, tiling.warpgroups * tiling.pairs, costs);
  const double per_slot = costs.layer_store_per_slot + (shape.gated ? costs.activation_per_slot : 0);
  return tiling.bands() * (chunks * (chunk + costs.power_per_slot * width) + per_slot * width) + costs.layer_task;
}

// Of the weights in use.
double weight_bytes(const Load& load, const Problem& problem) {
  return packed_bytes(problem, load.groups * static_cast<double>(problem.expert_matrices() * problem.n * problem.k));
}

struct GroupOffsets {
  int64_t multipliers;
  int64_t biases;
  int64_t bands;
};

GroupOffsets offsets_in_group(const Tiling& tiling, Format format, int64_t rows, bool has_bias) {
  if (!tiling.fp8) {
    return {has_float_scales(format) ? row_scales_offset(rows, has_bias) : 0, kHeaderBytes,
            bands_offset(format, rows, has_bias)};
  }
  if (format == Format::kNvfp4)
    return {row_scales_offset(rows, has_bias), kHeaderBytes, cuda::rounded::first_band_offset(rows, has_bias)};
  return {0, fp8::biases_offset(rows), fp8::first_band_offset(rows, has_bias)};
}

}  // namespace

// The FP8 tensor cores keep about 14 bits, so a sum of more terms could stop growing.
const char* refuse_long_fp8_sums(const Problem& problem, const Device& /*device*/) {
  const int64_t longest = std::max(problem.k, problem.op == Op::kMoe ? problem.n : 0);
  return longest > 1 << 14 ? "adds at most 16384 terms in FP8" : nullptr;
}

Phase plan_phase(const Tiling& tiling, const cuda::GemmParams& product, Format format) {
  const GroupOffsets offsets = offsets_in_group(tiling, format, product.rows, product.has_bias);
  const int32_t halves = input_halves(tiling, format, product.k);
  return {.product = product,
          .multipliers_offset = static_cast<int32_t>(offsets.multipliers),
          .biases_offset = static_cast<int32_t>(offsets.biases),
          .bands_offset = static_cast<int32_t>(offsets.bands),
          .band_bytes = static_cast<int32_t>(band_bytes(format, product.k)),
          .input_halves = halves,
          .chunks = ceil_div(halves, kChunkK),
          .bands = ceil_div(product.rows, kBandRows),
          .tasks = tasks_per_tile(tiling, product.rows),
          .vector_stores = product.takes_stores_of(int64_t{4} * tiling.pairs)};
}

Params plan_launch(const Tiling& tiling, const cuda::GemmChain& work, Format format) {
  Params params{.list = work.schedule.list, .scales = work.scales};
  for (int i = 0; i < work.product_count; ++i) params.phases[i] = plan_phase(tiling, work.products[i], format);
  return params;
}

// It is bound by instruction issue, by the tensor cores, or by what an SM can load.
double chunk_cycles(const Tiling& tiling, Format format, double width, int warpgroups, const Costs& costs) {
  constexpr double kTensorPerSlot = 1.8;  // Two cycles of the highest clock, which the rates take at nine tenths.
  double decode = tiling.fp8 ? costs.w4a8_decode : is_fp4(format) ? costs.fp4_decode : costs.fp8_decode;
  if (warpgroups < 4) decode *= warpgroups == 3 ? costs.three_warpgroups_factor : costs.two_warpgroups_factor;
  if (tiling.pairs == 2) decode *= costs.paired_factor;
  if (tiling.k_ways > 1) decode *= costs.k_ways_factor;
  const double gather_per_slot = costs.gather_per_slot + (tiling.k_ways - 1) * costs.k_ways_gather_per_slot / 3;
  const double gather = tiling.gathers ? costs.gather + gather_per_slot * width : 0;
  const double loaded_bytes = tiling.weight_bytes(format) + width * kTokenChunkBytes / tiling.bands();
  return std::max({decode + gather + costs.issue_per_slot * width, kTensorPerSlot * width + gather,
                   costs.per_loaded_kib * loaded_bytes / 1024});
}

double estimate_us(const Tiling& tiling, const Problem& problem, const Device& device) {
  const Costs& costs = costs_of(device);
  const Load load = expected_load(problem, tiling.max_slots);
  const int step = tiling.gathers ? tiling.slot_step() : gemm::kGroupBoxSlots;
  const double width = std::max<double>(load.tile_slots + (step - 1) / 2.0, step);
  const auto cycles_of = [&](const GroupShape& shape) {
    const double waves = load.token_tiles * tasks_per_tile(tiling, shape.rows) / device.cores;
    return std::max(waves + costs.tail_waves, 1.0) * task_cycles(tiling, shape, width, costs);
  };
  const bool layer = problem.op == Op::kMoe;
  const GroupShape last = layer ? problem.down_shape() : problem.gemm_shape();
  const double outputs = load.token_tiles * load.tile_slots * static_cast<double>(last.rows);
  const double idle_weights =
      costs.idle_dram_waves * device.cores * tiling.bands() * kBandRows * static_cast<double>(last.k);
  const double combine_us = layer ? costs.combine_bytes * outputs / device.rates.dram_bytes_per_us : 0;
  const double quantize_us = problem.input_quant != InputQuant::kAsGiven ? costs.quantize_us : 0;
  return time_us({.sm_cycles = cycles_of(last) + (layer ? cycles_of(problem.gate_up_shape()) : 0),
                  .dram_bytes = costs.layer_dram_factor * weight_bytes(load, problem) +
                                costs.slot_output_bytes * outputs + packed_bytes(problem, idle_weights),
                  .latency_us = costs.sort_and_combine_us + combine_us + quantize_us},
                 device.rates);
}

double few_tokens_estimate_us(const Problem& problem, int cluster_ctas, const Device& device) {
  const Costs& costs = costs_of(device);
  const Load load = expected_load(problem, cuda::kFewColumns);
  const int64_t slices = ceil_div(problem.n, kChunkK);
  const int64_t clusters = problem.m * problem.slots_per_token() * slices;
  const auto cta_chunks = static_cast<double>(problem.expert_matrices() * ceil_div(problem.k, kChunkK)) / cluster_ctas;
  // The clusters of an expert's later slots end at once, but the others have been placed by then.
  const auto busiest_sm_ctas = static_cast<double>(ceil_div(clusters * cluster_ctas, device.cores));
  const double chunk = is_fp4(problem.format) ? costs.few_fp4_chunk : costs.few_fp8_chunk;
  // A warp has one chunk in flight, so each wave is also a chain of latencies.
  const double waves = std::ceil(load.token_tiles * static_cast<double>(slices * cluster_ctas) /
                                 (cuda::few_ctas_per_sm(problem.format) * device.cores));
  const double chain_us = waves * cta_chunks * costs.few_chain_chunk / device.rates.sm_cycles_per_us;
  const double partials_us =
      costs.few_us_per_partial_mib * static_cast<double>(clusters * problem.k) * sizeof(float) / 0x1p20;
  return time_us({.sm_cycles = busiest_sm_ctas * cta_chunks * chunk,
                  .dram_bytes = costs.few_dram_factor * weight_bytes(load, problem),
                  .latency_us = costs.few_latency_us + chain_us + partials_us},
                 device.rates);
}

}  // namespace blockscale::sm90
