// B200, B300 and Thor: one thread fills the ring by TMA, one multiplies into tensor memory, and one warpgroup stores a
// task's accumulators while the next one's grow beside them.
//
// With packed weights that thread loads only them, and another warpgroup loads the slots' rows. For 16-bit activations
// two more warpgroups decode the weights, a stage each in turn, and write them to tensor memory, where the MMA reads A.
#pragma once

#include "kernels/blackwell/entries.cuh"
#include "kernels/cuda/weights/band_decode.cuh"
#include "kernels/sm100/descriptors.h"
#include "kernels/sm100/ptx.cuh"

namespace blockscale::sm100 {

using namespace blackwell;

template <class Job>
class Cta {
  using Pair = typename Job::Operands;
  using Task = typename Job::Task;

  // Tensor memory holds two tasks' accumulators, then either one stage's scales or every stage's decoded weights.
  static constexpr int kColumns = 512;
  static constexpr int kAccColumns = 2 * Job::kLines;
  static constexpr int kWeightColumns = Pair::kStageK / 2;
  static constexpr int kMostStages = Pair::kScaled ? 16 : (kColumns - kAccColumns) / kWeightColumns;

  // The roles, by their first warps. Those that are warpgroups come first, so that each has all four quarters of the
  // lanes of tensor memory.
  static constexpr int kDecoders = Pair::kScaled ? 0 : 2;  // These count warpgroups.
  static constexpr int kRowWarp = 4;                       // The warps before it store.
  static constexpr int kDecoderWarp = kRowWarp + (Job::kLoadsRows ? 4 : 0);
  static constexpr int kMmaWarp = kDecoderWarp + 4 * kDecoders;
  static constexpr int kLoaderWarp = kMmaWarp + 1;

 public:
  using Layout = RingLayout<Pair, Job::kLines, find_arch(100)->smem_per_block, kMostStages>;
  using Params = typename Job::Params;
  static constexpr int kThreads = 32 * (kLoaderWarp + 1);
  // A decoder must see every phase of the stages that it takes.
  static_assert(Pair::kScaled || Layout::kStages % 2 == 0);

  __device__ static void run(const Params& params) {
    const int warp = uniform(static_cast<int>(threadIdx.x / 32));
    if (threadIdx.x == 0) init_barriers(params);
    if (warp == kMmaWarp) allocate_columns(address_slot(), kColumns);
    meet();
    uint32_t memory = 0;
    load_shared<1>(&memory, address_slot());
    cuda::wait_for_previous_kernel();
    cuda::let_next_kernel_start();
    Stages ring;  // Each role walks its own copy.
    if (warp < kRowWarp) {
      store(params, memory);
    } else if (warp < kDecoderWarp) {
      if constexpr (Job::kLoadsRows) load_rows(params, ring);
    } else if (warp < kMmaWarp) {
      if constexpr (!Pair::kScaled) decode(params, ring, memory, (warp - kDecoderWarp) / 4);
    } else if (warp == kMmaWarp) {
      if (issues()) multiply(params, ring, memory);
    } else if (elect_one()) {
      load(params, ring);
    }
    meet();
    if (warp == kMmaWarp) free_columns(memory, kColumns);
  }

 private:
  using Stages = Ring<Layout>;

  __device__ static uint32_t acc_full(uint32_t task) { return Stages::own_barrier(task % 2); }
  __device__ static uint32_t acc_empty(uint32_t task) { return Stages::own_barrier(2 + task % 2); }
  __device__ static uint32_t address_slot() { return Stages::own_barrier(4); }
  __device__ static uint32_t decoded(int stage) { return Stages::own_barrier(5 + stage); }

  __device__ static uint32_t acc_of(uint32_t memory, uint32_t task) { return memory + task % 2 * Job::kLines; }
  __device__ static uint32_t weights_of(uint32_t memory, int stage) {
    return memory + kAccColumns + stage * kWeightColumns;
  }

  // A warp reaches only these 32 lanes, which are lines of A.
  __device__ static int warp_row() { return static_cast<int>(threadIdx.x % 128 / 32 * 32); }

  __device__ static void init_barriers(const Params& params) {
    Stages::init(Job::kFullArrivals, Job::kCtas);
    for (const uint32_t task : {0, 1}) {
      barrier_init(acc_full(task), 1);
      barrier_init(acc_empty(task), 128);
    }
    for (int stage = 0; stage < Layout::kStages && !Pair::kScaled; ++stage) barrier_init(decoded(stage), 128);
    publish_barriers();
    fence_async_proxy();
    Job::prefetch_maps(params);
  }

  // Waits for every thread of the cluster.
  __device__ static void meet() {
    __syncwarp();
    fence_before_barrier();
    __syncthreads();
    if constexpr (Job::kCtas > 1) {
      cluster_arrive();
      cluster_wait();
    }
    fence_after_barrier();
  }

  __device__ static void load(const Params& params, Stages& ring) {
    load_tasks<Job>(params, ring);
    // The CTA must outlive the arrivals that are still on their way to it.
    ring.fill(Layout::kStages, [] {});
  }

  __device__ static void load_rows(const Params& params, Stages& ring) {
    Job::for_each_row_loader(params,
                             [&](const Task& task, auto& rows) { ring.fill(task.stages, [&] { rows.issue(ring); }); });
  }

