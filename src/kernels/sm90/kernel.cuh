// Both products of an MoE layer, or a grouped GEMM, on Hopper as one persistent kernel.
//
// Hopper has no block-scaled MMA, and wgmma takes only its A operand from registers. So the weights are A, decoded in
// registers to 16 bits or to E4M3, and the tokens are B, whose width is chosen per task from 8 up.
// Roles: the first warpgroups decode, multiply and store; the warps after them fill the ring (producers.cuh).
// Invariant: a stage is released only after the last wgmma that reads it has retired.
#pragma once

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/moe/pipeline.h"
#include "kernels/sm90/multiply.cuh"
#include "kernels/sm90/planner.h"
#include "kernels/sm90/producers.cuh"
#include "kernels/sm90/store.cuh"

namespace blockscale::sm90 {

// Releases stages that hold nothing for this warp.
template <class C>
__device__ __forceinline__ void skip_stages(int count, StageCursor<C>& stage) {
  for (; count > 0; --count, stage.advance()) {
    stage.wait_until_full();
    barrier_arrive(stage.empty());
  }
}

// In a pass of its own, no load waits behind a store.
template <class C>
__device__ __forceinline__ void weigh_slots(const float* slot_weights, const Task& task,
                                            typename C::Accumulators& acc) {
  const float* const own = slot_weights + task.first_slot + first_own_slot();
  const int slots_left = task.slots - first_own_slot();
#pragma unroll
  for (int index = 0; index < C::kMaxSlots / 4; ++index) {
    const int j = index / 2;
    const int i = index % 2;
    const float weight = 8 * j + i < slots_left ? own[8 * j + i] : 0;
#pragma unroll
    for (int row = 0; row < 2 * C::kPairs; ++row) acc[row / 2][4 * j + row % 2 * 2 + i] *= weight;
  }
}

template <class C>
__device__ __forceinline__ void store_task(const Phase& phase, const typename C::TaskEntry& entry, int task_row,
                                           typename C::Accumulators& acc) {
  ThreadTerms<C> terms{.slot_scales = entry.slot_scales};
#pragma unroll
  for (int row = 0; row < 2 * C::kPairs; ++row) {
    terms.multipliers[row] = entry.multipliers[C::kRowMultipliers ? task_row + row : row % 2];
    terms.biases[row] = phase.product.has_bias ? entry.biases[task_row + row] : 0;
  }
  const int row = entry.task.first_band * kBandRows + task_row;
  const SlotRange slots{entry.task.first_slot, uniform(entry.task.slots)};
  // The walk for any gate branches at each value, so these two go round it. Experts that weigh their input have no
  // biases. The tests are nested, since each would cost an ordinary task a load of its own.
  cuda::HiddenPath hidden = phase.product.epilogue.hidden;
  Phase known = phase;
  cuda::Epilogue& epilogue = known.product.epilogue;
  epilogue.slot_weights = nullptr;
  if (hidden == cuda::HiddenPath::kAnyGate) {
    if (epilogue.activation.weighs_input) weigh_slots<C>(phase.product.epilogue.slot_weights, entry.task, acc);
    if (epilogue.activation.function == ActivationFunction::kSitu) {
      epilogue.hidden = cuda::HiddenPath::kAnyGate;  // As constants, they leave only SiTU in this copy of the walk.
      epilogue.activation.function = ActivationFunction::kSitu;
      return store_directly<C>(known, entry.task.group, row, slots, terms, acc);
    }
    constexpr auto kOwnCopy = kSigmoidGates;  // Device code cannot refer to a constant of class type.
    if (kOwnCopy.contains(epilogue.activation.function)) hidden = cuda::HiddenPath::kSigmoidGate;
  }
  epilogue.hidden = hidden;
  store_directly<C>(known, entry.task.group, row, slots, terms, acc);
}

// Adds the accumulators of the warpgroups that split a band's K into the first one's, in a fixed order.
template <class C>
__device__ __forceinline__ void add_k_parts(const TaskCursor<C>& tasks, int k_part, float (&acc)[C::kMaxSlots / 2]) {
  static_assert(C::kBands == 1);
  constexpr int kVectors = C::kMaxSlots / 8;
  // Each task entry has its own, like the buffer, so the other parts need not wait.
  const int barrier = 1 + tasks.index();
  const auto partial = [&](int part, int j) -> float4& {
    return tasks.entry().partial_acc[((part - 1) * kVectors + j) * 128 + threadIdx.x % 128];
  };
  if (k_part != 0) {
#pragma unroll
    for (int j = 0; j < kVectors; ++j)
      partial(k_part, j) = {acc[4 * j], acc[4 * j + 1], acc[4 * j + 2], acc[4 * j + 3]};
    named_barrier_arrive(barrier, 128 * C::kKWays);
    return;
  }
  named_barrier_sync(barrier, 128 * C::kKWays);
#pragma unroll
  for (int part = 1; part < C::kKWays; ++part) {
#pragma unroll
    for (int j = 0; j < kVectors; ++j) add_to(acc, j, partial(part, j));
  }
}

template <class C>
__device__ __forceinline__ void multiply_and_store(const Params& params, typename C::Shared& shared, int warp) {
  const int warpgroup_band = warp / 4 / C::kKWays * C::kPairs;
  // A is in registers, so any thread can take any rows. Each takes adjacent ones.
  const ThreadWork work{.band = warpgroup_band + warp % 4 * C::kPairs / 4,
                        .first_pair = static_cast<int>(threadIdx.x / 4 * C::kPairs % 32),
                        .k_part = warp / 4 % C::kKWays,
                        .magnitudes = shared_address(&shared.magnitudes)};
  StageCursor<C> stage(shared);
  for (TaskCursor<C> tasks(shared); uniform(tasks.wait_until_posted()); tasks.mark_done(), tasks.advance()) {
    const Task& task = tasks.entry().task;
    const Phase& phase = params.phases[uniform(task.phase)];
    const int slots = uniform(task.slots);
    if (uniform(task.first_band) + warpgroup_band >= phase.bands) {
      skip_stages(ceil_div(phase.chunks, C::stage_chunks(slots)), stage);
      continue;
    }
    typename C::Accumulators acc;
    clear<C, C::kMaxSlots>(acc);  // If each width cleared only its own, ptxas would take three times the instructions.
    cuda::with_constant<1, C::kMaxSlots / C::kSlotStep>(ceil_div(slots, C::kSlotStep), [&](auto steps) {
      MainLoop<C, steps() * C::kSlotStep>(work, stage, acc).run(phase.chunks);
    });
    if constexpr (C::kKWays > 1) add_k_parts(tasks, work.k_part, acc[0]);
    if constexpr (C::kFp8) tasks.wait_until_scaled();
    if (work.k_part == 0) store_task<C>(phase, tasks.entry(), work.band * kBandRows + 2 * work.first_pair, acc);
  }
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, 1) band_products(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleBytes) std::byte dynamic_shared[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(dynamic_shared);
  init_barriers<C>(shared);

  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  const int producer = warp - 4 * C::kWarpgroups;
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();

  if (producer < 0) {
    grow_registers<C::kRegisters>();
    multiply_and_store<C>(params, shared, warp);
  } else if (producer >= 4) {
    shrink_registers<40>();
    gather_tokens<C>(params, shared);
  } else {
    shrink_registers<24>();
    if (producer == 0) {
      stream_weights<C>(params, shared);
    } else if (producer == 1) {
      retire_tasks<C>(params, shared);
    } else if (producer == 2) {
      publish_tokens<C>(params, shared);
    }
  }
}

template <Format kFormat, DType kType, Tiling kTiling>
struct Entry {
  using C = Config<kFormat, kType, kTiling>;

