#include "kernels/blackwell/planner.h"

#include "kernels/cuda/moe/partial_sums.h"
#include "kernels/cuda/moe/pipeline.h"

namespace blockscale::blackwell {
namespace {

// An MMA takes the same time for the same bytes, whatever their type.
double slot_cost(const Tiling& tiling) { return tiling.mma_cost * tiling.chunk_line_bytes / (2 * tiling.chunk_k); }

int64_t count_tasks(const Tiling& tiling, int64_t rows, int64_t lines) {
  return round_up(ceil_div(rows, tiling.rows), ctas_of(tiling.sharing)) * ceil_div(lines, tiling.lines);
}

}  // namespace

int32_t parts_of_k(const Tiling& tiling, const Problem& problem, const Device& device) {
  constexpr int kLeastK = 512;  // A shorter part would cost more to add up than to multiply.
  const int64_t forced = device.tuning.cluster_ctas;
  const int64_t wanted =
      forced != 0 ? forced : std::min(device.cores / count_tasks(tiling, problem.n, problem.m), problem.k / kLeastK);
  const int64_t fitting = std::min<int64_t>(cuda::kMostParts, cuda::kMostPartialBytes / cuda::part_bytes(problem));
  const auto parts = static_cast<int>(std::max<int64_t>(std::min(wanted, fitting), 1));
  return ceil_div(tiling.chunks(problem.k), tiling.part_chunks(problem.k, parts));
}

double packed_estimate_us(const Tiling& tiling, int parts, const Problem& problem, const Device& device) {
  const cuda::TaskModel task{.rows = tiling.rows,
                             .slots = tiling.lines,
                             .least_slots = mma_lines(tiling.sharing, 1),
                             .slot_cost = slot_cost(tiling),
                             .weight_cost = tiling.scaled ? 0.5 : 0.75,
                             .cluster_ctas = ctas_of(tiling.sharing),
                             .makes_block_codes = tiling.scaled};
  WorkCounts work = cuda::count_work(task, problem, device);
  if (parts > 1) {  // All the parts are one wave.
    work.sm_cycles *= static_cast<double>(tiling.part_chunks(problem.k, parts)) / tiling.chunks(problem.k);
    work.launches += 2.0 / 3;  // The kernel that adds them up is a short one.
    work.latency_us = static_cast<double>(parts * cuda::part_bytes(problem)) / device.rates.dram_bytes_per_us;
  }
  return time_us(work, device.rates);
}

// Loads overlap the MMAs, but the two are added, since they share the ports of shared memory and the chip's power.
double matmul_estimate_us(const Tiling& tiling, const Problem& problem, const Device& device) {
  constexpr double kL2BytesPerCycle = 48;
  const double mma_cycles =
      2.0 * tiling.rows * tiling.lines * tiling.chunk_k * slot_cost(tiling) / device.rates.mma_flops_per_cycle;
  const int loaded_lines = tiling.rows + tiling.lines / ctas_of(tiling.sharing);
  const double chunk_cycles = mma_cycles + loaded_lines * tiling.chunk_line_bytes / kL2BytesPerCycle;
  const int64_t waves = ceil_div(count_tasks(tiling, problem.m, problem.n), device.cores);
  const int64_t chunks = std::max(tiling.chunks(problem.k), 1);
  const int64_t bytes =
      (problem.m + problem.n) * chunks * tiling.chunk_line_bytes + problem.m * problem.n * dtype_bytes(problem.dtype);
  return time_us({.sm_cycles = static_cast<double>(waves * chunks) * chunk_cycles,
                  .dram_bytes = static_cast<double>(bytes),
                  .launches = 1},
                 device.rates);
}

}  // namespace blockscale::blackwell
