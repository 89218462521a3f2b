// The matmul of expanded operands on any GPU from Ampere on: a CTA takes a square of 128, and a warp one of 64.
#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/matmul/tiling.cuh"
#include "kernels/sm80/limits.h"

namespace blockscale::sm80 {
namespace {

using namespace cuda::ptx;
using cuda::kTileLines;

constexpr int kTileBytes = cuda::ExpandedTile::kBytes;
constexpr int kThreads = 128;
constexpr int kWarpSide = 64;
constexpr int kStageBytes = 2 * kTileBytes;
constexpr int kStages = kLeastSmemPerBlock / kStageBytes;
constexpr int kSmemBytes = kStages * kStageBytes;
constexpr int kSteps = cuda::ExpandedTile::kK / 16;

using Accumulators = float[kWarpSide / 16][kWarpSide / 8][4];

// A warp's operands for one k16 step. Each load holds 16 lines.
struct Operands {
  uint4 a[kWarpSide / 16];
  uint4 b[kWarpSide / 16];

  __device__ void load(uint32_t stage, int step) {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t a_line = threadIdx.x / 64 * kWarpSide + lane % 16;
    const uint32_t b_line = threadIdx.x / 32 % 2 * kWarpSide + lane % 8 + lane / 16 * 8;
    const uint32_t a_first = stage + swizzled_offset(a_line, 2 * step + lane / 16);
    const uint32_t b_first = stage + kTileBytes + swizzled_offset(b_line, 2 * step + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kWarpSide / 16; ++i) {
      a[i] = load_matrices(a_first + swizzled_offset(16 * i, 0));
      b[i] = load_matrices(b_first + swizzled_offset(16 * i, 0));
    }
  }

  __device__ void multiply(Accumulators& acc) const {
#pragma unroll
    for (int i = 0; i < kWarpSide / 16; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpSide / 16; ++j) {
        cuda::mma_16x8x16<DType::kBf16>(acc[i][2 * j], {a[i].x, a[i].y, a[i].z, a[i].w}, {b[j].x, b[j].y});
        cuda::mma_16x8x16<DType::kBf16>(acc[i][2 * j + 1], {a[i].x, a[i].y, a[i].z, a[i].w}, {b[j].z, b[j].w});
      }
    }
  }
};

__device__ void run_task(const cuda::TileTask& task, DType dtype, uint32_t ring) {
  const int k_tiles = task.k_tiles;
  const std::byte* const a = task.product.a_tiles + task.a * kTileBytes + threadIdx.x * 16;
  const std::byte* const b = task.product.b_tiles + task.b * kTileBytes + threadIdx.x * 16;
  const auto stage_of = [&](uint32_t tile) { return ring + tile % kStages * kStageBytes; };
  const auto fetch = [&](int tile) {
    const uint32_t to = stage_of(tile) + threadIdx.x * 16;
#pragma unroll
    for (int at = 0; at < kTileBytes; at += kThreads * 16) {
      copy_16_bytes(to + at, a + int64_t{tile} * kTileBytes + at, tile < k_tiles, false);
      copy_16_bytes(to + kTileBytes + at, b + int64_t{tile} * kTileBytes + at, tile < k_tiles, false);
    }
    commit_copies();
  };

#pragma unroll
  for (int tile = 0; tile < kStages; ++tile) fetch(tile);
  wait_for_commits<kStages - 1>();
  __syncthreads();
  Accumulators acc{};
  Operands operands[2];
  operands[0].load(stage_of(0), 0);
#pragma unroll 1
  for (int tile = 0; tile < k_tiles; ++tile) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      if (step + 1 < kSteps) {
        operands[(step + 1) % 2].load(stage_of(tile), step + 1);
      } else {  // The last step's operands are in registers, so the stage is free.
        wait_for_commits<kStages - 2>();
        __syncthreads();
        if (tile + 1 < k_tiles) operands[0].load(stage_of(tile + 1), 0);
        fetch(tile + kStages);
      }
      operands[step % 2].multiply(acc);
    }
  }

  const int row = task.row + static_cast<int>(threadIdx.x / 64 * kWarpSide + threadIdx.x % 32 / 4);
  const int col = task.col + static_cast<int>(threadIdx.x / 32 % 2 * kWarpSide + threadIdx.x % 4 * 8);
  task.epilogue(dtype).store_all<kWarpSide / 8, kWarpSide / 32>(
      row, col, [&](int eighth, int run, int i) { return acc[eighth / 2][4 * run + i / 2][eighth % 2 * 2 + i % 2]; });
}

__global__ void __launch_bounds__(kThreads) multiply_tiles(const __grid_constant__ cuda::MatmulBatch batch) {
  extern __shared__ __align__(128) std::byte ring[];
  cuda::wait_for_previous_kernel();
  for (int64_t task = blockIdx.x; task < batch.tasks; task += gridDim.x) {
    cuda::with_share<1>(batch, task, 0,
                        [&](const cuda::TileTask& share) { run_task(share, batch.dtype, shared_address(ring)); });
  }
}

LaunchCode launch(const cuda::MatmulBatch& batch, const Device& device, void* stream) {
  const cuda::Grid grid{std::min<int64_t>(batch.tasks, std::numeric_limits<int32_t>::max()), kThreads, kSmemBytes};
  return cuda::launch_chained(multiply_tiles, grid, device, stream, batch);
}

constexpr cuda::MatmulBackend kBackend = cuda::backend_of<cuda::ExpandedTile>(kTileLines, launch);

}  // namespace

std::span<const Kernel> matmul_kernels() {
  static constexpr std::array kKernels{cuda::describe<kBackend>(
      {.name = "sm80_matmul",
       .needs = {.features = {Feature::kMmaSync}, .smem_bytes = kSmemBytes},
       .tier = Tier::kLastResort,
       .prepare = [](const Problem&) { return cuda::reserve_shared_memory(multiply_tiles, kSmemBytes); }})};
  return kKernels;
}

}  // namespace blockscale::sm80
