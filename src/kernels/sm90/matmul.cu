// The matmul of tiles on Hopper: persistent clusters of two CTAs, each cluster a square of 256.
//
// A CTA has its own 128 rows of A, and both tiles of B. It loads one of those and multicasts it to both CTAs, unless
// their rows are of different groups.
// Roles: one producer thread fills the ring; two consumer warpgroups multiply 64 rows each, and store from registers.
// Invariant: a stage is refilled only after every consumer warp of both CTAs has released it.
#include "kernels/cuda/common/ring.cuh"
#include "kernels/cuda/matmul/tiling.cuh"
#include "kernels/sm90/wgmma.cuh"

namespace blockscale::sm90 {
namespace {

using cuda::ExpandedTile;
using cuda::FoldedTile;
using cuda::kTileLines;
using cuda::TileTask;

constexpr int kClusterCtas = 2;
constexpr int kSide = kClusterCtas * kTileLines;
constexpr int kConsumerWarps = 8;
constexpr int kThreads = 32 * kConsumerWarps + 128;
constexpr int kStages = 4;
constexpr int kWarpgroupBytes = 64 * cuda::kTileLineBytes;
constexpr int kSteps = cuda::kTileLineBytes / 32;

using Accumulators = float[kSide / 2];

__device__ uint32_t rank() { return blockIdx.x % kClusterCtas; }

// In a cluster, an address also holds its CTA's rank.
__device__ uint64_t descriptor_of(uint32_t address) { return swizzled_descriptor((address & 0x3FFFF) / 16); }

template <class Tile>
class Ring : public cuda::RingPosition<kStages> {
 public:
  static constexpr int kSlotBytes = round_up(Tile::kBytes, 1024);  // The swizzle repeats at that.
  static constexpr int kStageBytes = (1 + kClusterCtas) * kSlotBytes;
  static constexpr int kBarrierBytes = 2 * sizeof(uint64_t);
  static constexpr int kBytes = kStages * (kStageBytes + kBarrierBytes);
  static constexpr int kReleases = 32 * kConsumerWarps + kConsumerWarps;
  static_assert(kBytes <= kSm90.smem_per_block);

  __device__ Ring() {
    extern __shared__ __align__(1024) std::byte stages[];
    base_ = shared_address(stages);
  }

  __device__ uint32_t a() const { return base_ + stage() * kStageBytes; }
  __device__ uint32_t b(uint32_t tile) const { return a() + (1 + tile) * kSlotBytes; }
  __device__ uint32_t full() const { return base_ + kStages * kStageBytes + stage() * kBarrierBytes; }
  __device__ uint32_t empty() const { return full() + sizeof(uint64_t); }

  // Every thread tells its own CTA, and one of each warp tells the peer.
  __device__ static void release(uint32_t empty) {
    barrier_arrive(empty);
    barrier_arrive_remotely(in_cta(empty, rank() ^ 1), threadIdx.x % 32 == 0);
  }

 private:
  uint32_t base_;
};

template <class Visit>
__device__ __forceinline__ void for_each_task(const cuda::MatmulBatch& batch, Visit visit) {
  for (int64_t task = blockIdx.x / kClusterCtas; task < batch.tasks; task += gridDim.x / kClusterCtas) {
    cuda::with_share<kClusterCtas>(batch, task, static_cast<int>(rank()), visit);
  }
}

__device__ bool has_second_tile(const TileTask& task) { return task.col + kTileLines < task.product.n; }

template <class Tile>
__device__ __forceinline__ void load_stages(const cuda::MatmulBatch& batch) {
  Ring<Tile> ring;
  const uint64_t policy = cache_policy(false);
  for_each_task(batch, [&](const TileTask& task) {
    const std::byte* a = task.product.a_tiles + task.a * Tile::kBytes;
    const std::byte* b = task.product.b_tiles + task.b * Tile::kBytes;
    // Where B has no second line of tiles, the first stands in.
    const int64_t second = has_second_tile(task) ? int64_t{task.product.k_tiles} * Tile::kBytes : 0;
#pragma unroll 1
    for (int left = task.k_tiles; left > 0; --left, a += Tile::kBytes, b += Tile::kBytes, ring.advance()) {
      barrier_wait(ring.empty(), ring.parity() ^ 1);
      barrier_arrive_expecting(ring.full(), (1 + kClusterCtas) * Tile::kBytes);
      copy_bulk(ring.a(), a, Tile::kBytes, ring.full(), policy);
      // Threads read the scales, and tell only their own CTA when they have. So each CTA loads its own.
      const int multicast_bytes = task.shares_b ? kTileLines * cuda::kTileLineBytes : 0;
      if (task.shares_b)
        multicast_bulk(ring.b(rank()), b + rank() * second, multicast_bytes, ring.full(), (1 << kClusterCtas) - 1);
      for (int tile = 0; tile < kClusterCtas && multicast_bytes < Tile::kBytes; ++tile) {
        copy_bulk(ring.b(tile) + multicast_bytes, b + tile * second + multicast_bytes, Tile::kBytes - multicast_bytes,
                  ring.full(), policy);
      }
    }
  });
}

struct Expanded {
  using Tile = ExpandedTile;

