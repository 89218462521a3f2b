// RTX 50, RTX PRO 6000 and DGX Spark: one warpgroup fills the ring, and two multiply from it with mma.sync.
//
// A warp has 32 lines of A. In the cooperative schedule the two warpgroups halve each task's B. In ping-pong they take
// whole tasks in turn, so that one stores while the other multiplies.
#pragma once

#include "kernels/blackwell/entries.cuh"
#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/weights/band_decode.cuh"
#include "kernels/sm120/ptx.cuh"

namespace blockscale::sm120 {

using namespace blackwell;

enum class Schedule : uint8_t { kCooperative, kPingPong };

inline constexpr int kGroupThreads = 128;
inline constexpr int kRegistersAtEntry = 168;  // What three warpgroups get.

// One warp's MMAs on one stage. With kWhole it takes all its lines of B, and has no branch to keep loads from running
// ahead; else those that the task has.
template <class Pair, int kLines>
class WarpProduct {
 public:
  __device__ WarpProduct(int row, int line)
      : row_(row),
        a_(swizzled<Pair::kLineBytes>(row + lane() % 16, lane() / 16 * 16)),
        b_(swizzled<Pair::kLineBytes>(line + lane() % 8 + lane() / 16 * 8, lane() / 8 % 2 * 16)),
        a_scales_(scale_word_offset(row + lane() / 4 + lane() % 4 * 8)),
        b_scales_(scale_word_offset(line + lane() / 4 + lane() % 4 * 8)) {}

  // Thread t of quad g holds the scales of line 8t + g of each 32, so one load serves all of the stage's MMAs.
  template <bool kWhole, class Ring>
  __device__ __forceinline__ void multiply(const Ring& ring, int lines, Accumulators<kLines>& acc) const
    requires Pair::kScaled
  {
    uint32_t a_scales[Pair::kScaleTiles];
    uint32_t b_scales[Pair::kScaleTiles][kLines / 32];
#pragma unroll
    for (int tile = 0; tile < Pair::kScaleTiles; ++tile) {
      load_shared<1>(&a_scales[tile], ring.a_scales() + tile * kScaleTileBytes + a_scales_);
      load_shared<kLines / 32>(b_scales[tile], ring.b_scales() + tile * kScaleTileBytes + b_scales_);
    }
#pragma unroll
    for (int step = 0; step < Pair::kSteps; ++step) {
      const int tile = Pair::scale_tile(step);
      const auto byte = static_cast<uint16_t>(Pair::scale_byte(step));
      const uint4 a[2]{load<is_spread(Pair::kA, Pair::kB)>(ring.a(), a_, 0, step),
                       load<is_spread(Pair::kA, Pair::kB)>(ring.a(), a_, 16, step)};
      for_each_b<kWhole, is_spread(Pair::kB, Pair::kA)>(ring, step, lines, [&](uint16_t half, int j, uint2 b) {
        scaled_mma<Pair::kA, Pair::kB>(acc[half][j], a[half], b, {a_scales[tile], byte, half},
                                       {b_scales[tile][j / 4], byte, static_cast<uint16_t>(j % 4)});
      });
    }
  }

  template <bool kWhole, class Ring>
  __device__ __forceinline__ void multiply(const Ring& ring, int lines, Accumulators<kLines>& acc) const
    requires(!Pair::kScaled)
  {
    using cuda::bands::kBandRows;
    cuda::bands::PackedChunk<Pair::kA, Pair::kType, 2> chunk;
    chunk.load(ring.a() + row_ / kBandRows * Pair::kChunkBytes, row_ % kBandRows / 2 + lane() / 4 * 2);
#pragma unroll
    for (int step = 0; step < Pair::kSteps; ++step) {
      Fragment a[2];
      chunk.decode(0, step, a[0]);
      chunk.decode(1, step, a[1]);
      for_each_b<kWhole, false>(ring, step, lines, [&](int half, int j, uint2 b) {
        cuda::mma_16x8x16<Pair::kType>(acc[half][j], a[half], b);
      });
    }
  }

 private:
  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }

  // Sixteen lines of a step. The MMA wants a spread code in bits 2 to 5.
  template <bool kSpread>
  __device__ __forceinline__ static uint4 load(uint32_t tile, uint32_t own, int line, int step) {
    const uint32_t from = tile + (own ^ step * kStepBytes) + line * Pair::kLineBytes;
    if constexpr (kSpread) {
      const uint4 codes = load_spread_matrices(from);
      return {codes.x << 2, codes.y << 2, codes.z << 2, codes.w << 2};
    } else {
      return load_matrices(from);
    }
  }

