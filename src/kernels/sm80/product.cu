// Packed weights times 16-bit rows on any GPU from Ampere on: the dense and grouped GEMM, and both halves of a layer.
//
// The weights are the MMA's A operand, decoded in registers, and the slots are B. A task is a token tile times a few
// bands. A warp takes half a band and all the slots; with few slots, a whole band and a part of K.
// Every thread fills the ring by cp.async, and one barrier a stage both publishes it and frees the one before.
#include "kernels/cuda/common/dispatch.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/moe/pipeline.h"
#include "kernels/cuda/moe/store_fragments.cuh"
#include "kernels/cuda/weights/band_decode.cuh"
#include "kernels/sm80/limits.h"

namespace blockscale::sm80 {
namespace {

using namespace cuda::bands;
using namespace cuda::ptx;

struct Tiling {
  int slots;
  int bands;
  int warp_halves;  // A warp takes this many halves of a band.
  int k_parts;      // A stage holds a chunk for each.
  int stages;
  int ctas_per_sm;  // The registers allow this many.

  constexpr int threads() const { return 64 / warp_halves * bands * k_parts; }
  constexpr int slot_bytes() const { return k_parts * slots * 2 * kChunkK; }
  constexpr int stage_bytes(Format format) const {
    return round_up(slot_bytes() + bands * k_parts * chunk_bytes(format), 128);
  }
  constexpr int smem_bytes(Format format) const { return stages * stage_bytes(format); }
};

constexpr std::array kTilings{Tiling{16, 1, 2, 4, 3, 4}, Tiling{64, 2, 1, 1, 4, 3}, Tiling{128, 4, 1, 1, 3, 1}};

// What follows from the result is worked out here. Worked out earlier, it would hold registers through the main loop.
__device__ __forceinline__ int not_hoisted(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

struct Params {
  cuda::Schedule schedule;
  cuda::GemmParams product;
  int32_t grid_tiles;
};

template <Format kFormat, DType kType, int kTilingIndex>
class Task {
 public:
  static constexpr int kSlots = kTilings[kTilingIndex].slots;
  static constexpr int kBands = kTilings[kTilingIndex].bands;
  static constexpr int kHalves = kTilings[kTilingIndex].warp_halves;
  static constexpr int kParts = kTilings[kTilingIndex].k_parts;
  static constexpr int kStages = kTilings[kTilingIndex].stages;
  static constexpr int kThreads = kTilings[kTilingIndex].threads();
  static constexpr int kCtasPerSm = kTilings[kTilingIndex].ctas_per_sm;
  static constexpr int kSlotBytes = kTilings[kTilingIndex].slot_bytes();
  static constexpr int kStageBytes = kTilings[kTilingIndex].stage_bytes(kFormat);
  static_assert(kStages * kStageBytes <= kLeastSmemPerBlock && kStageBytes % 128 == 0);

  __device__ Task(const Params& params, const cuda::TokenTile& tile, int first_band, std::byte* ring)
      : params_(params),
        product_(params.product),
        tile_(tile),
        first_band_(first_band),
        group_(product_.weights + tile.group * product_.group_bytes),
        ring_(ring) {}

  __device__ void run() {
    const int chunks = ceil_div(product_.k, kChunkK);
    find_sources();
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage * kStageBytes, stage * kParts < chunks);
    const int row = first_band_ * kBandRows + 32 * static_cast<int>(threadIdx.x);
    if (product_.has_bias && threadIdx.x < 2 * kBands && row < product_.rows)
      prefetch_line(group_ + kHeaderBytes + row * sizeof(float));
    // Each width has its own loop, so that its loads run ahead of its MMAs. A choice inside one loop spills registers.
    constexpr int kStep = std::max(cuda::kSlotStep, kSlots / 4);
    cuda::with_constant<ceil_div(kSlots / kStep, 2), kSlots / kStep>(
        ceil_div(tile_.slots, kStep), [&](auto steps) { main_loop<decltype(steps)::value * kStep>(chunks); });
    __syncthreads();
    if constexpr (has_float_scales(kFormat)) apply_float_scales();
    if constexpr (kParts > 1) add_parts();
#pragma unroll
    for (int half = 0; half < kHalves && part() == 0; ++half) store(half);
  }

 private:
  static constexpr int kChunkBytes = chunk_bytes(kFormat);
  static constexpr int kBandStageBytes = kParts * kChunkBytes;
  static constexpr int kBandThreads = kThreads / kBands;
  static constexpr int kPartThreads = kBandThreads / kParts;
  // A stage's slots are lines of 128 bytes, [part][slot]. Eight threads copy a line.
  static constexpr int kLinesAtOnce = kThreads / 8;
  static constexpr int kCopiedSlots = kSlots / kLinesAtOnce;

  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }
  __device__ static int band() { return kBands == 1 ? 0 : static_cast<int>(threadIdx.x / kBandThreads); }
  __device__ static int part() { return static_cast<int>(threadIdx.x / kPartThreads % kParts); }
  __device__ static int first_pair(int half) {
    return static_cast<int>(threadIdx.x % kPartThreads / 4 * 2) + 16 * half;
  }
  __device__ uint32_t band_address() const { return shared_address(ring_) + kSlotBytes + band() * kBandStageBytes; }

