// Dense and grouped GEMM on Hopper, at every number of rows.
//
// It has the layer's main loop, but its rows need no gather, so both operands come by TMA. Tasks that would leave SMs
// idle, as all of a narrow product's would and the last wave of any other, are split along K: over a cluster, or as
// stream-K. Roles: the first warpgroups decode, multiply and store; one warp streams weights, one tokens, one
// relays stream-K's flags, and one lets the next kernel start. Invariant: a cluster's task is its last, so its partial
// sums can take the place of the ring.
#pragma once

#include <string>
#include <vector>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/moe/pipeline.h"
#include "kernels/sm90/gemm_planner.h"
#include "kernels/sm90/gemm_store.cuh"
#include "kernels/sm90/gemm_stream.cuh"
#include "kernels/sm90/multiply.cuh"

namespace blockscale::sm90::gemm {

// A CTA in half an SM lets the next kernel start once it has only these chunks left to request. That kernel's first
// weights then fill the gap between the two. Sooner, they would delay this one's.
inline constexpr int kLeadChunks = 16;

// One warp speaks for its CTA.
__device__ __forceinline__ void let_next_start() {
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
}

// A dense GEMM's packed weights do not depend on the kernel before, so the ring fills before any wait.
template <class C>
__device__ __forceinline__ void stream_weights(const Params& params, typename C::Shared& shared) {
  const Phase& phase = params.phase;
  Cursor<C> stage(params, shared);
  int requested = 0;
  for (TaskWalk<C> walk(params); uniform(walk.has_task()); walk.advance()) {
    const Task task = walk.task();
    const bool is_last = walk.is_last();
    const uint64_t policy = cache_policy(task.tile.group_tiles == 1);
    const int bands = min(C::kBands, phase.bands - task.first_band);
    const int stage_chunks = params.stage_chunks[task.width / cuda::kSlotStep];
    const std::byte* from = phase.product.weights + task.tile.group * phase.product.group_bytes + phase.bands_offset +
                            int64_t{task.first_band} * phase.band_bytes + task.first_chunk * C::kChunkBytes;
    for (int left = task.chunks; left > 0; left -= stage_chunks, from += stage_chunks * C::kChunkBytes) {
      if (C::kCtasPerSm > 1 && requested++ >= params.stages && is_last && left <= kLeadChunks) let_next_start();
      const int bytes = min(left, stage_chunks) * C::kChunkBytes;
      stage.wait_until_empty();
      if (elect_one()) {
        barrier_arrive_expecting(stage.full(), bands * bytes);
        const uint32_t to = stage.data() + stage_chunks * C::slot_bytes(task.width);
#pragma unroll
        for (int band = 0; band < C::kBands; ++band) {
          if (band >= bands) break;
          copy_bulk(to + band * stage_chunks * C::kChunkBytes, from + band * phase.band_bytes, bytes, stage.full(),
                    policy);
        }
      }
      stage.advance();
    }
  }
  __syncwarp();
  if (C::kCtasPerSm > 1) let_next_start();
}

// Rows past the tile's slots are other groups' or zeros, and K's tail is zeros.
template <class C>
__device__ __forceinline__ void stream_tokens(const Params& params, typename C::Shared& shared) {
  Cursor<C> stage(params, shared);
  for (TaskWalk<C> walk(params); uniform(walk.has_task()); walk.advance()) {
    const Task task = walk.task();
    const int stage_chunks = params.stage_chunks[task.width / cuda::kSlotStep];
    const int end = task.first_chunk + task.chunks;
    for (int first = task.first_chunk; first < end; first += stage_chunks, stage.advance()) {
      const int chunks = min(end - first, stage_chunks);
      stage.wait_until_empty();
      if (!elect_one()) continue;
      barrier_arrive_expecting(stage.full(), chunks * task.width * kTokenChunkBytes);
      // Each instruction here waits for the last, so a loop that served both cases would starve a group's wide tile.
      uint32_t to = stage.data();
      if (C::kCtasPerSm > 1 || params.schedule.is_dense()) {
        constexpr int kMostChunks = C::stage_chunks(C::kSlotStep);
        cuda::wait_for_previous_kernel();  // It comes this late, since all that follows it adds to the product's time.
#pragma unroll
        for (int chunk = 0; chunk < kMostChunks; ++chunk) {
          if (chunk > 0 && chunk >= chunks) break;
          copy_box(to + chunk * task.width * kTokenChunkBytes, &params.input, (first + chunk) * kTokenChunkBytes,
                   task.tile.first_slot, stage.full());
        }
      } else if constexpr (C::kCtasPerSm == 1) {
#pragma unroll 1
        for (int chunk = first; chunk < first + chunks; ++chunk) {
#pragma unroll 1
          for (int slot = 0; slot < task.width; slot += kGroupBoxSlots, to += kGroupBoxSlots * kTokenChunkBytes)
            copy_box(to, &params.input, chunk * kTokenChunkBytes, task.tile.first_slot + slot, stage.full());
        }
      }
    }
  }
}

// The loads pass while the task is multiplied. Rows past the last band have no terms, and are not stored.
template <class C>
__device__ __forceinline__ ThreadTerms<C> load_terms(const Phase& phase, const Task& task, int row,
                                                     const float* slot_scales) {
  const std::byte* const group = phase.product.weights + task.tile.group * phase.product.group_bytes;
  const auto pair_at = [&](int offset) { return __ldg(reinterpret_cast<const float2*>(group + offset)); };
  const int row_bytes = row < phase.product.rows ? row * int{sizeof(float)} : 0;
  const float2 multipliers = pair_at(phase.multipliers_offset + (C::kRowMultipliers ? row_bytes : 0));
  const float2 biases = phase.product.has_bias ? pair_at(phase.biases_offset + row_bytes) : float2{};
  return {{multipliers.x, multipliers.y}, {biases.x, biases.y}, slot_scales};
}

template <class C>
__device__ __forceinline__ void multiply_and_store(const Params& params, typename C::Shared& shared, int warpgroup) {
  const ThreadWork work{.band = warpgroup / C::kKWays,
                        .first_pair = static_cast<int>(threadIdx.x / 4 % 32),
                        .k_part = warpgroup % C::kKWays,
                        .magnitudes = shared_address(&shared.magnitudes)};
  float* const slot_scales = shared.slot_scales[work.band];
  const StreamedSums<C> streamed(params);
  Cursor<C> stage(params, shared);
  for (TaskWalk<C> walk(params); uniform(walk.has_task()); walk.advance()) {
    const Task task = walk.task();
    const int row = (task.first_band + work.band) * kBandRows + 2 * work.first_pair;
    const ThreadTerms<C> terms = load_terms<C>(params.phase, task, row, slot_scales);
    if constexpr (C::kFp8) {
      cuda::wait_for_previous_kernel();
      sync_band(work.band, C::kKWays);  // The last task's scales have been used.
      for (auto slot = static_cast<int>(threadIdx.x % 128); work.k_part == 0 && slot < task.tile.slots; slot += 128)
        copy_4_bytes(shared_address(slot_scales + slot), params.slot_scales + task.tile.first_slot + slot);
    }
    const bool stores_boxes = C::kKWays == 1 && params.stores_boxes && !task.is_part;
    const bool hands_on = C::kMayStream && streamed.hands_on(task);
    typename C::Accumulators acc;
    // Without setmaxnreg, ptxas counts unset accumulators as live throughout and runs out of registers.
    if constexpr (!C::kMovesRegisters) clear<C, C::kMaxSlots>(acc);
    cuda::with_constant<1, C::kMaxSlots / C::kSlotStep>(task.width / C::kSlotStep, [&](auto steps) {
      constexpr int kWidth = steps() * C::kSlotStep;
      if constexpr (C::kMovesRegisters) clear<C, kWidth>(acc);
      MainLoop<C, kWidth, Cursor<C>>(work, stage, acc).run(task.chunks);
      cuda::wait_for_previous_kernel();  // Before the loop, ptxas would move the terms' loads behind it.
      if constexpr (C::kFp8) {
        wait_for_copies();
        sync_band(work.band, C::kKWays);
      }
      if constexpr (C::kKWays > 1) {
        add_k_parts<C, kWidth>(shared, work.band, work.k_part, acc[0]);
        if (!walk.is_last()) sync_band(work.band, C::kKWays);
      } else if (hands_on) {
        streamed.template hand_on<kWidth>(acc[0]);
      } else {
        if (C::kMayStream && streamed.takes_over(task)) streamed.template take_over<kWidth>(acc[0]);
        if (stores_boxes) store_boxes<C, kWidth>(params, shared, task, work.band, terms, acc[0]);
      }
    });
    if (task.is_part) {
      if (C::kKWays == 1 && threadIdx.x % 128 == 0) wait_until_boxes_are_read();
      __syncwarp();
      cluster_arrive();
      const ClusterSum<C> sum(params, shared, task, work.band);
      cluster_wait();
      if (work.k_part != 0) break;
      sum.send(acc[0]);
      sum.add_and_store(row, terms);
    } else if (!stores_boxes && !hands_on && work.k_part == 0) {
      store_directly<C>(params.phase, task.tile.group, row, {task.tile.first_slot, task.tile.slots}, terms, acc);
    }
  }
  if (C::kKWays == 1 && threadIdx.x % 128 == 0) wait_until_boxes_are_read();
}

template <class C>
__global__ void __launch_bounds__(C::kThreads, C::kCtasPerSm) band_gemm(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleBytes) std::byte dynamic_shared[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(dynamic_shared);
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  const int producer = warp - 4 * C::kWarpgroups;
  if (threadIdx.x < kMostStages) {
    barrier_init(shared_address(shared.stage_full + threadIdx.x), 2);
    barrier_init(shared_address(shared.stage_empty + threadIdx.x), C::kMultiplyingThreads);
    if (threadIdx.x == 0) barrier_init(shared_address(&shared.inbox_full), 1);
    publish_barriers();
  }
  if (producer == 1 && elect_one()) {
    prefetch_map(&params.input);
    if (params.stores_boxes) prefetch_map(&params.output);
  }
  shared.magnitudes.fill();
  __syncthreads();
  if (!params.schedule.is_dense()) cuda::wait_for_previous_kernel();  // That one lists the tiles.

  if (producer < 0) {
    if constexpr (C::kMovesRegisters) grow_registers<C::kRegisters>();
    multiply_and_store<C>(params, shared, warp / 4);
  } else {
    if constexpr (C::kMovesRegisters) shrink_registers<32>();
    if (producer == 0) {
      stream_weights<C>(params, shared);
    } else if (producer == 1) {
      stream_tokens<C>(params, shared);
    } else if (C::kMayStream && producer == 2 && params.order.streams) {
      StreamedSums<C>(params).relay();
    } else if (C::kCtasPerSm == 1 && producer == 3) {
      let_next_start();
    }
    const Order& order = params.order;
    if (order.cluster_ctas.value() == 1 ||
        !order.exists(order.piece_at<false>(order.whole_tasks + blockIdx.x), params.token_tiles()))
      return;
    __syncwarp();
    cluster_arrive();  // Its barrier counts every warp.
    cluster_wait();
  }
}

// Each tiling has two entries, so that a batch-invariant plan can keep to the one that never splits K among CTAs.
template <Format kFormat, DType kType, Tiling kTiling, Splits kSplits>
struct Entry {
  using C = Config<kFormat, kType, kTiling>;

