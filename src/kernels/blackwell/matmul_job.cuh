// Two block-scaled matrices, read where they lie: the matmul, one product or a group. packed_job.cuh says what a job
// is.
#pragma once

#include "kernels/blackwell/matmul.h"
#include "kernels/blackwell/ring.cuh"
#include "kernels/cuda/common/reduce.cuh"
#include "kernels/cuda/matmul/tasks.cuh"

namespace blockscale::blackwell {

template <class Pair, int kClusterCtas>
class MatmulJob {
 public:
  using Operands = Pair;
  using Params = MatmulParams;
  static constexpr int kLines = kTaskRows;
  static constexpr int kCtas = kClusterCtas;
  static constexpr bool kOftenNarrow = false;
  static constexpr bool kLoadsRows = false;
  static constexpr int kProducerRegisters = 40;
  static constexpr int kFullArrivals = 1;

  struct Task {
    int product;
    int row;
    int col;
    int stages;
    int lines;
  };

  template <class Visit>
  __device__ static void for_each_task(const Params& params, Visit visit) {
    for (int64_t index = blockIdx.x / kCtas; index < params.batch.tasks; index += gridDim.x / kCtas) {
      const cuda::MatmulTask task = cuda::find_task<kCtas * kTaskRows, kLines>(params.batch, index);
      visit(Task{static_cast<int>(&task.product - params.batch.products.data()), task.row + rank() * kTaskRows,
                 task.col, task.product.k_tiles, min(kLines, task.product.n - task.col)});
    }
  }

  __device__ static bool threads_copy(const Params& /*params*/) { return false; }

  __device__ static void prefetch_maps(const Params& params) {
    for (const TensorMap& map : params.maps[0]) prefetch_map(map);
  }

  // One thread loads both operands. Each CTA of a cluster loads its slice of B for all of them.
  class Loader {
   public:
    __device__ Loader(const Params& params, const Task& task)
        : maps_(params.maps[task.product].data()), a_row_(task.row), b_row_(task.col + rank() * kSliceLines) {
      const cuda::TiledMatmul& product = params.batch.products[task.product];
      a_scales_ = product.a_tiles + int64_t{min(task.row, product.m - 1) / kTaskRows} * task.stages * kScaleBytes;
      b_scales_ = product.b_tiles + int64_t{task.col / kLines} * task.stages * kScaleBytes + rank() * kSliceScaleBytes;
    }

    template <class Ring>
    __device__ void issue(const Ring& ring) {
      barrier_arrive_expecting(ring.full(), kStageBytes);
      copy_codes<Pair::kA, Pair::kB>(ring.a(), maps_[0], col_, a_row_, 0, ring.full());
      copy_codes<Pair::kB, Pair::kA, kCtas>(ring.b() + rank() * kSliceLines * Pair::kLineBytes, maps_[1], col_, b_row_,
                                            0, ring.full());
      copy_bytes(ring.a_scales(), a_scales_, kScaleBytes, ring.full());
      copy_bytes<kCtas>(ring.b_scales() + rank() * kSliceScaleBytes, b_scales_, kSliceScaleBytes, ring.full());
      col_ += Pair::kLineBytes;
      a_scales_ += kScaleBytes;
      b_scales_ += kScaleBytes;
    }

   private:
    static constexpr int kScaleBytes = Pair::kScaleTiles * kScaleTileBytes;
    static constexpr int kSliceLines = kLines / kCtas;
    static constexpr int kSliceScaleBytes = kScaleBytes / kCtas;
    static constexpr int kStageBytes =
        kTaskRows * (code_bytes(Pair::kA, kScaledK) + code_bytes(Pair::kB, kScaledK)) + 2 * kScaleBytes;

    const TensorMap* maps_;
    int a_row_;
    int b_row_;
    int col_ = 0;
    const std::byte* a_scales_;
    const std::byte* b_scales_;
  };

  template <int kCount>
  __device__ __forceinline__ static void store(const Params& params, const Task& task, int row, int line,
                                               Accumulators<kCount>& acc) {
#pragma unroll
    for (int index = 0; index < kCount / 4; ++index) transpose_in_quad(&acc[index / 4 % 2][index / 8 * 4], index % 4);
    const auto lane = static_cast<int>(threadIdx.x % 32);
    cuda::MatmulEpilogue(params.batch.products[task.product], params.batch.dtype)
        .store_all<4, kCount / 32>(
            task.row + row + lane / 4, task.col + line + lane % 4 * 8,
            [&](int r, int run, int i) { return acc[r / 2][4 * run + i / 2][r % 2 * 2 + i % 2]; });
  }

 private:
  __device__ static int rank() { return static_cast<int>(blockIdx.x % kCtas); }

  // Afterwards, results[j][i] of a quad's thread t is what results[t][i] of its thread j was: 8 adjacent columns.
  __device__ __forceinline__ static void transpose_in_quad(float (*results)[4], int i) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
      const bool upper = (threadIdx.x & bit) != 0;
#pragma unroll
      for (const int j : {0, 3 - bit}) {
        float& low = results[j][i];
        float& high = results[j + bit][i];
        const float received = cuda::exchange(upper ? low : high, bit);
        low = upper ? received : low;
        high = upper ? high : received;
      }
    }
  }
};

}  // namespace blockscale::blackwell