  // Everything that the loop would otherwise work out again at each stage.
  __device__ void find_sources() {
    const auto piece = static_cast<int>(threadIdx.x % 8);
    const auto line = static_cast<int>(threadIdx.x / 8);
#pragma unroll
    for (int copy = 0; copy < kCopiedSlots; ++copy) {
      const int slot = tile_.first_slot + min(line + copy * kLinesAtOnce, tile_.slots - 1);
      const int row = product_.input_rows != nullptr ? product_.input_rows[slot] : slot;
      rows_[copy] = product_.input + row * product_.input_stride_bytes + 16 * piece;
    }
    slots_left_ = static_cast<int>(opaque(tile_.slots - line));
    k_left_ = static_cast<int>(opaque(product_.k - 8 * piece));
    slots_to_ = opaque(shared_address(ring_) + swizzled_offset(line, piece));

    const int64_t bytes = band_bytes(kFormat, product_.k);
    const auto own = static_cast<int>(threadIdx.x % kBandThreads) * 16;
    weights_ = group_ + bands_offset(kFormat, product_.rows, product_.has_bias) + (first_band_ + band()) * bytes + own;
    weight_bytes_left_ = (first_band_ + band()) * kBandRows < product_.rows ? static_cast<int>(bytes) - own : 0;
    weights_to_ = opaque(band_address() + own);
    slots_from_ =
        opaque(shared_address(ring_) + swizzled_offset(part() * kSlots + lane() % 8 + lane() / 16 * 8, lane() / 8 % 2));
  }

  // The next stage, if it `exists`. Slots and bands past the end are not copied: what they compute is never stored.
  __device__ void fetch(uint32_t stage, bool exists) {
    if (exists) {
#pragma unroll
      for (int at = 0; at < kBandStageBytes; at += kBandThreads * 16) {
        const bool in_stage = at + static_cast<int>(threadIdx.x % kBandThreads) * 16 < kBandStageBytes;
        copy_16_bytes(weights_to_ + stage + at, weights_ + at, in_stage && at < weight_bytes_left_, false);
      }
#pragma unroll
      for (int index = 0; index < kParts * kCopiedSlots; ++index) {
        const int k = index / kCopiedSlots * kChunkK;
        const int copy = index % kCopiedSlots;
        copy_16_bytes(slots_to_ + stage + swizzled_offset(index * kLinesAtOnce, 0), rows_[copy] + 2 * k,
                      copy * kLinesAtOnce < slots_left_, k >= k_left_);
      }
    }
    commit_copies();
    weights_ += kBandStageBytes;
    weight_bytes_left_ -= kBandStageBytes;
    k_left_ -= kParts * kChunkK;
#pragma unroll
    for (const std::byte*& row : rows_) row += 2 * kParts * kChunkK;
  }