  static LaunchCode launch(const cuda::GemmChain& work, const Problem& problem, const Device& device, void* stream) {
    const Params params = plan_launch(kTiling, kSplits, work, problem, device);
    const auto cluster_ctas = static_cast<int>(params.order.cluster_ctas.value());
    const cuda::Grid grid{params.order.ctas.value(), C::kThreads, C::memory().bytes(),
                          cluster_ctas > 1 ? cluster_ctas : 0};
    return cuda::launch_chained(band_gemm<C>, grid, device, stream, params);
  }
  static LaunchCode prepare() { return cuda::reserve_shared_memory(band_gemm<C>, C::memory().bytes()); }
  static double estimate(const Problem& problem, const Device& device) {
    return best_cut(kTiling, kSplits, problem, device).us;
  }
  static const char* refuse(const Problem& problem, const Device& device) {
    if (kSplits != Splits::kNever && problem.op != Op::kGemm) return cuda::refuse_groups(problem, device);
    return C::kFp8 ? refuse_long_fp8_sums(problem, device) : nullptr;
  }

  static int64_t scratch_bytes(const Problem& problem) { return hand_over_bytes(kTiling, kSplits, problem); }

  static constexpr cuda::GemmBackend kBackend{
      packing_of(kTiling, kFormat), kTiling.max_slots, launch, prepare, C::kFp8, scratch_bytes};

