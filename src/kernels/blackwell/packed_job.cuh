// Packed weights (A) times slots (B): the dense and grouped GEMM, and each half of a layer.
//
// A job tells a back end's kernel what its tasks are, gives it the loaders that fill its stages, and stores its
// accumulators. The CTAs of a cluster take adjacent rows of the weights and share the slots.
#pragma once

#include "kernels/blackwell/packed_loaders.cuh"
#include "kernels/cuda/moe/store_fragments.cuh"

namespace blockscale::blackwell {

template <class Pair, int kMostLines, int kClusterCtas>
class PackedJob {
 public:
  using Operands = Pair;
  using Params = PackedParams;
  using Task = PackedTask;
  using Loader = std::conditional_t<Pair::kScaled, TileLoader<Pair>, BandLoader<Pair>>;  // One thread runs it.
  static constexpr int kLines = kMostLines;
  static constexpr int kCtas = kClusterCtas;
  static constexpr bool kOftenNarrow = true;  // Whether skipping the MMAs of absent lines is worth its code.
  static constexpr bool kLoadsRows = true;    // Whether a warpgroup loads B, beside the Loader's thread.
  static constexpr int kProducerRegisters = 56;
  static constexpr int kFullArrivals = kRowThreads + 1;  // Each one's cp.async, and the Loader's count of TMA's bytes.

  template <class Visit>
  __device__ static void for_each_task(const Params& params, Visit visit) {
    Tasks tasks(params);
    for (Task task = tasks.next(); task.stages > 0; task = tasks.next()) visit(task);
  }

  // A whole warpgroup calls visit(task, its RowLoader). Each way of copying has a loop of its own, with no test in it.
  template <class Visit>
  __device__ static void for_each_row_loader(const Params& params, Visit visit) {
    if (params.row_copy == RowCopy::kGather4) {
      visit_row_loaders<RowCopy::kGather4>(params, visit);
    } else if (params.row_copy == RowCopy::kBoxes) {
      visit_row_loaders<RowCopy::kBoxes>(params, visit);
    } else {
      visit_row_loaders<RowCopy::kCpAsync>(params, visit);
    }
  }

  // Whether threads write a part of a stage, beside TMA.
  __device__ static bool threads_copy(const Params& params) {
    return Pair::kScaled || params.row_copy == RowCopy::kCpAsync;
  }

  __device__ static void prefetch_maps(const Params& params) {
    if (Pair::kScaled) prefetch_map(params.weights);
    if (params.row_copy != RowCopy::kCpAsync) prefetch_map(params.input);
  }

  // `row` and `line` are the first of the warp's, within the task.
  template <int kCount>
  __device__ __forceinline__ static void store(const Params& params, const Task& task, int row, int line,
                                               Accumulators<kCount>& acc) {
    if constexpr (Pair::kScaled && Pair::kA == Format::kNvfp4) {
#pragma unroll
      for (int index = 0; index < kCount / 4; ++index) {
        const float scale =
            params.scales.rows[task.input_row(params, line + index / 2 * 8 + lane() % 4 * 2 + index % 2)];
#pragma unroll
        for (int part = 0; part < 4; ++part) acc[part / 2][index / 2][part % 2 * 2 + index % 2] *= scale;
      }
    }
    const cuda::FragmentPlace place{task.weights(params), task.row + row + lane() / 4 * 4, task.first_slot + line,
                                    task.lines - line};
    // One kernel serves both 16-bit types, so the epilogue reads the type at run time.
    cuda::store_fragment_tile<kCount, DType{}>(params.product, place,
                                               [&](int pair, int j, int i) { return acc[pair][j][i]; });
  }

 private:
  using Tasks = PackedTasks<Pair::kStageK, kCtas>;

  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }

  // The rows are requested one task early, and so their tile two.
  template <RowCopy kRowCopy, class Visit>
  __device__ static void visit_row_loaders(const Params& params, Visit visit) {
    using Rows = RowLoader<Pair, kLines, kCtas, kRowCopy>;
    const int warp = uniform(static_cast<int>(threadIdx.x % kRowThreads / 32));
    Tasks tasks(params);
    Task next = tasks.next();
    auto next_rows = Rows::look_up(params, next, warp);
    while (next.stages > 0) {
      const Task task = next;
      Rows loader(params, task, warp, next_rows);
      next = tasks.next();
      next_rows = Rows::look_up(params, next, warp);
      visit(task, loader);
    }
  }
};

}  // namespace blockscale::blackwell