  template <int kWidth>
  __device__ __forceinline__ void main_loop(int chunks) {
    uint32_t read = 0;
    uint32_t write = (kStages - 1) * kStageBytes;
    __builtin_assume(chunks > 0);
#pragma unroll 1
    for (int left = chunks; left > 0; left -= kParts) {
      wait_for_commits<kStages - 2>();
      __syncthreads();
      fetch(write, left > (kStages - 1) * kParts);
      if (kParts == 1 || part() < left) multiply<kWidth>(read);
      write = read;
      read = read + kStageBytes < kStages * kStageBytes ? read + kStageBytes : 0;
    }
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply(uint32_t stage) {
    PackedChunk<kFormat, kType, 2> packed[kHalves];
#pragma unroll
    for (int half = 0; half < kHalves; ++half)
      packed[half].load(band_address() + part() * kChunkBytes + stage, first_pair(half));
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      if (has_float_scales(kFormat) && step % 2 == 0) enter_tiles<kWidth>(stage, step / 2);
      Fragment weights[2 * kHalves];
#pragma unroll
      for (int pair = 0; pair < 2 * kHalves; ++pair) packed[pair / 2].decode(pair % 2, step, weights[pair]);
#pragma unroll
      for (int j = 0; j < kWidth / 8; j += 2) {
        const uint4 inputs = load_matrices(((slots_from_ + stage) ^ 32 * step) + swizzled_offset(8 * j, 0));
#pragma unroll
        for (int pair = 0; pair < 2 * kHalves; ++pair) {
          cuda::mma_16x8x16<kType>(acc_[pair][j], weights[pair], {inputs.x, inputs.y});
          if (j + 1 < kWidth / 8) cuda::mma_16x8x16<kType>(acc_[pair][j + 1], weights[pair], {inputs.z, inputs.w});
        }
      }
    }
  }

  template <int kWidth>
  __device__ __forceinline__ void multiply_pair_by(int pair, float even, float odd) {
#pragma unroll
    for (int index = 0; index < kWidth / 2; ++index) acc_[pair][index / 4][index % 4] *= index % 4 < 2 ? even : odd;
  }