  static LaunchCode launch(const cuda::GemmChain& work, const Problem& problem, const Device& device, void* stream) {
    const Params params = plan_launch(kTiling, work, problem.format);
    return cuda::launch_chained(band_products<C>, {device.cores, C::kThreads, C::kSmemBytes}, device, stream, params);
  }
  static LaunchCode prepare() { return cuda::reserve_shared_memory(band_products<C>, C::kSmemBytes); }
  static double estimate(const Problem& problem, const Device& device) { return estimate_us(kTiling, problem, device); }
  static const char* refuse(const Problem& problem, const Device& device) {
    if (problem.op == Op::kGemm) return "takes only groups";
    return C::kFp8 ? refuse_long_fp8_sums(problem, device) : nullptr;
  }

  static constexpr cuda::GemmBackend kBackend{packing_of(kTiling, kFormat), kTiling.max_slots, launch, prepare,
                                              C::kFp8};

  static Kernel describe(std::string_view name) {
    const Needs needs{.formats = {kFormat},
                      .dtypes = {kType},
                      .features = {Feature::kWgmma, Feature::kBulkCopy, Feature::kDependentLaunch},
                      .smem_bytes = C::kSmemBytes,
                      .input_quant = C::kFp8 ? EnumSet{InputQuant::kFp8} : cuda::kAsGivenOrRounded};
    return cuda::describe<kBackend>({.name = name,
                                     .needs = needs,
                                     .sum_order = kTiling.k_ways == 1 ? "wgmma along K" : "",
                                     .refuse = refuse,
                                     .estimate_us = estimate});
  }
};

}  // namespace blockscale::sm90
