// The cost model counts one SM's cycles, and compares them with DRAM's time. Its constants are a least-squares fit
// to an H100's times for each kernel, forced, from 1 to 8192 tokens.
#include "kernels/sm90/planner.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "kernels/sm90/fp8_layout.h"

namespace blockscale::sm90 {
namespace {

// What uniformly random routing would give. The real one is known only on the device.
struct Load {
  double groups;  // In use.
  double token_tiles;
  double tile_slots;
};

Load expected_load(const Problem& problem, int max_slots) {
  const auto tokens = static_cast<double>(problem.m);
  const auto all = static_cast<double>(problem.groups);
  const auto picks = static_cast<double>(problem.op == Op::kMoe ? problem.top_k : 1);
  const auto shared = static_cast<double>(problem.shared_experts);
  const double routed = all * (1 - std::pow(1 - std::min(picks / all, 1.0), tokens));
  const double mean = tokens * picks / routed;
  const auto tiles_for = [&](double slots) { return std::ceil(slots / max_slots - 1e-9); };
  // Sizes scatter about their mean, so some groups need one more tile than it does.
  const double scatter = problem.groups > 1 ? std::sqrt(mean) : 0;
  const double group_tiles = (tiles_for(mean) + tiles_for(mean + scatter)) / 2;
  const double tiles = routed * group_tiles + shared * tiles_for(tokens);
  return {routed + shared, tiles, tokens * (picks + shared) / tiles};
}

int32_t tasks_per_tile(const Tiling& tiling, int64_t rows) {
  return static_cast<int32_t>(ceil_div(rows, kBandRows * tiling.bands()));
}

int32_t input_halves(const Tiling& tiling, int64_t k) { return static_cast<int32_t>(tiling.fp8 ? k / 2 : k); }

// A CTA's pass over its warpgroups' chunks is bound by the tensor cores, or by instruction issue. Where K is split
// each has its own chunk of tokens too, and the warps that gather them set the pace.
double task_cycles(const Tiling& tiling, double slots, int64_t k) {
  const double width = std::max<double>(slots, tiling.slot_step());
  const double fours = tiling.warpgroups * tiling.pairs / 4.0;
  const double decode = tiling.fp8 ? 640 : 420;
  const double issue = tiling.k_ways > 1 ? 54 + 33 * width : fours * (decode + (tiling.pairs == 2 ? 5.5 : 5.2) * width);
  const double tensor = fours * (131 + 8 * width);
  const double passes = static_cast<double>(ceil_div(input_halves(tiling, k), kChunkK)) / tiling.k_ways;
  return passes * std::max(issue, tensor) + 1600 + fours * 45 * width;
}

double packed_bytes(const Problem& problem, double weights) {
  return weights * chunk_bytes(problem.format) / (kBandRows * kChunkK);
}

// The weights in use, and a layer's slot outputs, which are written and read back.
double dram_bytes(const Load& load, const Problem& problem) {
  const double matrix_bytes = packed_bytes(problem, load.groups * static_cast<double>(problem.n * problem.k));
  if (problem.op != Op::kMoe) return matrix_bytes;
  return static_cast<double>(problem.expert_matrices()) * matrix_bytes +
         5.2 * load.token_tiles * load.tile_slots * static_cast<double>(problem.k);
}

// The slower of the two sets the time, and they hinder each other where they are close.
double overlapped_us(double sm_cycles, double bytes, const Device& device) {
  const double sm_us = sm_cycles / (0.9 * device.clock_mhz);
  const double dram_us = bytes / (0.95 * device.dram_bytes_per_us);
  const auto eighth_power = [](double x) { return x * x * x * x * (x * x * x * x); };
  return std::sqrt(std::sqrt(std::sqrt(eighth_power(sm_us) + eighth_power(dram_us))));
}

struct DenseTiles {
  int32_t slots;
  double cycles;
};

// A dense GEMM's tasks are all alike, so the best width is the one that wastes least of the last wave.
DenseTiles best_dense_tiles(const Tiling& tiling, const Problem& problem, const Device& device) {
  DenseTiles best{0, std::numeric_limits<double>::infinity()};
  const auto widest =
      static_cast<int32_t>(std::min<int64_t>(round_up(problem.m, tiling.slot_step()), tiling.max_slots));
  for (int32_t slots = widest; slots > 0; slots -= tiling.slot_step()) {
    const int64_t waves = ceil_div(ceil_div(problem.m, slots) * tasks_per_tile(tiling, problem.n), device.cores);
    const double cycles = static_cast<double>(waves) * task_cycles(tiling, slots, problem.k);
    if (cycles < best.cycles) best = {slots, cycles};
  }
  return best;
}

// The busiest SM sets the time. Two CTAs on one hide some of each other's latency, and leave the next kernel no room.
double skinny_us(const Problem& problem, const Device& device, int ctas) {
  const int64_t tiles = ceil_div(problem.m, kSkinny.max_slots);
  const auto width = static_cast<double>(cuda::even_tile_slots(static_cast<int32_t>(problem.m), kSkinny.max_slots));
  const int cores = ctas > 2 ? ceil_div(device.cores * 13, 14) : device.cores;  // Large clusters leave some unused.
  const int64_t sm_ctas = ceil_div(tiles * tasks_per_tile(kSkinny, problem.n) * ctas, cores);
  const auto load = static_cast<double>(sm_ctas);
  const double hidden = 0.11 * static_cast<double>(sm_ctas - sm_ctas % 2);
  const auto chunks = static_cast<double>(ceil_div(ceil_div(problem.k, kChunkK), ctas));
  const double chunk_cycles = (is_fp4(problem.format) ? 121 : 187) + 2.6 * width;
  const double cycles = chunks * chunk_cycles * (load - hidden) + 22 * width * load;
  const double bytes = packed_bytes(problem, static_cast<double>(problem.n * problem.k));
  const double latency_us = 0.8 + load + 0.1 * std::countr_zero(static_cast<unsigned>(ctas));
  return latency_us + overlapped_us(cycles, bytes, device);
}

}  // namespace

Phase plan_phase(const Tiling& tiling, const cuda::GemmParams& product, Format format) {
  const int64_t first_band = tiling.fp8 ? fp8::first_band_offset(product.rows, product.has_bias)
                                        : bands_offset(product.rows, product.has_bias);
  return {.product = product,
          .biases_offset = static_cast<int32_t>(tiling.fp8 ? fp8::biases_offset(product.rows) : kHeaderBytes),
          .bands_offset = static_cast<int32_t>(first_band),
          .band_bytes = static_cast<int32_t>(band_bytes(format, product.k)),
          .input_halves = input_halves(tiling, product.k),
          .chunks = ceil_div(input_halves(tiling, product.k), kChunkK),
          .bands = ceil_div(product.rows, kBandRows),
          .tasks = tasks_per_tile(tiling, product.rows),
          .vector_stores = product.takes_stores_of(int64_t{4} * tiling.pairs)};
}

Params plan_launch(const Tiling& tiling, const cuda::GemmChain& work, const Problem& problem, const Device& device) {
  Params params{.schedule = work.schedule, .scales = work.scales};
  for (int i = 0; i < work.product_count; ++i) params.phases[i] = plan_phase(tiling, work.products[i], problem.format);
  if (params.schedule.is_dense()) params.schedule.dense_tile_slots = best_dense_tiles(tiling, problem, device).slots;
  return params;
}

double estimate_us(const Tiling& tiling, const Problem& problem, const Device& device) {
  const Load load = expected_load(problem, tiling.max_slots);
  if (problem.op == Op::kGemm) {
    constexpr double kLaunchUs = 3;
    return kLaunchUs +
           overlapped_us(best_dense_tiles(tiling, problem, device).cycles, dram_bytes(load, problem), device);
  }
  const auto cycles_of = [&](const GroupShape& shape) {
    const double waves = load.token_tiles * tasks_per_tile(tiling, shape.rows) / device.cores;
    const double mean_padding = (tiling.slot_step() - 1) / 2.0;
    return std::max(waves + 0.3, 1.0) * task_cycles(tiling, load.tile_slots + mean_padding, shape.k);
  };
  const bool layer = problem.op == Op::kMoe;
  const GroupShape last = layer ? problem.down_shape() : problem.gemm_shape();
  const double cycles = cycles_of(last) + (layer ? cycles_of(problem.gate_up_shape()) : 0);
  // DRAM idles for part of the last wave, which favours small tasks.
  const double idle_bytes =
      packed_bytes(problem, 0.33 * device.cores * tiling.bands() * kBandRows * static_cast<double>(last.k));
  constexpr double kSortAndSumUs = 9.6;
  return kSortAndSumUs + overlapped_us(cycles, dram_bytes(load, problem) + idle_bytes, device);
}

SkinnySplit skinny_split(const Problem& problem, const Device& device) {
  SkinnySplit best{.us = std::numeric_limits<double>::infinity()};
  for (const int ctas : {1, 2, 4, 8}) {
    if (const double us = skinny_us(problem, device, ctas); us < best.us) best = {ctas, us};
  }
  return best;
}

double few_tokens_estimate_us(const Problem& problem, const Device& device) {
  constexpr double kCyclesPerChunk = 130;
  constexpr int kCtasPerSm = 3;
  constexpr double kLatencyUs = 5.3;
  constexpr double kScatter = 1.16;  // DRAM is this much slower on single chunks.
  const Load load = expected_load(problem, cuda::kFewColumns);
  const double chunks = load.token_tiles * static_cast<double>(problem.expert_matrices()) *
                        static_cast<double>(problem.n * problem.k) / (kBandRows * kChunkK);
  // A second wave of CTAs is too thin to keep DRAM busy, for about half of the time that a CTA takes.
  const bool one_wave =
      problem.m * problem.slots_per_token() * ceil_div(problem.n, kChunkK) <= int64_t{kCtasPerSm} * device.cores;
  const double thin_us = one_wave ? 0 : 0.2 * static_cast<double>(ceil_div(problem.k, kChunkK));
  return kLatencyUs + thin_us +
         overlapped_us(chunks * kCyclesPerChunk / device.cores, kScatter * dram_bytes(load, problem), device);
}

}  // namespace blockscale::sm90
