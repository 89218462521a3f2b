// Packed weights times 16-bit or INT8 rows on any GPU from Ampere on: the dense and grouped GEMM, and both halves of a
// layer.
//
// The weights are the MMA's A operand, decoded in registers, and the slots are B. A task is a token tile times a few
// bands. A warp takes half a band and all the slots; with few slots, a whole band and a part of K.
// Every thread fills the ring by cp.async, and one barrier a stage both publishes it and frees the one before.
// A dense GEMM splits K for the rows that would leave SMs idle, and another kernel adds their sums
// (cuda/moe/partial_sums.cu).
#pragma once

#include <string>
#include <vector>

#include "kernels/cuda/common/dispatch.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/moe/partial_sums.h"
#include "kernels/cuda/moe/pipeline.h"
#include "kernels/cuda/moe/store_fragments.cuh"
#include "kernels/cuda/weights/band_decode.cuh"
#include "kernels/sm80/int8_decode.cuh"
#include "kernels/sm80/limits.h"
#include "kernels/sm80/planner.h"

namespace blockscale::sm80 {

using namespace cuda::bands;
using namespace cuda::ptx;
using cuda::PartialSums;

// What follows from the result is worked out here. Worked out earlier, it would hold registers through the main loop.
__device__ __forceinline__ int not_hoisted(int value) {
  asm volatile("" : "+r"(value));
  return value;
}

struct Params {
  cuda::Schedule schedule;
  cuda::GemmParams product;
  const float* slot_scales;  // Only INT8 rows have these.
  int32_t row_halves;        // A row of the input is this many 16-bit units long.
  int32_t first_row_task;
  uint32_t row_tasks;
  int32_t grid_tiles;
  int32_t part_chunks;  // The grid has a layer of CTAs for each part of K.
  PartialSums partial_sums;
};

template <Format kFormat, DType kType, Tiling kTiling>
class Task {
 public:
  static constexpr int kSlots = kTiling.slots;
  static constexpr int kBands = kTiling.bands;
  static constexpr int kHalves = kTiling.warp_halves;
  static constexpr int kParts = kTiling.k_parts;
  static constexpr int kStages = kTiling.stages;
  static constexpr int kThreads = kTiling.threads();
  static constexpr int kCtasPerSm = kTiling.ctas_per_sm;
  static constexpr bool kLetsNextStartEarly = kTiling.lets_next_start_early();
  static constexpr bool kInt8 = kTiling.int8;
  static constexpr int kSlotBytes = kTiling.slot_bytes();
  static constexpr int kStageBytes = kTiling.stage_bytes(kFormat);
  static_assert(kStages * kStageBytes <= kLeastSmemPerBlock && kStageBytes % 128 == 0);

  __device__ Task(const Params& params, const cuda::TokenTile& tile, int first_band, int k_part, std::byte* ring)
      : params_(params),
        product_(params.product),
        tile_(tile),
        first_band_(first_band),
        k_part_(k_part),
        group_(product_.weights + tile.group * product_.group_bytes),
        ring_(ring) {}

  __device__ void run() {
    const int first_chunk = k_part_ * params_.part_chunks;
    const int chunks = min(ceil_div(params_.row_halves, kChunkK) - first_chunk, params_.part_chunks);
    find_sources(first_chunk);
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
    // Even now, another product's CTAs would crowd onto the SMs that a dense GEMM leaves idle.
    if (!kLetsNextStartEarly && (!params_.schedule.is_dense() || params_.partial_sums.parts > 1))
      cuda::let_next_kernel_start();
    if constexpr (has_float_scales(kFormat) || kInt8) apply_float_scales();
    if constexpr (kParts > 1) add_parts();
#pragma unroll
    for (int half = 0; half < kHalves && part() == 0; ++half) store(half);
  }

