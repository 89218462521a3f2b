// The matmul of expanded operands on Hopper: persistent clusters of two CTAs, each cluster a square of 256.
//
// A CTA has its own 128 rows of A, and both tiles of B: it loads one of them, and multicasts it to both CTAs.
// Roles: one producer thread fills the ring; two consumer warpgroups multiply 64 rows each, and store from registers.
// Invariant: a stage is refilled only after every consumer warp of both CTAs has released it.
#include "kernels/cuda/common/ring.cuh"
#include "kernels/cuda/matmul/tasks.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace blockscale::sm90 {
namespace {

using cuda::kTileBytes;
using cuda::kTileLines;

constexpr int kClusterCtas = 2;
constexpr int kSide = kClusterCtas * kTileLines;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = 32 * kConsumerWarps + 128;
constexpr int kStageBytes = (1 + kClusterCtas) * kTileBytes;
constexpr int kBarrierBytes = 2 * sizeof(uint64_t);
constexpr int kStages = kSm90.smem_per_block / (kStageBytes + kBarrierBytes);
constexpr int kSmemBytes = kStages * (kStageBytes + kBarrierBytes);

class Ring : public cuda::RingPosition<kStages> {
 public:
  __device__ Ring() {
    extern __shared__ __align__(1024) std::byte stages[];
    base_ = shared_address(stages);
  }

  __device__ uint32_t a() const { return base_ + stage() * kStageBytes; }
  __device__ uint32_t b() const { return a() + kTileBytes; }
  __device__ uint32_t full() const { return base_ + kStages * kStageBytes + stage() * kBarrierBytes; }
  __device__ uint32_t empty() const { return full() + sizeof(uint64_t); }

 private:
  uint32_t base_;
};

template <class Visit>
__device__ void for_each_task(const cuda::MatmulBatch& batch, Visit visit) {
  for (int64_t task = blockIdx.x / kClusterCtas; task < batch.tasks; task += gridDim.x / kClusterCtas) {
    visit(cuda::find_task<kSide>(batch, task));
  }
}

__device__ int rank() { return static_cast<int>(blockIdx.x % kClusterCtas); }

__device__ void load_stages(const cuda::MatmulBatch& batch) {
  Ring ring;
  const uint64_t policy = cache_policy(false);
  for_each_task(batch, [&](const cuda::MatmulTask& task) {
    const std::byte* a = task.a_tiles(task.row + rank() * kTileLines);
    const std::byte* b = task.b_tiles(task.col + rank() * kTileLines);
#pragma unroll 1
    for (int left = task.product.k_tiles; left > 0; --left, a += kTileBytes, b += kTileBytes, ring.advance()) {
      barrier_wait(ring.empty(), ring.parity() ^ 1);
      barrier_arrive_expecting(ring.full(), kStageBytes);
      copy_bulk(ring.a(), a, kTileBytes, ring.full(), policy);
      multicast_bulk(ring.b() + rank() * kTileBytes, b, kTileBytes, ring.full(), (1 << kClusterCtas) - 1);
    }
  });
}

// In a cluster, an address also holds its CTA's rank.
__device__ uint64_t descriptor_of(uint32_t address) { return swizzled_descriptor((address & 0x3FFFF) / 16); }

__device__ void multiply_and_store(const cuda::MatmulBatch& batch, int warp) {
  const uint32_t lane = threadIdx.x % 32;
  const auto release = [&](uint32_t empty) {
    barrier_arrive_remotely(in_cta(empty, lane % kClusterCtas), lane < kClusterCtas);
  };
  Ring ring;
  for_each_task(batch, [&](const cuda::MatmulTask& task) {
    float acc[kSide / 2];
#pragma unroll
    for (float& sum : acc) pin(sum = 0);
    uint32_t in_use = 0;
#pragma unroll 1
    for (int tile = 0; tile < task.product.k_tiles; ++tile, ring.advance()) {
      const uint64_t a = descriptor_of(ring.a() + warp / 4 * (kTileBytes / 2));
      const uint64_t b = descriptor_of(ring.b());
      barrier_wait(ring.full(), ring.parity());
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < cuda::kTileK / 16; ++step) wgmma_from_shared(acc, a + 2 * step, b + 2 * step);
      wgmma_commit();
      wgmma_wait<1>();
      if (tile > 0) release(in_use);
      in_use = ring.empty();
    }
    wgmma_wait<0>();
    release(in_use);
#pragma unroll
    for (float& sum : acc) pin(sum);

    const cuda::MatmulEpilogue epilogue(task.product, batch.dtype);
    const int row = task.row + rank() * kTileLines + 16 * warp + static_cast<int>(lane / 4);
    const int col = task.col + static_cast<int>(lane % 4) * 8;
    epilogue.store_all<2, kSide / 32>(
        row, col, [&](int half, int run, int i) { return acc[16 * run + i / 2 * 4 + 2 * half + i % 2]; });
  });
}

__global__ void __launch_bounds__(kThreads, 1) multiply_tiles(const __grid_constant__ cuda::MatmulBatch batch) {
  if (threadIdx.x == 0) {
    Ring ring;
    for (int stage = 0; stage < kStages; ++stage, ring.advance()) {
      barrier_init(ring.full(), 1);
      barrier_init(ring.empty(), kClusterCtas * kConsumerWarps);
    }
    publish_barriers();
  }
  __syncthreads();
  cluster_arrive();
  cluster_wait();
  cuda::wait_for_previous_kernel();

  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  if (warp < kConsumerWarps) {
    grow_registers<232>();
    multiply_and_store(batch, warp);
  } else {
    shrink_registers<40>();
    if (warp == kConsumerWarps && elect_one()) load_stages(batch);
  }
  // A CTA may not leave while its peer can still release one of its stages.
  __syncwarp();
  cluster_arrive();
  cluster_wait();
}

LaunchCode launch(const cuda::MatmulBatch& batch, const Device& device, void* stream) {
  const cuda::Grid grid{.ctas = std::min<int64_t>(batch.tasks, device.cores / kClusterCtas) * kClusterCtas,
                        .threads = kThreads,
                        .smem_bytes = kSmemBytes,
                        .cluster_ctas = kClusterCtas};
  return cuda::launch_chained(multiply_tiles, grid, device, stream, batch);
}

constexpr cuda::MatmulBackend kBackend{kSide, launch};

}  // namespace

std::span<const Kernel> matmul_kernels() {
  static constexpr std::array kKernels{
      cuda::describe<kBackend>("sm90_matmul", {Feature::kWgmma, Feature::kMulticast}, kSmemBytes,
                               [](const Problem&) { return cuda::reserve_shared_memory(multiply_tiles, kSmemBytes); })};
  return kKernels;
}

}  // namespace blockscale::sm90
