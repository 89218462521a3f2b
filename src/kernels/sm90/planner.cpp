#include "kernels/sm90/planner.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>

namespace blockscale::sm90 {
namespace {

int knob(const char* name, int value) {  // TUNING
  const char* text = std::getenv(name);
  return text ? std::atoi(text) : value;
}

// What uniformly random routing would give. The real one is known only on the device.
struct Load {
  double groups;  // In use.
  double token_tiles;
  double tile_slots;
};

Load expected_load(const Tiling& tiling, const Problem& problem) {
  const auto tokens = static_cast<double>(problem.m);
  const auto all = static_cast<double>(problem.groups);
  const auto picks = static_cast<double>(problem.op == Op::kMoe ? problem.top_k : 1);
  const auto shared = static_cast<double>(problem.shared_experts);
  const double routed = all * (1 - std::pow(1 - std::min(picks / all, 1.0), tokens));
  const double tiles = routed * std::ceil(tokens * picks / routed / tiling.max_slots - 1e-9) +
                       shared * std::ceil(tokens / tiling.max_slots);
  return {routed + shared, tiles, tokens * (picks + shared) / tiles};
}

Phase cut_rows(const Tiling& tiling, const Load& load, int64_t rows, int64_t k, const Device& device) {
  Phase phase{.chunks = static_cast<int32_t>(ceil_div(k, kChunkK)),
              .bands = static_cast<int32_t>(ceil_div(rows, kBandRows))};
  const int least_chunks = knob("K_LEAST", 4);
  while (tiling.splits_k() && 2 << phase.k_ways_log2 <= tiling.warpgroups &&
         phase.chunks >= least_chunks * 2 << phase.k_ways_log2) {
    ++phase.k_ways_log2;
  }
  phase.task_bands = tiling.bands() >> phase.k_ways_log2;
  const double tasks_per_block = load.token_tiles * phase.tasks() / device.cores;
  const int job_tasks = std::clamp(knob("K_JOB", 48) / (phase.chunks * phase.task_bands), 1,
                                   std::max(static_cast<int>(tasks_per_block / 8), 1));
  phase.job_bands = job_tasks * phase.task_bands;
  phase.jobs = ceil_div(phase.bands, phase.job_bands);
  return phase;
}

}  // namespace

Launch plan_launch(const Tiling& tiling, int32_t ring_bytes, const cuda::Work& work, const Problem& problem,
                   const Device& device) {
  const Load load = expected_load(tiling, problem);
  Params params{.schedule = work.schedule, .swiglu = work.swiglu};
  for (int i = 0; i < work.product_count; ++i) {
    const cuda::Product& product = work.products[i];
    Phase& phase = params.phases[i];
    phase = cut_rows(tiling, load, product.rows, product.k, device);
    phase.product = product;
    const int64_t vector_bytes = int64_t{4} * tiling.pairs;
    phase.vector_stores =
        (reinterpret_cast<intptr_t>(product.output) | product.output_stride_bytes | int64_t{2} * product.rows) %
            vector_bytes ==
        0;
  }
  params.lag_tiles = ceil_div(knob("K_LAG", 4) * device.cores / 2, params.phases[0].jobs);
  params.stages = knob("K_STAGES", 5);
  params.stage_bytes = std::min(ring_bytes / params.stages / kSwizzleBytes, knob("K_KB", 1000)) * kSwizzleBytes;
  if (params.schedule.is_dense()) params.schedule.dense_tile_slots = knob("K_DENSE", params.schedule.dense_tile_slots);
  return {params, device.cores};
}

double estimate_us(const Tiling& tiling, const Problem& problem, const Device& device) {
  const Load load = expected_load(tiling, problem);
  return tiling.splits_k() ? load.groups : 20 + 0.0 * device.cores;
}

}  // namespace blockscale::sm90