 private:
  static constexpr int kChunkBytes = kTiling.weight_bytes(kFormat);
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
  __device__ void find_sources(int first_chunk) {
    const auto piece = static_cast<int>(threadIdx.x % 8);
    const auto line = static_cast<int>(threadIdx.x / 8);
#pragma unroll
    for (int copy = 0; copy < kCopiedSlots; ++copy) {
      const int slot = tile_.first_slot + min(line + copy * kLinesAtOnce, tile_.slots - 1);
      rows_[copy] = product_.input_row(slot);
    }
    first_row_ = product_.input + 2 * kChunkK * first_chunk + 16 * piece;
    slots_left_ = static_cast<int>(opaque(tile_.slots - line));
    k_left_ = static_cast<int>(opaque(params_.row_halves - kChunkK * first_chunk - 8 * piece));
    slots_to_ = opaque(shared_address(ring_) + swizzled_offset(line, piece));

    const int64_t bytes = band_bytes(kFormat, product_.k);
    const auto own = static_cast<int>(threadIdx.x % kBandThreads) * 16;
    const int skipped = first_chunk * kChunkBytes + own;
    const int64_t bands = kInt8 ? cuda::rounded::first_band_offset(product_.rows, product_.has_bias)
                                : bands_offset(kFormat, product_.rows, product_.has_bias);
    weights_ = group_ + bands + (first_band_ + band()) * bytes + skipped;
    weight_bytes_left_ = (first_band_ + band()) * kBandRows < product_.rows ? static_cast<int>(bytes) - skipped : 0;
    weights_to_ = opaque(band_address() + own);
    if constexpr (kInt8) {
      slots_from_ = opaque(shared_address(ring_) + swizzled_offset(part() * kSlots + lane() % 8, lane() / 8));
      find_scales(first_chunk);
    } else {
      slots_from_ = opaque(shared_address(ring_) +
                           swizzled_offset(part() * kSlots + lane() % 8 + lane() / 16 * 8, lane() / 8 % 2));
    }
  }

  // A stage's scales are [part][slot], after its weights. A thread copies one.
  __device__ uint32_t scales_address() const { return shared_address(ring_) + kSlotBytes + kBands * kBandStageBytes; }
  __device__ void find_scales(int first_chunk) {
    static_assert(kParts * kSlots <= kThreads);
    const auto own_part = static_cast<int>(threadIdx.x / kSlots);
    const int slot = tile_.first_slot + min(static_cast<int>(threadIdx.x % kSlots), tile_.slots - 1);
    const int row = product_.input_row(slot);
    scales_ = params_.slot_scales + int64_t{first_chunk + own_part} * product_.input_count + row;
    const std::byte* const largest = group_ + cuda::rounded::largest_scales_offset(product_.rows, product_.has_bias);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const int first_row = (first_band_ + band()) * kBandRows + 2 * first_pair(half);
      decoders_[half].set_rows(first_row < product_.rows ? reinterpret_cast<const float4*>(largest)[first_row / 4]
                                                         : float4{});
    }
  }

