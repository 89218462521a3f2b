// Packed weights (A) times slots (B): the dense and grouped GEMM, and each half of a layer.
//
// A job tells a back end's kernel what its tasks are, and gives it the loaders that fill its stages and the storer that
// takes its accumulators. The CTAs of a cluster take adjacent rows of the weights and share the slots.
#pragma once

#include "kernels/blackwell/packed_loaders.cuh"
#include "kernels/blackwell/packed_storer.cuh"

namespace blockscale::blackwell {

template <class Pair, int kMostLines, Sharing kOfB = Sharing::kNone>
class PackedJob {
 public:
  using Operands = Pair;
  using Params = PackedParams;
  using Task = PackedTask;
  // One thread runs it.
  using Loader =
      std::conditional_t<Pair::kScaled, TileLoader<Pair, kMostLines, kOfB>, BandLoader<Pair, kMostLines, kOfB>>;
  using Storer = PackedStorer<Pair>;
  static constexpr int kRows = kTaskRows;
  static constexpr int kLines = kMostLines;
  static constexpr Sharing kSharing = kOfB;
  static constexpr bool kOftenNarrow = true;  // Whether skipping the MMAs of absent lines is worth its code.
  static constexpr bool kLoadsRows = true;    // Whether a warpgroup loads B, beside the Loader's thread.
  static constexpr int kProducerRegisters = 56;
  static constexpr int kFullArrivals = kRowThreads + 1;  // Each one's cp.async, and the Loader's count of TMA's bytes.

  template <class Visit>
  __device__ static void for_each_task(const Params& params, Visit visit) {
    Tasks tasks(params);
    for (Task task = tasks.next(); task.chunks > 0; task = tasks.next()) visit(task);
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

 private:
  using Tasks = PackedTasks<kSharing>;

  // The rows are requested one task early, and so their tile two.
  template <RowCopy kRowCopy, class Visit>
  __device__ static void visit_row_loaders(const Params& params, Visit visit) {
    using Rows = RowLoader<Pair, kLines, kSharing, kRowCopy>;
    const int warp = uniform(static_cast<int>(threadIdx.x % kRowThreads / 32));
    Tasks tasks(params);
    Task next = tasks.next();
    auto next_rows = Rows::look_up(params, next, warp);
    while (next.chunks > 0) {
      const Task task = next;
      Rows loader(params, task, warp, next_rows);
      next = tasks.next();
      next_rows = Rows::look_up(params, next, warp);
      visit(task, loader);
    }
  }
};

}  // namespace blockscale::blackwell