  template <bool kWhole, bool kSpread, class Ring, class Mma>
  __device__ __forceinline__ void for_each_b(const Ring& ring, int step, int lines, Mma mma) const {
#pragma unroll
    for (int j = 0; j < kLines / 8; j += 2) {
      if (!kWhole && 8 * j >= lines) break;
      const uint4 b = load<kSpread>(ring.b(), b_, 8 * j, step);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        mma(half, j, uint2{b.x, b.y});
        mma(half, j + 1, uint2{b.z, b.w});
      }
    }
  }

  int row_;
  uint32_t a_;  // These are this thread's offsets within a stage's tiles.
  uint32_t b_;
  uint32_t a_scales_;
  uint32_t b_scales_;
};

template <class Job, Schedule kSchedule>
class Cta {
 public:
  using Layout = RingLayout<typename Job::Operands, Job::kLines, find_arch(120)->smem_per_block>;
  using Params = typename Job::Params;
  using Task = typename Job::Task;

  __device__ static void run(const Params& params) {
    const int group = uniform(static_cast<int>(threadIdx.x / kGroupThreads));
    if (threadIdx.x == 0) {
      Stages::init(Job::kFullArrivals, kPingPong ? kGroupThreads : 2 * kGroupThreads);
      for (const int consumer : {0, 1}) barrier_init(turn(consumer), kGroupThreads);
      fence_async_proxy();
      Job::prefetch_maps(params);
    }
    __syncthreads();
    cuda::wait_for_previous_kernel();
    cuda::let_next_kernel_start();
    if (group == 2) {
      shrink_registers<Job::kProducerRegisters>();
      produce(params);
    } else {
      grow_registers<(3 * kRegistersAtEntry - Job::kProducerRegisters) / 2>();
      consume(params, group);
    }
  }

 private:
  using Stages = Ring<Layout>;
  static constexpr bool kPingPong = kSchedule == Schedule::kPingPong;
  static constexpr int kWarpLines = kPingPong ? Job::kLines : Job::kLines / 2;

  // Without turns, a warpgroup could get a whole lap ahead of the ring and mistake an old phase for its own.
  __device__ static uint32_t turn(int group) { return Stages::own_barrier(group); }

  // A fourth warpgroup would take registers from the accumulators, and a stage is long enough here for the first warp
  // to load the weights beside its rows.
  __device__ static void produce(const Params& params) {
    const bool first_warp = uniform(static_cast<int>(threadIdx.x % kGroupThreads / 32)) == 0;
    Stages ring;
    if constexpr (Job::kLoadsRows) {
      Job::for_each_row_loader(params, [&](const Task& task, auto& rows) {
        typename Job::Loader weights(params, task);
        ring.fill(task.stages, [&] {
          if (first_warp && elect_one()) weights.issue(ring);
          rows.issue(ring);
        });
      });
      wait_for_copies();
    } else if (first_warp && elect_one()) {
      load_tasks<Job>(params, ring);
    }
  }

  __device__ static void consume(const Params& params, int group) {
    const auto row = static_cast<int>(threadIdx.x % kGroupThreads / 32 * 32);
    const int line = kPingPong ? 0 : group * kWarpLines;
    const WarpProduct<typename Job::Operands, kWarpLines> product(row, line);
    Stages ring;
    uint32_t count = 0;
    Job::for_each_task(params, [&](const Task& task) {
      const uint32_t index = count++;
      if (kPingPong && index % 2 != static_cast<uint32_t>(group)) return ring.skip(task.stages);
      if (kPingPong && index > 0) barrier_wait(turn(group), (index - 1) / 2 % 2);
      const int lines = uniform(task.lines - line);
      Accumulators<kWarpLines> acc{};
      const auto multiply_stages = [&](auto whole) {
#pragma unroll 1
        for (int left = task.stages; left > 0; --left, ring.advance()) {
          ring.wait_until_full();
          product.template multiply<decltype(whole)::value>(ring, lines, acc);
          fence_async_proxy();  // Or the refill could overtake these loads.
          barrier_arrive(ring.empty());
        }
      };
      !Job::kOftenNarrow || lines > kWarpLines - 16 ? multiply_stages(std::true_type{})
                                                    : multiply_stages(std::false_type{});
      if (kPingPong) barrier_arrive(turn(1 - group));
      if (lines > 0) Job::template store<kWarpLines>(params, task, row, line, acc);
    });
  }
};

template <class Job, Schedule kSchedule>
__global__ void __launch_bounds__(3 * kGroupThreads, 1)
    warp_products(const __grid_constant__ typename Job::Params params) {
  Cta<Job, kSchedule>::run(params);
}

template <class OfJob, Schedule kSchedule>
struct Compiled {
  using Job = OfJob;
  static constexpr auto kKernel = warp_products<Job, kSchedule>;
  static constexpr int kThreads = 3 * kGroupThreads;
  static constexpr int kSmemBytes = Cta<Job, kSchedule>::Layout::kBytes;
  static constexpr EnumSet<Feature> kFeatures{Feature::kBlockScaledMmaSync, Feature::kGather4};
  static constexpr double kSlotCost = 0.9;  // The warps that multiply issue no copies.
};

}  // namespace blockscale::sm120