  // A pointer for each row would take the widest tiling's last registers. A stride is under 2^32 pieces of 16 bytes.
  __device__ const std::byte* row_at(int copy) const {
    const auto stride = static_cast<uint32_t>(product_.input_stride_bytes / 16);
    return first_row_ + uint64_t{kCopiedSlots > 4 ? opaque(rows_[copy]) : rows_[copy]} * stride * 16;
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
        copy_16_bytes(slots_to_ + stage + swizzled_offset(index * kLinesAtOnce, 0), row_at(copy) + 2 * k,
                      copy * kLinesAtOnce < slots_left_, k >= k_left_);
      }
      if (kInt8 && threadIdx.x < kParts * kSlots && static_cast<int>(threadIdx.x / kSlots) * kChunkK < k_left_)
        copy_4_bytes(scales_address() + stage + threadIdx.x * sizeof(float), scales_);
    }
    if constexpr (kInt8) scales_ += kParts * product_.input_count;
    commit_copies();
    weights_ += kBandStageBytes;
    weight_bytes_left_ -= kBandStageBytes;
    k_left_ -= kParts * kChunkK;
    first_row_ += 2 * kParts * kChunkK;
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
      if (kParts == 1 || part() < left) {
        if constexpr (kInt8) {
          multiply_int8<kWidth>(read);
        } else {
          multiply<kWidth>(read);
        }
      }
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

  // A line of INT8 is one block of activations, whose integer sums are then scaled into the accumulators. The sums
  // start at the bits of a float that has their last place, so converting them is a subtraction.
  template <int kWidth>
  __device__ __forceinline__ void multiply_int8(uint32_t stage) {
    constexpr float kOrigin = 0x1.8p23F;
    constexpr uint32_t kOriginBits = float_bits(kOrigin);
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      Fragment weights[2][4];
      decoders_[half].decode(band_address() + part() * kChunkBytes + stage, first_pair(half), weights);
#pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) {
        const uint4 low = load_matrices(slots_from_ + stage + swizzled_offset(8 * j, 0));
        const uint4 high = load_matrices(((slots_from_ + stage) ^ 64) + swizzled_offset(8 * j, 0));
        const uint2 inputs[4]{{low.x, low.y}, {low.z, low.w}, {high.x, high.y}, {high.z, high.w}};
        uint32_t scales[2];
        load_shared<2>(scales, scales_address() + stage + (part() * kSlots + 8 * j + lane() % 4 * 2) * sizeof(float));
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          uint32_t sums[4]{kOriginBits, kOriginBits, kOriginBits, kOriginBits};
#pragma unroll
          for (int step = 0; step < 4; ++step) cuda::mma_16x8x32_int8(sums, weights[pair][step], inputs[step]);
#pragma unroll
          for (int i = 0; i < 4; ++i)
            acc_[2 * half + pair][j][i] += (__uint_as_float(sums[i]) - kOrigin) * __uint_as_float(scales[i % 2]);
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
    if (params_.partial_sums.parts > 1) return store_partial_sums(half, place);
    cuda::store_fragment_tile<kSlots, kType>(product_, place,
                                             [&](int pair, int j, int i) { return acc_[2 * half + pair][j][i]; });
  }

  __device__ void store_partial_sums(int half, const cuda::FragmentPlace& place) const {
    const PartialSums& sums = params_.partial_sums;
    const int own_slot = lane() % 4 * 2;
    float4* const to = sums.at(not_hoisted(k_part_), place.first_slot + own_slot, place.row / 4);
#pragma unroll
    for (int index = 0; index < kSlots / 4; ++index) {
      const int j = index / 2;
      const int i = index % 2;
      if (place.row >= product_.rows || 8 * j + i + own_slot >= place.slots) break;
      const auto& first = acc_[2 * half][j];
      const auto& second = acc_[2 * half + 1][j];
      to[(8 * j + i) * sums.quads] = {first[i], first[2 + i], second[i], second[2 + i]};
    }
  }

  const Params& params_;
  const cuda::GemmParams& product_;
  const cuda::TokenTile tile_;
  const int first_band_;
  const int k_part_;
  const std::byte* const group_;
  std::byte* const ring_;
  const std::byte* first_row_;
  uint32_t rows_[kCopiedSlots];
  const std::byte* weights_;
  int slots_left_;
  int k_left_;
  int weight_bytes_left_;
  uint32_t slots_to_;  // These three are in the first stage.
  uint32_t weights_to_;
  uint32_t slots_from_;
  TileUnits units_[kHalves];
  const float* scales_;  // These two are for INT8.
  Int8Decoder decoders_[kHalves];
  float acc_[2 * kHalves][kSlots / 8][4]{};
};

template <class T>
__global__ void __launch_bounds__(T::kThreads, T::kCtasPerSm) band_product(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) std::byte ring[];
  cuda::wait_for_previous_kernel();
  if (T::kLetsNextStartEarly) cuda::let_next_kernel_start();
  const uint32_t layer_tile = blockIdx.x / params.row_tasks;
  // The grid is whole tiles, so a CTA keeps its rows, and has only its tile to remember.
  for (auto tile = static_cast<int32_t>(layer_tile % params.grid_tiles); tile < params.schedule.tile_count();
       tile += params.grid_tiles) {
    const int first_band =
        not_hoisted((params.first_row_task + static_cast<int>(blockIdx.x % params.row_tasks)) * T::kBands);
    const int k_part = not_hoisted(static_cast<int>(layer_tile / params.grid_tiles));
    T(params, params.schedule.tile(tile, params.schedule.tile_count()), first_band, k_part, ring).run();
  }
}

// An entry that may split K is apart from one that never does, so that a batch-invariant plan can keep to the second.
template <Format kFormat, DType kType, Tiling kTiling, bool kSplits = false>
struct Entry {
  static constexpr auto kKernel = band_product<Task<kFormat, kType, kTiling>>;