  __device__ __forceinline__ static void multiply(Ring<Tile>& ring, const TileTask& task, int warp, Accumulators& acc) {
    uint32_t in_use = 0;
#pragma unroll
    for (float& sum : acc) pin(sum);
#pragma unroll 1
    for (int tile = 0; tile < task.k_tiles; ++tile, ring.advance()) {
      const uint64_t a = descriptor_of(ring.a() + warp / 4 * kWarpgroupBytes);
      const uint64_t b = descriptor_of(ring.b(0));
      barrier_wait(ring.full(), ring.parity());
      wgmma_fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step) wgmma_from_shared(acc, a + 2 * step, b + 2 * step);
      wgmma_commit();
      wgmma_wait<1>();
      if (tile > 0) Ring<Tile>::release(in_use);
      in_use = ring.empty();
    }
    wgmma_wait<0>();
    if (task.k_tiles > 0) Ring<Tile>::release(in_use);
#pragma unroll
    for (float& sum : acc) pin(sum);
  }
};

// The tensor cores keep about 14 bits of a sum, so they add up one tile at a time. Its sums are then scaled and added
// in FP32.
template <bool kE5m2>
struct Folded {
  using Tile = FoldedTile;
  static constexpr int kRuns = kTileLines / 32;

  __device__ __forceinline__ static void multiply(Ring<Tile>& ring, const TileTask& task, int warp, Accumulators& acc) {
    const uint32_t lane = threadIdx.x % 32;
    const bool is_wide = has_second_tile(task);
    float sums[kTileLines / 2]{};
#pragma unroll 1
    for (int left = task.k_tiles; left > 0; --left, ring.advance()) {
      const uint64_t a = descriptor_of(ring.a() + warp / 4 * kWarpgroupBytes);
      barrier_wait(ring.full(), ring.parity());
      uint32_t of_rows[2];
#pragma unroll
      for (int tile = 0; tile < kClusterCtas; ++tile) {
        if (tile > 0 && !is_wide) break;
        issue(sums, a, descriptor_of(ring.b(tile)));
        if (tile == 0) {
          const uint32_t own = ring.a() + Tile::kScalesOffset + 4 * (16 * warp + lane / 4);
          load_shared<1>(&of_rows[0], own);
          load_shared<1>(&of_rows[1], own + 4 * 8);
        }
        promote(acc + tile * kTileLines / 2, sums, of_rows, ring.b(tile) + Tile::kScalesOffset);
      }
      Ring<Tile>::release(ring.empty());
    }
  }

 private:
  __device__ __forceinline__ static void issue(float (&sums)[kTileLines / 2], uint64_t a, uint64_t b) {
#pragma unroll
    for (float& sum : sums) pin(sum);
    wgmma_fence();
    fp8_wgmma_from_shared<kE5m2, false>(sums, a, b);
#pragma unroll
    for (int step = 1; step < kSteps; ++step) fp8_wgmma_from_shared<kE5m2, true>(sums, a + 2 * step, b + 2 * step);
    wgmma_commit();
  }

