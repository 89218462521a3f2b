// The cost model counts one SM's cycles, and compares them with DRAM's time. Its constants are a least-squares fit
// to an H100's times for each kernel, forced, from 1 to 8192 tokens.
#include "kernels/sm90/planner.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "kernels/cost.h"
#include "kernels/sm90/fp8_layout.h"

namespace blockscale::sm90 {
namespace {

// The persistent kernel. A pass is one chunk for each of four bands.
constexpr double kDecodeCycles = 420;     // Issuing a pass's decode takes this long,
constexpr double kFp8DecodeCycles = 640;  // or this long for FP8, whose chunks are twice as deep.
constexpr double kIssueCyclesPerSlot = 5.2;
constexpr double kPairedIssueCyclesPerSlot = 5.5;  // This holds where a thread has two pairs of rows.
constexpr double kGatherCycles = 54;               // Where K is split, gathering a pass's tokens sets the pace.
constexpr double kGatherCyclesPerSlot = 33;
constexpr double kSplitDecodeCycles = 370;  // No such pass is quicker than this, which shows at an H200's bandwidth.
constexpr double kTensorCycles = 131;
constexpr double kTensorCyclesPerSlot = 8;
constexpr double kTaskCycles = 1600;  // Each task pays this to start and to finish.
constexpr double kStoreCyclesPerSlot = 45;
constexpr double kTailWaves = 0.3;         // Uneven tasks lengthen each product by this many waves.
constexpr double kIdleDramWaves = 0.33;    // DRAM idles for this part of the last wave, which favours small tasks.
constexpr double kSlotOutputBytes = 5.2;   // A layer writes each value of a slot's output and reads it back.
constexpr double kSortAndCombineUs = 9.6;  // This includes the launches.

// The skinny kernel.
constexpr double kSkinnyFp4ChunkCycles = 121;
constexpr double kSkinnyFp8ChunkCycles = 187;
constexpr double kSkinnyChunkCyclesPerSlot = 2.6;
constexpr double kSkinnyStoreCyclesPerSlot = 22;
constexpr double kSkinnyPairedGain = 0.11;  // Two CTAs on one SM hide this share of each other's cycles.
constexpr double kSkinnyLaunchUs = 0.8;     // It is short, since the kernel overlaps the one before.
constexpr double kSkinnyUsPerCta = 1;       // Each CTA of the busiest SM leaves the next kernel less room.
constexpr double kSkinnyUsPerClusterDoubling = 0.1;

// The few-token kernel.
constexpr double kFewChunkCycles = 130;
constexpr double kFewLatencyUs = 5.3;           // This includes the launches and the final sum.
constexpr double kFewDramSlowdown = 1.16;       // DRAM is this much slower on single chunks.
constexpr double kFewThinWaveUsPerChunk = 0.2;  // A second wave is too thin to keep DRAM busy.

// What uniformly random routing would give. The real one is known only on the device.
struct Load {
  double groups;  // This many are expected to get a slot.
  double token_tiles;
  double tile_slots;
};

Load expected_load(const Problem& problem, int max_slots) {
  const auto tokens = static_cast<double>(problem.m);
  const auto all = static_cast<double>(problem.groups);
  const auto picks = static_cast<double>(problem.op == Op::kMoe ? problem.top_k : 1);
  const auto shared = static_cast<double>(problem.shared_experts);
  if (problem.groups == 0) {
    const double tiles = shared * std::ceil(tokens / max_slots);
    return {shared, tiles, tokens * shared / tiles};
  }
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
// each has its own chunk of tokens too, and the warps that gather them set the pace, unless decoding is slower.
double task_cycles(const Tiling& tiling, double slots, int64_t k) {
  const double width = std::max<double>(slots, tiling.slot_step());
  const double band_fours = tiling.warpgroups * tiling.pairs / 4.0;
  const double decode = tiling.fp8 ? kFp8DecodeCycles : kDecodeCycles;
  const double slot_issue = tiling.pairs == 2 ? kPairedIssueCyclesPerSlot : kIssueCyclesPerSlot;
  const double gather = std::max(kGatherCycles + kGatherCyclesPerSlot * width, kSplitDecodeCycles);
  const double issue = tiling.k_ways > 1 ? gather : band_fours * (decode + slot_issue * width);
  const double tensor = band_fours * (kTensorCycles + kTensorCyclesPerSlot * width);
  const double passes = static_cast<double>(ceil_div(input_halves(tiling, k), kChunkK)) / tiling.k_ways;
  return passes * std::max(issue, tensor) + kTaskCycles + band_fours * kStoreCyclesPerSlot * width;
}

double packed_bytes(const Problem& problem, double weights) {
  return weights * chunk_bytes(problem.format) / (kBandRows * kChunkK);
}

// The weights in use, and a layer's slot outputs, which are written and read back.
double dram_bytes(const Load& load, const Problem& problem) {
  const double matrix_bytes = packed_bytes(problem, load.groups * static_cast<double>(problem.n * problem.k));
  if (problem.op != Op::kMoe) return matrix_bytes;
  return static_cast<double>(problem.expert_matrices()) * matrix_bytes +
         kSlotOutputBytes * load.token_tiles * load.tile_slots * static_cast<double>(problem.k);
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

// The busiest SM sets the time.
double skinny_us(const Problem& problem, const Device& device, int ctas) {
  const int64_t tiles = ceil_div(problem.m, kSkinny.max_slots);
  const auto width = static_cast<double>(cuda::even_tile_slots(static_cast<int32_t>(problem.m), kSkinny.max_slots));
  const int cores = ctas > 2 ? ceil_div(device.cores * 13, 14) : device.cores;  // Large clusters leave some unused.
  const int64_t sm_ctas = ceil_div(tiles * tasks_per_tile(kSkinny, problem.n) * ctas, cores);
  const auto load = static_cast<double>(sm_ctas);
  const double hidden = kSkinnyPairedGain * static_cast<double>(sm_ctas - sm_ctas % 2);
  const auto chunks = static_cast<double>(ceil_div(ceil_div(problem.k, kChunkK), ctas));
  const double chunk_cycles =
      (is_fp4(problem.format) ? kSkinnyFp4ChunkCycles : kSkinnyFp8ChunkCycles) + kSkinnyChunkCyclesPerSlot * width;
  const double cycles = chunks * chunk_cycles * (load - hidden) + kSkinnyStoreCyclesPerSlot * width * load;
  const double bytes = packed_bytes(problem, static_cast<double>(problem.n * problem.k));
  const double latency_us = kSkinnyLaunchUs + kSkinnyUsPerCta * load +
                            kSkinnyUsPerClusterDoubling * std::countr_zero(static_cast<unsigned>(ctas));
  return time_us({.sm_cycles = cycles, .dram_bytes = bytes, .latency_us = latency_us}, device.rates);
}

}  // namespace

Phase plan_phase(const Tiling& tiling, const cuda::GemmParams& product, Format format) {
  const int64_t first_band = tiling.fp8 ? fp8::first_band_offset(product.rows, product.has_bias)
                                        : bands_offset(format, product.rows, product.has_bias);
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
    const double cycles = best_dense_tiles(tiling, problem, device).cycles;
    return time_us({.sm_cycles = cycles, .dram_bytes = dram_bytes(load, problem), .launches = 1}, device.rates);
  }
  const auto cycles_of = [&](const GroupShape& shape) {
    const double waves = load.token_tiles * tasks_per_tile(tiling, shape.rows) / device.cores;
    const double mean_padding = (tiling.slot_step() - 1) / 2.0;
    return std::max(waves + kTailWaves, 1.0) * task_cycles(tiling, load.tile_slots + mean_padding, shape.k);
  };
  const bool layer = problem.op == Op::kMoe;
  const GroupShape last = layer ? problem.down_shape() : problem.gemm_shape();
  const double cycles = cycles_of(last) + (layer ? cycles_of(problem.gate_up_shape()) : 0);
  const double idle_bytes =
      packed_bytes(problem, kIdleDramWaves * device.cores * tiling.bands() * kBandRows * static_cast<double>(last.k));
  return time_us(
      {.sm_cycles = cycles, .dram_bytes = dram_bytes(load, problem) + idle_bytes, .latency_us = kSortAndCombineUs},
      device.rates);
}

SkinnySplit skinny_split(const Problem& problem, const Device& device) {
  SkinnySplit best{.us = std::numeric_limits<double>::infinity()};
  for (const int ctas : {1, 2, 4, 8}) {
    if (const double us = skinny_us(problem, device, ctas); us < best.us) best = {ctas, us};
  }
  return best;
}

double few_tokens_estimate_us(const Problem& problem, const Device& device) {
  const Load load = expected_load(problem, cuda::kFewColumns);
  const double chunks = load.token_tiles * static_cast<double>(problem.expert_matrices()) *
                        static_cast<double>(problem.n * problem.k) / (kBandRows * kChunkK);
  const bool one_wave =
      problem.m * problem.slots_per_token() * ceil_div(problem.n, kChunkK) <= int64_t{kFewCtasPerSm} * device.cores;
  const double thin_us = one_wave ? 0 : kFewThinWaveUsPerChunk * static_cast<double>(ceil_div(problem.k, kChunkK));
  return time_us({.sm_cycles = chunks * kFewChunkCycles / device.cores,
                  .dram_bytes = kFewDramSlowdown * dram_bytes(load, problem),
                  .latency_us = kFewLatencyUs + thin_us},
                 device.rates);
}

}  // namespace blockscale::sm90