  static LaunchCode launch(const cuda::GemmChain& work, const Problem& problem, const Device& device, void* stream) {
    const SplitOfK split = kSplits ? recent_split(kTiling, problem, device) : SplitOfK{};
    for (const cuda::GemmParams& product : std::span(work.products).first(work.product_count)) {
      const auto launch_rows = [&](int32_t first_task, int32_t end_task, const PartialSums& sums) {
        const int32_t row_tasks = end_task - first_task;
        if (row_tasks == 0) return LaunchCode{cudaSuccess};
        const Params params{.schedule = work.schedule,
                            .product = product,
                            .slot_scales = reinterpret_cast<const float*>(work.scales.blocks),
                            .row_halves = kTiling.row_halves(product.k),
                            .first_row_task = first_task,
                            .row_tasks = static_cast<uint32_t>(row_tasks),
                            .grid_tiles = grid_tiles(kTiling, work.schedule, row_tasks, problem, device),
                            .part_chunks = kTiling.part_chunks(product.k, sums.parts),
                            .partial_sums = sums};
        const int64_t ctas = int64_t{params.grid_tiles} * row_tasks * sums.parts;
        return cuda::launch_chained(kKernel, {ctas, kTiling.threads(), kTiling.smem_bytes(kFormat)}, device, stream,
                                    params);
      };
      const int32_t row_tasks = ceil_div(product.rows, kTiling.rows());
      if (const LaunchCode code = launch_rows(0, split.parts > 1 ? split.whole_row_tasks : row_tasks, {})) return code;
      if (split.parts == 1) continue;
      const auto sums = PartialSums::in(work.scratch, product, split.whole_row_tasks * kTiling.rows(), split.parts);
      if (const LaunchCode code = launch_rows(split.whole_row_tasks, row_tasks, sums)) return code;
      return cuda::launch_partial_sums(sums, product, kTiling.lets_next_start_early(), device, stream);
    }
    return cudaSuccess;
  }
  static LaunchCode prepare() {
    if (const LaunchCode code = kSplits ? cuda::prepare_partial_sums() : 0) return code;
    return cuda::reserve_shared_memory(kKernel, kTiling.smem_bytes(kFormat));
  }
  static constexpr cuda::GemmBackend kBackend{kTiling.int8 ? &cuda::rounded::kInt8Packing : packing_for(kFormat),
                                              kTiling.slots,
                                              launch,
                                              prepare,
                                              kTiling.int8,
                                              kSplits ? cuda::partial_sums_bytes : nullptr};

  static double estimate(const Problem& problem, const Device& device) {
    return kSplits ? best_split(kTiling, problem, device).us : estimate_us(kTiling, problem, device);
  }

  static Kernel describe(std::string_view name) {
    return cuda::describe<kBackend, !kSplits>(
        {.name = name,
         .needs = {.formats = {kFormat},
                   .dtypes = {kType},
                   .features = {Feature::kMmaSync},
                   .smem_bytes = kTiling.smem_bytes(kFormat),
                   .input_quant = kTiling.int8 ? EnumSet{InputQuant::kInt8} : cuda::kAsGivenOrRounded},
         .sum_order = kTiling.k_parts == 1 && !kSplits ? "mma.sync along K" : "",
         .bits_depend_on_batch = kSplits,
         .tier = Tier::kPortable,
         .refuse = kSplits ? cuda::refuse_groups : nullptr,
         .estimate_us = estimate});
  }
};

// Both entries of each tiling, in both types. `stem` is the start of their names.
template <Format kFormat, Tiling... kTilings>
std::span<const Kernel> entries(const std::string& stem) {
  static const std::vector<Kernel> kKernels = [&] {
    std::vector<Kernel> kernels;
    const auto add = [&]<DType kType, Tiling kTiling> {
      const std::string name = stem + "_" + std::string(name_of(kType)) + "_t" + std::to_string(kTiling.slots);
      kernels.push_back(Entry<kFormat, kType, kTiling>::describe(lasting_name(name, "")));
      kernels.push_back(Entry<kFormat, kType, kTiling, true>::describe(lasting_name(name, "_split")));
    };
    (add.template operator()<DType::kBf16, kTilings>(), ...);
    (add.template operator()<DType::kF16, kTilings>(), ...);
    return kernels;
  }();
  return kKernels;
}

}  // namespace blockscale::sm80
