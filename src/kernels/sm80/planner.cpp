#include "kernels/sm80/planner.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "kernels/cuda/moe/partial_sums.h"
#include "kernels/recent.h"

namespace blockscale::sm80 {
namespace {

using namespace cuda::bands;

using cuda::kMostPartialBytes;
using cuda::kMostParts;

constexpr double slot_cost(const Tiling& tiling) { return tiling.int8 ? 0.6 : 1; }

// CUDA keeps 1 KiB of shared memory for each.
int64_t resident_ctas(const Tiling& tiling, Format format, const Device& device) {
  return std::clamp<int64_t>(device.arch->smem_per_sm / (tiling.smem_bytes(format) + 1024), 1, tiling.ctas_per_sm);
}

// Of the busiest SM, in one launch of a dense GEMM. The constants were fitted on an H200.
double launch_cycles(const Tiling& tiling, int64_t row_tasks, int parts, const Problem& problem, const Device& device) {
  constexpr double kCrowding = 0.05;  // CTAs that start early spread unevenly, and take this part of the room left.
  constexpr double kWaveCycles = 840;
  const bool narrow = tiling.slots <= kNarrow.slots;
  const double slots_per_decode = narrow ? 30 : 20;  // Decoding a weight takes as long as the MMAs of this many slots.
  const double idle_ctas = narrow ? 0.2 : 0.42;      // A wave's stalls cost as much as this many more CTAs.
  const int64_t tiles = ceil_div(problem.m, tiling.slots);
  const int step = std::max(cuda::kSlotStep, tiling.slots / 4);
  const int64_t width = std::max<int64_t>(round_up(ceil_div(problem.m, tiles), step), tiling.slots / 2);
  const int64_t tasks = tiles * row_tasks * parts;
  const auto even = static_cast<double>(ceil_div(tasks, device.cores));
  const auto at_once = static_cast<double>(resident_ctas(tiling, problem.format, device));
  const double waves = std::ceil(even / at_once);
  const double crowded =
      tiling.lets_next_start_early() && tasks > device.cores ? kCrowding * (waves * at_once - even) : 0;
  const double task_flops = 2.0 * tiling.rows() * tiling.part_chunks(problem.k, parts) * kChunkK *
                            (tiling.int8 ? 2 : 1) * (slots_per_decode + slot_cost(tiling) * static_cast<double>(width));
  return (even + crowded + idle_ctas * waves) * task_flops / device.rates.mma_flops_per_cycle + waves * kWaveCycles;
}

double dense_us(const Tiling& tiling, const SplitOfK& split, const Problem& problem, const Device& device) {
  constexpr double kNextLaunchUs = 1;
  const int64_t whole = split.whole_row_tasks;
  const auto weights = static_cast<double>(problem.n * problem.k);
  WorkCounts work{
      .sm_cycles = launch_cycles(tiling, whole, 1, problem, device) +
                   launch_cycles(tiling, ceil_div(problem.n, tiling.rows()) - whole, split.parts, problem, device),
      .dram_bytes = weights * chunk_bytes(problem.format) / (kBandRows * kChunkK),
      .launches = 1};
  if (split.parts > 1) {
    const auto partial_bytes = static_cast<double>(split.parts * cuda::part_bytes(problem, whole * tiling.rows()));
    work.latency_us = (whole > 0 ? 2 : 1) * kNextLaunchUs + partial_bytes / device.rates.dram_bytes_per_us;
  }
  return time_us(work, device.rates);
}

}  // namespace

double estimate_us(const Tiling& tiling, const Problem& problem, const Device& device) {
  if (problem.op == Op::kGemm && problem.m > 0) return dense_us(tiling, {}, problem, device);
  const cuda::TaskModel task{.rows = tiling.rows(),
                             .slots = tiling.slots,
                             .least_slots = tiling.slots / 2,
                             .slot_cost = slot_cost(tiling),
                             .busy_ctas = std::min(2, tiling.ctas_per_sm)};
  return time_us(cuda::count_work(task, problem, device), device.rates);
}

SplitOfK best_split(const Tiling& tiling, const Problem& problem, const Device& device) {
  SplitOfK best{.us = estimate_us(tiling, problem, device)};
  if (problem.m == 0) return best;
  const int32_t chunks = ceil_div(tiling.row_halves(problem.k), kChunkK);
  const int64_t tiles = ceil_div(problem.m, tiling.slots);
  const int64_t tasks = tiles * ceil_div(problem.n, tiling.rows());
  const auto row_tasks_in_waves_of = [&](int64_t ctas) {
    return static_cast<int32_t>((tasks - 1) / ctas * ctas / tiles);
  };
  // A forced split is of the last wave, as on Hopper.
  const int forced = device.tuning.cluster_ctas;
  for (const int32_t whole : {0, row_tasks_in_waves_of(device.cores),
                              row_tasks_in_waves_of(device.cores * resident_ctas(tiling, problem.format, device))}) {
    for (int parts = 2; parts <= (forced != 0 ? std::min(forced, kMostParts) : kMostParts); ++parts) {
      if (parts * cuda::part_bytes(problem, int64_t{whole} * tiling.rows()) > kMostPartialBytes) break;
      if ((parts - 1) * tiling.part_chunks(problem.k, parts) >= chunks) continue;
      const double us = dense_us(tiling, {parts, whole}, problem, device);
      if (us < best.us || forced != 0) best = {parts, whole, us};
    }
  }
  return best;
}

SplitOfK recent_split(const Tiling& tiling, const Problem& problem, const Device& device) {
  const std::tuple key{tiling.slots,   tiling.int8,  problem.format,
                       problem.m,      problem.n,    problem.k,
                       device.ordinal, device.cores, device.tuning.cluster_ctas};
  thread_local Recent<std::remove_const_t<decltype(key)>, SplitOfK> splits;
  return splits.get(key, [&] { return best_split(tiling, problem, device); });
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
