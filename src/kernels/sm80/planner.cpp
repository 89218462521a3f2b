#include "kernels/sm80/planner.h"

#include <algorithm>
#include <cmath>

namespace blockscale::sm80 {
namespace {

using namespace cuda::bands;

constexpr int kMostParts = 16;
constexpr int64_t kMostPartialBytes = 16 << 20;

int64_t part_bytes(const Problem& problem) { return problem.m * round_up(problem.n, 4) * int64_t{sizeof(float)}; }

constexpr double slot_cost(const Tiling& tiling) { return tiling.int8 ? 0.6 : 1; }

// The constants were fitted on an H200, and follow another GPU through its rates.
WorkCounts count_dense_work(const Tiling& tiling, int parts, const Problem& problem, const Device& device) {
  constexpr double kSlotsPerDecode = 28;  // Decoding a weight takes as long as the MMAs of this many slots.
  constexpr double kIdleCtas = 0.3;       // A wave's stalls cost as much as this many more CTAs.
  constexpr double kCrowding = 0.2;       // CTAs do not spread evenly, so the busiest SM fills this part of its room.
  constexpr double kWaveCycles = 1300;
  constexpr double kSumLaunchUs = 2;
  const int64_t tiles = ceil_div(problem.m, tiling.slots);
  const int step = std::max(cuda::kSlotStep, tiling.slots / 4);
  const int64_t width = std::max<int64_t>(round_up(ceil_div(problem.m, tiles), step), tiling.slots / 2);
  const int64_t tasks = tiles * ceil_div(problem.n, tiling.bands * kBandRows) * parts;
  const auto even = static_cast<double>(ceil_div(tasks, device.cores));
  const double waves = std::ceil(even / tiling.ctas_per_sm);
  const double crowded = tasks > device.cores ? kCrowding * (waves * tiling.ctas_per_sm - even) : 0;
  const double task_flops = 2.0 * tiling.bands * kBandRows * tiling.part_chunks(problem.k, parts) * kChunkK *
                            (tiling.int8 ? 2 : 1) * (kSlotsPerDecode + slot_cost(tiling) * static_cast<double>(width));
  const auto partial_bytes = static_cast<double>(parts * part_bytes(problem));
  return {
      .sm_cycles =
          (even + crowded + kIdleCtas * waves) * task_flops / device.rates.mma_flops_per_cycle + waves * kWaveCycles,
      .dram_bytes = static_cast<double>(problem.n * problem.k) * chunk_bytes(problem.format) / (kBandRows * kChunkK),
      .launches = 1,
      .latency_us = parts > 1 ? kSumLaunchUs + partial_bytes / device.rates.dram_bytes_per_us : 0};
}

}  // namespace

double estimate_us(const Tiling& tiling, int k_parts, const Problem& problem, const Device& device) {
  if (problem.op == Op::kGemm && problem.m > 0)
    return time_us(count_dense_work(tiling, k_parts, problem, device), device.rates);
  const cuda::TaskModel task{.rows = tiling.bands * kBandRows,
                             .slots = tiling.slots,
                             .least_slots = tiling.slots / 2,
                             .slot_cost = slot_cost(tiling),
                             .busy_ctas = std::min(2, tiling.ctas_per_sm)};
  return time_us(cuda::count_work(task, problem, device), device.rates);
}

SplitOfK best_split(const Tiling& tiling, const Problem& problem, const Device& device) {
  const int32_t chunks = ceil_div(tiling.row_halves(problem.k), kChunkK);
  const int forced = device.tuning.cluster_ctas;
  SplitOfK best{1, estimate_us(tiling, 1, problem, device)};
  for (int parts = 2; parts <= (forced != 0 ? std::min(forced, kMostParts) : kMostParts); ++parts) {
    if (parts * part_bytes(problem) > kMostPartialBytes) break;
    if ((parts - 1) * tiling.part_chunks(problem.k, parts) >= chunks) continue;
    const double us = estimate_us(tiling, parts, problem, device);
    if (us < best.us || forced != 0) best = {parts, us};
  }
  return best;
}

int64_t partial_sums_bytes(const Problem& problem) {
  return std::min(kMostParts * part_bytes(problem), kMostPartialBytes);
}

// A CTA for each task that there may be, so that the hardware balances them. A persistent grid takes a third longer
// whenever the kernel before keeps one of its CTAs from starting.
int32_t grid_tiles(const Tiling& tiling, const cuda::Schedule& schedule, int64_t row_tasks, const Problem& problem,
                   const Device& device) {
  constexpr int64_t kMostWaves = 32;
  const int64_t slots = problem.m * (problem.op == Op::kMoe ? problem.slots_per_token() : 1);
  const int64_t tiles =
      schedule.is_dense() ? schedule.tile_count() : cuda::most_tiles(slots, problem.all_groups(), tiling.slots);
  return static_cast<int32_t>(std::min(tiles, ceil_div(kMostWaves * device.cores * tiling.ctas_per_sm, row_tasks)));
}

}  // namespace blockscale::sm80
