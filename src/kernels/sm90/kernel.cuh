// Dense GEMM, grouped GEMM and both products of an MoE layer on Hopper, as one persistent kernel.
//
// Hopper has no FP4 MMA, and wgmma takes only its A operand from registers. So the weights are A, decoded in
// registers, and the tokens are B, whose width is chosen per task from 8 up.
// Roles: the last warpgroup fills the ring (producers.cuh); the others decode, multiply and store.
// Invariant: a stage is released only after the last wgmma that reads it has retired.
#pragma once

#include "kernels/cuda/driver.h"
#include "kernels/cuda/launch.cuh"
#include "kernels/sm90/multiply.cuh"
#include "kernels/sm90/planner.h"
#include "kernels/sm90/producers.cuh"
#include "kernels/sm90/store.cuh"

namespace blockscale::sm90 {

// Releases stages that hold nothing for this warp.
template <class C>
__device__ __forceinline__ void skip_stages(int count, StageCursor<C>& stage) {
  for (; count > 0; --count, stage.next()) {
    stage.wait_until_full();
    __syncwarp();
    barrier_arrive(stage.empty(), threadIdx.x % 32 == 0);
  }
}

// Adds the sums of the warpgroups that split a band's K into the first one's, in a fixed order.
template <class C>
__device__ __forceinline__ void add_k_parts(const TaskCursor<C>& tasks, int warpgroup, int k_ways,
                                            float (&sums)[C::kMaxSlots / 2]) {
  constexpr int kVectors = C::kMaxSlots / 8;
  const int barrier = 1 + 2 * tasks.index() + warpgroup / k_ways;  // The slot's own, like the buffer.
  const auto partial = [&](int of, int j) -> float4& {
    return tasks.slot().partial_sums[((of - 1) * kVectors + j) * 128 + threadIdx.x % 128];
  };
  if (warpgroup % k_ways != 0) {
#pragma unroll
    for (int j = 0; j < kVectors; ++j)
      partial(warpgroup, j) = {sums[4 * j], sums[4 * j + 1], sums[4 * j + 2], sums[4 * j + 3]};
    named_barrier_arrive(barrier, 128 * k_ways);
    return;
  }
  named_barrier_sync(barrier, 128 * k_ways);
  for (int part = 1; part < k_ways; ++part) {
#pragma unroll
    for (int j = 0; j < kVectors; ++j) {
      const float4 other = partial(warpgroup + part, j);
      sums[4 * j] += other.x;
      sums[4 * j + 1] += other.y;
      sums[4 * j + 2] += other.z;
      sums[4 * j + 3] += other.w;
    }
  }
}

template <class C>
__device__ __forceinline__ void run_task(const Params& params, const TaskCursor<C>& tasks, StageCursor<C>& stage,
                                         int warp) {
  const Task& task = tasks.slot().task;
  const Phase& phase = params.phases[uniform(task.phase)];
  const int slots = uniform(task.slots);
  const int stage_chunks = uniform(task.stage_chunks);
  const int k_ways_log2 = C::kSplitsK ? phase.k_ways_log2 : 0;
  const int k_ways = 1 << k_ways_log2;
  const int warpgroup = warp / 4;
  const int k_part = warpgroup & (k_ways - 1);
  const int warpgroup_band = (warpgroup >> k_ways_log2) * C::kPairs;
  if (warpgroup_band >= uniform(task.bands)) {
    skip_stages(ceil_div(phase.chunks, stage_chunks), stage);
    return;
  }

  // A is in registers, so any thread can take any rows. Each takes adjacent ones.
  const int band = warpgroup_band + warp % 4 * C::kPairs / 4;
  const int first_pair = static_cast<int>(threadIdx.x / 4 * C::kPairs % 32);
  const int tokens_bytes = round_up(slots, cuda::kSlotStep) * kTokenChunkBytes;
  const Share share{.chunks = (phase.chunks - k_part + k_ways - 1) >> k_ways_log2,
                    .stage_chunks = stage_chunks >> k_ways_log2,
                    .k_ways = k_ways,
                    .tokens_offset = k_part * tokens_bytes,
                    .weights_offset = stage_chunks * tokens_bytes + (band * stage_chunks + k_part) * C::kChunkBytes,
                    .first_pair = first_pair};
  typename C::Sums sums = {};
  const auto pin_sums = [&] {  // Keeps ordinary accesses to them out of the wgmma region.
#pragma unroll
    for (auto& pair : sums) {
#pragma unroll
      for (float& sum : pair) pin(sum);
    }
  };
  pin_sums();
  multiply_narrowest<C>(slots, share, stage, sums);
  pin_sums();

  if constexpr (C::kSplitsK) {
    if (k_ways > 1) {
      if (k_part != 0 && (phase.chunks - 1) % stage_chunks < k_part) skip_stages(1, stage);  // A short last stage.
      add_k_parts(tasks, warpgroup, k_ways, sums[0]);
      if (k_part != 0) return;
    }
  }
  store<C>(phase, params.swiglu, tasks.slot(), band * kBandRows + 2 * first_pair, sums);
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1) fp4_products(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleBytes) std::byte dynamic_shared[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(dynamic_shared);
  init_barriers<C>(shared);

  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  const int producer = warp - 4 * C::kWarpgroups;
  // Packed weights do not depend on the kernel before, so a dense GEMM streams them while that one finishes.
  if (producer != 0 || !params.schedule.is_dense()) {
    cuda::wait_for_previous_kernel();
    cuda::let_next_kernel_start();
  }

  constexpr bool kMovesRegisters = C::kPairs == 2;
  if (producer >= 0) {
    if constexpr (kMovesRegisters) shrink_registers<40>();
    if (producer >= 2) {
      gather_tokens<C>(params, shared);
    } else if (elect_one()) {
      producer == 0 ? stream_weights<C>(params, shared) : retire_tasks<C>(params, shared);
    }
  } else {
    if constexpr (kMovesRegisters) grow_registers<232>();
    StageCursor<C> stage(params, shared);
    for (TaskCursor<C> tasks(shared); uniform(tasks.wait_until_posted()); tasks.next()) {
      run_task<C>(params, tasks, stage, warp);
      tasks.mark_warp_done();
    }
  }
}

template <Format kFormat, DType kType, Tiling kTiling>
struct Entry {
  using C = Config<kFormat, kType, kTiling>;

  static LaunchCode launch(const cuda::Work& work, const Problem& problem, const Device& device, void* stream) {
    const Launch plan = plan_launch(kTiling, C::kRingBytes, work, problem, device);
    // All of the shared memory, even for a short ring: an early start must not put two blocks on one SM.
    const cuda::Grid grid{plan.blocks, C::kThreads, kSm90.smem_per_block};
    return cuda::launch_chained(fp4_products<C>, grid, device, stream, plan.params);
  }
  static LaunchCode prepare() { return cuda::reserve_shared_memory(fp4_products<C>, kSm90.smem_per_block); }
  static double estimate(const Problem& problem, const Device& device) { return estimate_us(kTiling, problem, device); }

  static constexpr cuda::Multiplier kMultiplier{&kPacking, kTiling.max_slots, launch, prepare};

  static Kernel describe(std::string_view name) {
    return cuda::describe<kMultiplier>(name,
                                       {.formats = {kFormat},
                                        .dtypes = {kType},
                                        .features = {Feature::kWgmma, Feature::kBulkCopy, Feature::kDependentLaunch},
                                        .smem_bytes = kSm90.smem_per_block},
                                       estimate);
  }
};

}  // namespace blockscale::sm90