  static Kernel describe(std::string_view name) {
    Needs needs{.formats = {kFormat},
                .dtypes = {kType},
                .features = {Feature::kWgmma, Feature::kBulkCopy, Feature::kDependentLaunch},
                .smem_bytes = C::memory().bytes(),
                .input_quant = C::kFp8 ? EnumSet{InputQuant::kFp8} : cuda::kAsGivenOrRounded};
    // On a narrow matrix a skinny kernel's estimates would take every batch size off the FP8 tensor cores.
    if (kTiling.ctas_per_sm > 1)
      needs.input_quant = {InputQuant::kAsGiven, InputQuant::kNvfp4, InputQuant::kMxfp4, InputQuant::kMxfp8,
                           InputQuant::kNvfp4Static};
    if (kSplits != Splits::kNever) needs.features.insert(Feature::kClusters);
    return cuda::describe<kBackend, false>(
        {.name = name,
         .needs = needs,
         .sum_order = kSplits == Splits::kNever && kTiling.k_ways == 1 ? "wgmma along K" : "",
         .bits_depend_on_batch = kSplits != Splits::kNever,
         .refuse = refuse,
         .estimate_us = estimate});
  }
};

// The entries of one format and type. The first of two that tie is chosen, so the unsplit ones come first.
template <Format kFormat, DType kType, bool kFp8>
void add_entries(std::vector<Kernel>& kernels, std::string_view stem) {
  const auto add = [&]<Tiling kTiling, Splits kSplits = Splits::kWhereFaster>(std::string_view suffix) {
    kernels.push_back(Entry < kFormat, kType, kFp8 ? kTiling.on_fp8() : kTiling,
                      kSplits > ::describe(lasting_name(stem, suffix)));
  };
  add.template operator()<kWidest, Splits::kNever>("_t256");
  add.template operator()<kSquare, Splits::kNever>("_t192");
  add.template operator()<kWidest>("_t256_split");
  add.template operator()<kSquare>("_t192_split");
  if constexpr (!kFp8) {
    add.template operator()<kSkinny>("_skinny");
    add.template operator()<kSkinnyWide>("_skinny_wide");
    add.template operator()<kSkinnyPair>("_skinny_pair");
  }
  // Only FP4 leaves two warpgroups behind DRAM.
  if constexpr (!kFp8 && is_fp4(kFormat)) add.template operator()<kSkinnyTrio>("_skinny_trio");
}

// `stem` is the start of their names.
template <Format kFormat, bool kFp8 = false>
std::span<const Kernel> entries(const std::string& stem) {
  static const std::vector<Kernel> kKernels = [&] {
    std::vector<Kernel> kernels;
    add_entries<kFormat, DType::kBf16, kFp8>(kernels, stem + "_bf16");
    add_entries<kFormat, DType::kF16, kFp8>(kernels, stem + "_f16");
    return kernels;
  }();
  return kKernels;
}

}  // namespace blockscale::sm90::gemm