  __device__ static void decode(const Params& params, Stages& ring, uint32_t memory, int decoder) {
    using cuda::bands::kBandRows;
    ring.skip(decoder);
    int stage = decoder;  // Within the task. The turns run on from one task into the next.
    Job::for_each_task(params, [&](const Task& task) {
#pragma unroll 1
      for (; stage < task.stages; stage += kDecoders, ring.skip(kDecoders)) {
        // A stage is refilled only after its last MMA, so its columns are free too.
        ring.wait_until_full();
        fence_after_barrier();
        cuda::bands::PackedChunk<Pair::kA, Pair::kType, 2> chunk;
        chunk.load(ring.a() + warp_row() / kBandRows * Pair::kChunkBytes,
                   warp_row() % kBandRows / 2 + static_cast<int>(threadIdx.x % 32 / 4 * 2));
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          Fragment steps[Pair::kSteps];
#pragma unroll
          for (int step = 0; step < Pair::kSteps; ++step) chunk.decode(half, step, steps[step]);
          store_fragments(weights_of(memory, ring.stage()) + tensor_address(warp_row() + 16 * half, 0), steps);
        }
        wait_for_fragments();
        fence_before_barrier();
        barrier_arrive(decoded(ring.stage()));
      }
      stage -= task.stages;
    });
  }

  __device__ static void multiply(const Params& params, Stages& ring, uint32_t memory) {
    uint32_t count = 0;
    Job::for_each_task(params, [&](const Task& task) {
      const uint32_t index = count++;
      barrier_wait(acc_empty(index), index / 2 % 2 ^ 1);
#pragma unroll 1
      for (int stage = 0; stage < task.stages; ++stage, ring.advance()) {
        ring.wait_until_full();
        if (!Pair::kScaled) barrier_wait(decoded(ring.stage()), ring.parity());
        if (Job::threads_copy(params)) fence_async_proxy();
        fence_after_barrier();
        multiply_stage(ring, memory, acc_of(memory, index), round_up(task.lines, 16), stage > 0);
        arrive_when_done<Job::kCtas>(ring.empty());
      }
      arrive_when_done(acc_full(index));
    });
  }

  // The copies and the MMAs run in the order of their issue, so every stage's scales take the same columns.
  __device__ static void multiply_stage(const Stages& ring, uint32_t memory, uint32_t acc, int lines, bool adds) {
    // A stage's descriptors are stage 0's, moved, which takes one instruction each.
    const uint64_t b = moved(lines_descriptor(ring.b(0), Pair::kLineBytes), Layout::kBBytes, ring.stage());
    if constexpr (Pair::kScaled) {
      const uint64_t a = moved(lines_descriptor(ring.a(0), Pair::kLineBytes), Layout::kABytes, ring.stage());
      const uint64_t scales = moved(scales_descriptor(ring.a_scales(0)), 2 * Layout::kScaleBytes, ring.stage());
      const uint32_t a_scales = memory + kAccColumns;
      const uint32_t b_scales = a_scales + 4 * Pair::kScaleTiles;
#pragma unroll
      for (int tile = 0; tile < Pair::kScaleTiles; ++tile) {
        copy_scales(a_scales + 4 * tile, moved(scales, kScaleTileBytes, tile));
        copy_scales(b_scales + 4 * tile, moved(scales, kScaleTileBytes, Pair::kScaleTiles + tile));
      }
#pragma unroll
      for (int step = 0; step < Pair::kSteps; ++step) {
        const int column = 4 * Pair::scale_tile(step);
        scaled_mma<Pair::kA, Pair::kB>(acc, moved(a, kStepBytes, step), moved(b, kStepBytes, step),
                                       scaled_instruction(Pair::kA, Pair::kB, lines, Pair::scale_byte(step)),
                                       a_scales + column, b_scales + column, adds || step > 0);
      }
    } else {
#pragma unroll
      for (int step = 0; step < Pair::kSteps; ++step) {
        plain_mma(acc, weights_of(memory, ring.stage()) + step * kStepBytes / 4, moved(b, kStepBytes, step),
                  plain_instruction(Pair::kType, lines), adds || step > 0);
      }
    }
  }

  __device__ static void store(const Params& params, uint32_t memory) {
    uint32_t count = 0;
    Job::for_each_task(params, [&](const Task& task) {
      const uint32_t index = count++;
      barrier_wait(acc_full(index), index / 2 % 2);
      fence_after_barrier();
#pragma unroll 1
      for (int line = 0; line < task.lines; line += 32) {
        Accumulators<32> acc;
        __syncwarp();
        load_accumulators(acc, acc_of(memory, index) + tensor_address(warp_row(), line));
        fence_before_barrier();
        barrier_arrive(acc_empty(index), line + 32 >= task.lines);
        Job::template store<32>(params, task, warp_row(), line, acc);
      }
    });
  }
};

template <class Job>
__global__ void __launch_bounds__(Cta<Job>::kThreads, 1)
    tensor_products(const __grid_constant__ typename Job::Params params) {
  Cta<Job>::run(params);
}

template <class OfJob>
struct Compiled {
  using Job = OfJob;
  static constexpr auto kKernel = tensor_products<Job>;
  static constexpr int kThreads = Cta<Job>::kThreads;
  static constexpr int kSmemBytes = Cta<Job>::Layout::kBytes;
  static constexpr EnumSet<Feature> kFeatures{Feature::kTcgen05, Feature::kGather4, Feature::kMulticast};
  static constexpr double kSlotCost = 0.25;
};

}  // namespace blockscale::sm100