  template <int kWidth>
  __device__ __forceinline__ void enter_tiles(uint32_t stage, int block) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const TileUnits next = TileUnits::load(band_address() + part() * kChunkBytes + stage, first_pair(half), block);
      units_[half].change_to(next, [&](float even, float odd) {
        multiply_pair_by<kWidth>(2 * half, even, odd);
        multiply_pair_by<kWidth>(2 * half + 1, even, odd);
      });
    }
  }

  __device__ __forceinline__ void apply_float_scales() {
    const auto* const scales =
        reinterpret_cast<const float4*>(group_ + row_scales_offset(product_.rows, product_.has_bias));
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int row = (first_band_ + band()) * kBandRows + 2 * first_pair(half);
      const float4 of_rows = row < product_.rows ? scales[row / 4] : float4{};
      multiply_pair_by<kSlots>(2 * half, units_[half].even * of_rows.x, units_[half].odd * of_rows.y);
      multiply_pair_by<kSlots>(2 * half + 1, units_[half].even * of_rows.z, units_[half].odd * of_rows.w);
    }
  }

  // Through the ring, which is idle, and in a fixed order.
  __device__ void add_parts() {
    constexpr int kQuads = 2 * kHalves * kSlots / 8;
    auto* const shared = reinterpret_cast<float4*>(ring_) + threadIdx.x;
#pragma unroll
    for (int quad = 0; quad < kQuads && part() != 0; ++quad) {
      const auto& acc = acc_[quad % (2 * kHalves)][quad / (2 * kHalves)];
      shared[quad * kThreads] = {acc[0], acc[1], acc[2], acc[3]};
    }
    __syncthreads();
#pragma unroll
    for (int index = 0; index < kQuads * (kParts - 1) && part() == 0; ++index) {
      const int quad = index % kQuads;
      const float4 other = shared[quad * kThreads + (1 + index / kQuads) * kPartThreads];
      auto& acc = acc_[quad % (2 * kHalves)][quad / (2 * kHalves)];
      acc[0] += other.x;
      acc[1] += other.y;
      acc[2] += other.z;
      acc[3] += other.w;
    }
    __syncthreads();
  }

  __device__ void store(int half) const {
    const int first_band = not_hoisted(first_band_);
    const cuda::FragmentPlace place{product_.weights + not_hoisted(tile_.group) * product_.group_bytes,
                                    (first_band + band()) * kBandRows + 2 * first_pair(half), tile_.first_slot,
                                    tile_.slots};
    cuda::store_fragment_tile<kSlots, kType>(product_, place,
                                             [&](int pair, int j, int i) { return acc_[2 * half + pair][j][i]; });
  }

  const Params& params_;
  const cuda::GemmParams& product_;
  const cuda::TokenTile tile_;
  const int first_band_;
  const std::byte* const group_;
  std::byte* const ring_;
  const std::byte* rows_[kCopiedSlots];
  const std::byte* weights_;
  int slots_left_;
  int k_left_;
  int weight_bytes_left_;
  uint32_t slots_to_;  // These three are in the first stage.
  uint32_t weights_to_;
  uint32_t slots_from_;
  TileUnits units_[kHalves];
  float acc_[2 * kHalves][kSlots / 8][4]{};
};

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kCtasPerSm) band_product(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) std::byte ring[];
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  const uint32_t row_tasks = ceil_div(params.product.rows, T::kBands * kBandRows);
  // The grid is whole tiles, so a CTA keeps its rows, and has only its tile to remember.
  for (auto tile = static_cast<int32_t>(blockIdx.x / row_tasks); tile < params.schedule.tile_count();
       tile += params.grid_tiles) {
    const int first_band = not_hoisted(static_cast<int>(blockIdx.x % row_tasks) * T::kBands);
    T(params, params.schedule.tile(tile, params.schedule.tile_count()), first_band, ring).run();
  }
}

// A CTA for each task that there may be, so that the hardware balances them. A persistent grid takes a third longer
// whenever the kernel before keeps one of its CTAs from starting.
int32_t grid_tiles(const Tiling& tiling, const cuda::Schedule& schedule, int64_t row_tasks, const Problem& problem,
                   const Device& device) {
  constexpr int64_t kMostWaves = 32;
  const int64_t slots = problem.m * (problem.op == Op::kMoe ? problem.slots_per_token() : 1);
  const int64_t tiles =
      schedule.is_dense() ? schedule.tile_count() : cuda::most_tiles(slots, problem.all_groups(), tiling.slots);
  return static_cast<int32_t>(std::min(tiles, ceil_div(kMostWaves * device.cores * tiling.ctas_per_sm, row_tasks)));
}

template <Format kFormat, DType kType, int kTilingIndex>
struct Entry {
  static constexpr Tiling kTiling = kTilings[kTilingIndex];
  static constexpr auto kKernel = band_product<Task<kFormat, kType, kTilingIndex>>;

  static LaunchCode launch(const cuda::GemmChain& work, const Problem& problem, const Device& device, void* stream) {
    for (int index = 0; index < work.product_count; ++index) {
      const cuda::GemmParams& product = work.products[index];
      const int64_t row_tasks = ceil_div(product.rows, kTiling.bands * kBandRows);
      const Params params{work.schedule, product, grid_tiles(kTiling, work.schedule, row_tasks, problem, device)};
      const cuda::Grid grid{params.grid_tiles * row_tasks, kTiling.threads(), kTiling.smem_bytes(kFormat)};
      if (const LaunchCode code = cuda::launch_chained(kKernel, grid, device, stream, params)) return code;
    }
    return cudaSuccess;
  }
  static LaunchCode prepare() { return cuda::reserve_shared_memory(kKernel, kTiling.smem_bytes(kFormat)); }
  static constexpr cuda::GemmBackend kBackend{packing_for(kFormat), kTiling.slots, launch, prepare};

