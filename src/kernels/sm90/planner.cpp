// The cost model counts one SM's cycles, and compares them with DRAM's time. Its constants are fitted to an H100.
#include "kernels/sm90/planner.h"

#include <algorithm>
#include <cmath>
#include <limits>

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
  // Sizes scatter about their mean, so some groups need one more tile than it does.
  const double scatter = problem.groups > 1 ? std::sqrt(mean) : 0;
  const double group_tiles = (std::ceil(mean / max_slots) + std::ceil((mean + scatter) / max_slots)) / 2;
  const double tiles = routed * group_tiles + shared * std::ceil(tokens / max_slots);
  return {routed + shared, tiles, tokens * (picks + shared) / tiles};
}

int32_t tasks_per_tile(const Tiling& tiling, int64_t rows) {
  return static_cast<int32_t>(ceil_div(rows, kBandRows * tiling.bands()));
}

// Each warpgroup's pass over one chunk is bound by instruction issue or by the tensor cores.
double task_cycles(const Tiling& tiling, double slots, int64_t k) {
  const double width = std::max<double>(slots, cuda::kSlotStep);
  const double issue = tiling.pairs == 2 ? 520 + 4.5 * width : 430 + 6 * width;
  const double tensor = 8 * width + 60;
  return static_cast<double>(ceil_div(k, kChunkK * tiling.k_ways)) * std::max(issue, tensor) + 1500 + 12 * width;
}

double cycles_to_us(double cycles, const Device& device) { return cycles / (0.9 * device.clock_mhz); }

// Whichever is slower sets the time, and they hinder each other where they are close.
double beside_dram_us(double sm_us, const Load& load, const Problem& problem, const Device& device) {
  const double weights = load.groups * static_cast<double>(problem.n * problem.k) * (problem.op == Op::kMoe ? 3 : 1);
  const double dram_us =
      weights * chunk_bytes(problem.format) / (kBandRows * kChunkK) / (0.93 * device.dram_bytes_per_us);
  return std::max(sm_us, dram_us) + 0.15 * std::min(sm_us, dram_us);
}

struct DenseTiles {
  int32_t slots;
  double cycles;
};

// A dense GEMM's tasks are all alike, so the best width is the one that wastes least of the last wave.
DenseTiles best_dense_tiles(const Tiling& tiling, const Problem& problem, const Device& device) {
  DenseTiles best{0, std::numeric_limits<double>::infinity()};
  const auto widest = static_cast<int32_t>(std::min<int64_t>(round_up(problem.m, cuda::kSlotStep), tiling.max_slots));
  for (int32_t slots = widest; slots > 0; slots -= cuda::kSlotStep) {
    const int64_t waves = ceil_div(ceil_div(problem.m, slots) * tasks_per_tile(tiling, problem.n), device.cores);
    const double cycles = static_cast<double>(waves) * task_cycles(tiling, slots, problem.k);
    if (cycles < best.cycles) best = {slots, cycles};
  }
  return best;
}

}  // namespace

Params plan_launch(const Tiling& tiling, const cuda::Work& work, const Problem& problem, const Device& device) {
  Params params{.schedule = work.schedule, .swiglu = work.swiglu};
  for (int i = 0; i < work.product_count; ++i) {
    const cuda::Product& product = work.products[i];
    const int64_t offsets =
        reinterpret_cast<intptr_t>(product.output) | product.output_stride_bytes | int64_t{2} * product.rows;
    params.phases[i] = {.product = product,
                        .chunks = ceil_div(product.k, kChunkK),
                        .bands = ceil_div(product.rows, kBandRows),
                        .tasks = tasks_per_tile(tiling, product.rows),
                        .vector_stores = offsets % (int64_t{4} * tiling.pairs) == 0};
  }
  if (params.schedule.is_dense()) params.schedule.dense_tile_slots = best_dense_tiles(tiling, problem, device).slots;
  return params;
}

double estimate_us(const Tiling& tiling, const Problem& problem, const Device& device) {
  const Load load = expected_load(problem, tiling.max_slots);
  if (problem.op == Op::kGemm) {
    return 2 + beside_dram_us(cycles_to_us(best_dense_tiles(tiling, problem, device).cycles, device), load, problem,
                              device);
  }
  double cycles = 0;
  const auto add_phase = [&](const GroupShape& shape) {
    const double waves = load.token_tiles * tasks_per_tile(tiling, shape.rows) / device.cores;
    cycles += std::max(waves + 0.3, 1.0) * task_cycles(tiling, load.tile_slots, shape.k);
  };
  if (problem.op == Op::kMoe) {
    add_phase(problem.gate_up_shape());
    add_phase(problem.down_shape());
  } else {
    add_phase(problem.gemm_shape());
  }
  constexpr double kPlanAndSumUs = 6;
  return kPlanAndSumUs + beside_dram_us(cycles_to_us(cycles, device), load, problem, device);
}

double few_tokens_estimate_us(const Problem& problem, const Device& device) {
  constexpr double kCyclesPerChunk = 160;
  const Load load = expected_load(problem, cuda::kSlotStep);
  const double chunks = load.token_tiles * 3 * static_cast<double>(problem.n * problem.k) / (kBandRows * kChunkK);
  return 3 + beside_dram_us(cycles_to_us(chunks * kCyclesPerChunk / device.cores, device), load, problem, device);
}

}  // namespace blockscale::sm90