  // The two scales meet first, so that nothing overflows unless the result does.
  __device__ __forceinline__ static void promote(float* acc, float (&sums)[kTileLines / 2],
                                                 const uint32_t (&of_rows)[2], uint32_t column_scales) {
    const auto scale_of = [&](int half, uint32_t of_col) {
      return __uint_as_float(of_rows[half]) * fabsf(__uint_as_float(of_col));
    };
    uint32_t first = 0;
    load_shared<1>(&first, column_scales);
    const float shared[2]{scale_of(0, first), scale_of(1, first)};
    const bool is_shared = __all_sync(~0U, first >> 31 == 0);  // The vote tells ptxas that the warp does not diverge.
    wgmma_wait<0>();
#pragma unroll
    for (float& sum : sums) pin(sum);
    if (is_shared) {
#pragma unroll
      for (int index = 0; index < kTileLines / 2; ++index)
        pin(acc[index] = fmaf(sums[index], shared[index / 2 % 2], acc[index]));
      return;
    }
    uint32_t of_cols[kRuns][8];
    const auto load_run = [&](int run) {
      const uint32_t own = column_scales + 4 * (32 * run + 8 * (threadIdx.x % 4));
      load_shared<4>(of_cols[run], own);
      load_shared<4>(of_cols[run] + 4, own + 16);
    };
    load_run(0);
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (run + 1 < kRuns) load_run(run + 1);
#pragma unroll
      for (int index = 16 * run; index < 16 * (run + 1); ++index)
        pin(acc[index] =
                fmaf(sums[index], scale_of(index / 2 % 2, of_cols[run][index % 16 / 4 * 2 + index % 2]), acc[index]));
    }
  }
};

template <class Kind>
__device__ __forceinline__ void multiply_and_store(const cuda::MatmulBatch& batch, int warp) {
  const auto lane = static_cast<int>(threadIdx.x % 32);
  Ring<typename Kind::Tile> ring;
  for_each_task(batch, [&](const TileTask& task) {
    Accumulators acc{};
    Kind::multiply(ring, task, warp, acc);
    task.epilogue(batch.dtype)
        .template store_all<2, kSide / 32>(
            task.row + 16 * warp + lane / 4, task.col + lane % 4 * 8,
            [&](int half, int run, int i) { return acc[16 * run + i / 2 * 4 + 2 * half + i % 2]; });
  });
}

template <class Kind>
__global__ void __launch_bounds__(kThreads, 1) multiply_tiles(const __grid_constant__ cuda::MatmulBatch batch) {
  using Tile = Kind::Tile;
  if (threadIdx.x == 0) {
    Ring<Tile> ring;
    for (int stage = 0; stage < kStages; ++stage, ring.advance()) {
      barrier_init(ring.full(), 1);
      barrier_init(ring.empty(), Ring<Tile>::kReleases);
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
    multiply_and_store<Kind>(batch, warp);
  } else {
    shrink_registers<40>();
    if (warp == kConsumerWarps && elect_one()) load_stages<Tile>(batch);
  }
  // A CTA may not leave while its peer can still release one of its stages.
  __syncwarp();
  cluster_arrive();
  cluster_wait();
}

template <class Kind>
struct Entry {
  static constexpr int kSmemBytes = Ring<typename Kind::Tile>::kBytes;

  static LaunchCode launch(const cuda::MatmulBatch& batch, const Device& device, void* stream) {
    const cuda::Grid grid{.ctas = std::min<int64_t>(batch.tasks, device.cores / kClusterCtas) * kClusterCtas,
                          .threads = kThreads,
                          .smem_bytes = kSmemBytes,
                          .cluster_ctas = kClusterCtas};
    return cuda::launch_chained(multiply_tiles<Kind>, grid, device, stream, batch);
  }
  static constexpr cuda::MatmulBackend kBackend = cuda::backend_of<typename Kind::Tile>(kSide, launch);

  static constexpr Kernel describe(Kernel kernel) {
    kernel.needs.features = {Feature::kWgmma, Feature::kMulticast};
    kernel.needs.smem_bytes = kSmemBytes;
    kernel.prepare = [](const Problem&) { return cuda::reserve_shared_memory(multiply_tiles<Kind>, kSmemBytes); };
    return cuda::describe<kBackend>(kernel);
  }
};

const char* refuse_to_fold(const Problem& problem, const Device&) {
  return problem.may_fold ? nullptr : "folds block scales, which the call does not allow";
}

template <Format kOfA>
constexpr Kernel folded(std::string_view name) {
  return Entry<Folded<kOfA == Format::kMxfp8E5m2>>::describe(
      {.name = name,
       .needs = {.formats = {Format::kMxfp8E4m3}, .a_formats = {kOfA}},
       .quantizes_operands = true,
       .refuse = refuse_to_fold});
}

}  // namespace

std::span<const Kernel> matmul_kernels() {
  static const std::array kKernels{folded<Format::kMxfp8E4m3>("sm90_folded_matmul_e4m3"),
                                   folded<Format::kMxfp8E5m2>("sm90_folded_matmul_e5m2"),
                                   Entry<Expanded>::describe({.name = "sm90_matmul"})};
  return kKernels;
}

}  // namespace blockscale::sm90