  static double estimate_us(const Problem& problem, const Device& device) {
    constexpr cuda::TaskModel kTask{
        .rows = kTiling.bands * kBandRows, .slots = kTiling.slots, .least_slots = kTiling.slots / 2};
    return time_us(cuda::count_work(kTask, problem, device), device.rates);
  }

  static Kernel describe(std::string_view name) {
    return cuda::describe<kBackend>({.name = name,
                                     .needs = {.formats = {kFormat},
                                               .dtypes = {kType},
                                               .features = {Feature::kMmaSync},
                                               .smem_bytes = kTiling.smem_bytes(kFormat),
                                               .input_quant = cuda::kAsGivenOrRounded},
                                     .sum_order = kTiling.k_parts == 1 ? "mma.sync along K" : "",
                                     .tier = Tier::kPortable,
                                     .estimate_us = estimate_us});
  }
};

}  // namespace

std::span<const Kernel> product_kernels() {
  using enum Format;
  using enum DType;
  static const std::array kKernels{Entry<kMxfp4, kBf16, 0>::describe("sm80_mxfp4_bf16_t16"),
                                   Entry<kMxfp4, kBf16, 1>::describe("sm80_mxfp4_bf16_t64"),
                                   Entry<kMxfp4, kBf16, 2>::describe("sm80_mxfp4_bf16_t128"),
                                   Entry<kMxfp4, kF16, 0>::describe("sm80_mxfp4_f16_t16"),
                                   Entry<kMxfp4, kF16, 1>::describe("sm80_mxfp4_f16_t64"),
                                   Entry<kMxfp4, kF16, 2>::describe("sm80_mxfp4_f16_t128"),
                                   Entry<kNvfp4, kBf16, 0>::describe("sm80_nvfp4_bf16_t16"),
                                   Entry<kNvfp4, kBf16, 1>::describe("sm80_nvfp4_bf16_t64"),
                                   Entry<kNvfp4, kBf16, 2>::describe("sm80_nvfp4_bf16_t128"),
                                   Entry<kNvfp4, kF16, 0>::describe("sm80_nvfp4_f16_t16"),
                                   Entry<kNvfp4, kF16, 1>::describe("sm80_nvfp4_f16_t64"),
                                   Entry<kNvfp4, kF16, 2>::describe("sm80_nvfp4_f16_t128"),
                                   Entry<kMxfp8E4m3, kBf16, 0>::describe("sm80_mxfp8_bf16_t16"),
                                   Entry<kMxfp8E4m3, kBf16, 1>::describe("sm80_mxfp8_bf16_t64"),
                                   Entry<kMxfp8E4m3, kBf16, 2>::describe("sm80_mxfp8_bf16_t128"),
                                   Entry<kMxfp8E4m3, kF16, 0>::describe("sm80_mxfp8_f16_t16"),
                                   Entry<kMxfp8E4m3, kF16, 1>::describe("sm80_mxfp8_f16_t64"),
                                   Entry<kMxfp8E4m3, kF16, 2>::describe("sm80_mxfp8_f16_t128"),
                                   Entry<kFp8, kBf16, 0>::describe("sm80_fp8_bf16_t16"),
                                   Entry<kFp8, kBf16, 1>::describe("sm80_fp8_bf16_t64"),
                                   Entry<kFp8, kF16, 0>::describe("sm80_fp8_f16_t16"),
                                   Entry<kFp8, kF16, 1>::describe("sm80_fp8_f16_t64")};
  return kKernels;
}

}  // namespace blockscale::sm80
