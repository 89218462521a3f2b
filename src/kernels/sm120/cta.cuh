// RTX 50, RTX PRO 6000 and DGX Spark: one warpgroup fills the ring, and two multiply from it with mma.sync.
//
// A warp has 32 lines of A. In the cooperative schedule the two warpgroups halve each task's B. In ping-pong they take
// whole tasks in turn, so that one stores while the other multiplies.
#pragma once

#include "kernels/cuda/common/launch.cuh"
#include "kernels/sm120/warp_products.cuh"

namespace blockscale::sm120 {

enum class Schedule : uint8_t { kCooperative, kPingPong };

inline constexpr int kGroupThreads = 128;
inline constexpr int kThreads = 3 * kGroupThreads;
inline constexpr int kRegistersAtEntry = 168;  // What three warpgroups get.

template <class Job, Schedule kSchedule>
class Cta {
 public:
  using Layout = RingLayout<Job, find_arch(120)->smem_per_block, 2>;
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
  using Pair = typename Job::Operands;
  using Stages = Ring<Layout>;
  static constexpr bool kPingPong = kSchedule == Schedule::kPingPong;
  static constexpr int kTaskWarps = kPingPong ? 4 : 8;
  static constexpr int kRowWarps = Job::kRows / 32;  // This many share the same lines of B.
  static constexpr int kWarpLines = Job::kLines * kRowWarps / kTaskWarps;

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
        ring.fill(task.chunks, [&](bool whole) {
          if (first_warp && elect_one()) weights.issue(ring, whole);
          rows.issue(ring, whole);
        });
      });
      wait_for_copies();
    } else if (first_warp && elect_one()) {
      load_tasks<Job>(params, ring);
    }
  }

  // Calls visit(product) with the one that reads this task's tiles. Only a matmul's FP8 can be column-wise.
  template <class Visit>
  __device__ __forceinline__ static void with_product(const Task& task, int row, int line, Visit visit) {
    if constexpr (Pair::kScaled) {
      const auto with_choice = [](auto may_be, bool columnwise, auto go_on) {
        columnwise ? go_on(may_be) : go_on(std::false_type{});
      };
      with_choice(std::bool_constant < !Job::kLoadsRows && !is_fp4(Pair::kA) > {}, task.a_columnwise, [&](auto a) {
        with_choice(std::bool_constant < !Job::kLoadsRows && !is_fp4(Pair::kB) > {}, task.b_columnwise, [&](auto b) {
          visit(ScaledProduct<Job, kWarpLines, decltype(a)::value, decltype(b)::value>(row, line, task.row));
        });
      });
    } else {
      visit(DecodedProduct<Job, kWarpLines>(row, line));
    }
  }

  __device__ static void consume(const Params& params, int group) {
    const int warp = uniform(static_cast<int>(threadIdx.x / 32 % kTaskWarps));
    const int row = warp % kRowWarps * 32;
    const int line = kRowWarps == kTaskWarps ? 0 : warp / kRowWarps * kWarpLines;
    Stages ring;
    uint32_t count = 0;
    Job::for_each_task(params, [&](const Task& task) {
      const uint32_t index = count++;
      if (kPingPong && index % 2 != static_cast<uint32_t>(group)) return ring.skip(task.chunks);
      if (kPingPong && index > 0) barrier_wait(turn(group), (index - 1) / 2 % 2);
      const int lines = uniform(task.lines - line);
      Accumulators<kWarpLines> acc{};
      with_product(task, row, line, [&](const auto& product) {
        !Job::kOftenNarrow || lines > kWarpLines - 16 ? product.multiply_all(ring, task.chunks, acc)
                                                      : product.multiply_some(ring, task.chunks, lines, acc);
      });
      if (kPingPong) barrier_arrive(turn(1 - group));
      if (lines <= 0) return;
      const typename Job::Storer storer(params, task, row);
      float scales[kWarpLines / 32];
#pragma unroll
      for (int i = 0; i < kWarpLines / 32; ++i) scales[i] = storer.scales_from(line + 32 * i);
      storer.template store<kWarpLines>(line, acc, scales, Stages::room(group));
    });
  }
};

}  // namespace blockscale::sm120
