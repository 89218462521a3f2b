// A dense GEMM for a few rows, built so that DRAM does not idle between one kernel and the next.
//
// A cluster takes a band and a token tile, and its CTAs split K. A CTA has the persistent kernel's ring and main
// loop, in half an SM. So the next kernel's CTAs move in while this one's finish, and have their first weights before
// their input.
#include <bit>

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/moe/epilogue.cuh"
#include "kernels/cuda/moe/pipeline.h"
#include "kernels/sm90/multiply.cuh"
#include "kernels/sm90/planner.h"
#include "kernels/sm90/producers.cuh"

namespace blockscale::sm90::skinny {
namespace {

constexpr int kWarps = 8;  // These multiply. Two more gather tokens, and the last streams weights.
constexpr int kThreads = 32 * (kWarps + 3);
constexpr int kMaxSlots = kSkinny.max_slots;
constexpr int kStageBytes = 28 << 10;
constexpr int kQuads = kBandRows / 4;
// The next kernel may start once a CTA has only these left to request. Sooner, its first weights would not fill the
// gap between the two kernels, but delay this one's.
constexpr int kLeadChunks = 16;

// The stages follow this struct in shared memory.
struct alignas(kSwizzleBytes) Shared {
  uint64_t stage_full[kStages];
  uint64_t stage_empty[kStages];
  uint64_t inbox_full;
  Header header;
  float4 biases[kQuads];
  float4 row_scales[kQuads];  // Only weights with float scales have these.
};

// These reuse the stages' memory once the main loop has ended.
struct PartialAccumulators {
  float4 of_warpgroups[kSkinny.warpgroups][kMaxSlots][kQuads + 1];
  float4 inbox[kMaxSlots][kQuads];  // [CTA][slot of this CTA's]
};

constexpr int kSmemBytes = sizeof(Shared) + kStages * kStageBytes;
static_assert(2 * kSmemBytes + 1024 <= kSm90.smem_per_block, "two blocks share an SM, and CUDA keeps 1 KiB of each");

template <Format kFormat, DType kType>
struct Config : Shape<kFormat, kType, kSkinny> {
  using Shared = skinny::Shared;
  static constexpr int kStageBytes = skinny::kStageBytes;
  static constexpr int stage_chunks(int slots) { return Config::chunks_in(kStageBytes, slots); }
};

struct Params {
  Phase phase;
  int32_t token_tiles;
  int32_t tile_slots;
  int32_t ctas_log2;  // A cluster has two to this power.
  int32_t cta_chunks;

  constexpr int ctas() const { return 1 << ctas_log2; }
};

// A CTA's share of its cluster's task.
struct Part {
  __device__ explicit Part(const Params& params)
      : rank(static_cast<int>(blockIdx.x & (params.ctas() - 1))),
        first_chunk(rank * params.cta_chunks),
        chunks(max(min(params.phase.chunks - first_chunk, params.cta_chunks), 0)) {
    const auto cluster = static_cast<int>(blockIdx.x >> params.ctas_log2);
    task.first_band = cluster / params.token_tiles;
    task.first_slot = cluster % params.token_tiles * params.tile_slots;
    task.slots = min(params.phase.product.input_count - task.first_slot, params.tile_slots);
  }

  int rank;
  int first_chunk;
  int chunks;
  Task task{};
};

// Packed weights do not depend on the kernel before, so the ring fills before any wait.
template <class C>
__device__ __forceinline__ void stream_weights(const Params& params, const Part& part, Shared& shared) {
  const Phase& phase = params.phase;
  const uint64_t policy = cache_policy(params.token_tiles == 1);
  const int stage_chunks = C::stage_chunks(part.task.slots);
  const int weights_offset = stage_chunks * C::slot_bytes(part.task.slots);
  const std::byte* from = phase.product.weights + phase.bands_offset +
                          int64_t{part.task.first_band} * phase.band_bytes + part.first_chunk * C::kChunkBytes;
  const auto let_next_start = [] {  // One warp speaks for its CTA.
    cuda::wait_for_previous_kernel();
    cuda::let_next_kernel_start();
  };
  StageCursor<C> stage(shared);
  for (int left = part.chunks; left > 0; left -= stage_chunks, stage.advance(), from += stage_chunks * C::kChunkBytes) {
    if (left <= kLeadChunks && part.chunks - left >= kStages * stage_chunks) let_next_start();
    const int bytes = min(left, stage_chunks) * C::kChunkBytes;
    stage.wait_until_empty();
    if (!elect_one()) continue;
    barrier_arrive_expecting(stage.full(), bytes);
    copy_bulk(stage.data() + weights_offset, from, bytes, stage.full(), policy);
  }
  __syncwarp();
  let_next_start();
}

template <class C>
__device__ __forceinline__ void gather_tokens(const Params& params, const Part& part, Shared& shared) {
  Phase own = params.phase;
  own.product.input += part.first_chunk * kTokenChunkBytes;
  own.input_halves = min(own.input_halves - part.first_chunk * kChunkK, part.chunks * kChunkK);
  StageCursor<C> stage(shared);
  gather_slots<C>(own, part.task, stage);
  wait_for_copies();
}

// Leaves each warpgroup's accumulators in shared memory, and returns once the cluster's CTAs may send theirs.
template <class C>
__device__ __forceinline__ void multiply(const Params& params, const Part& part, Shared& shared, int warpgroup) {
  const ThreadWork work{.band = 0, .first_pair = static_cast<int>(threadIdx.x / 4 % 32), .k_part = warpgroup};
  StageCursor<C> stage(shared);
  typename C::Accumulators acc{};
  cuda::with_constant<1, kMaxSlots / C::kSlotStep>(ceil_div(part.task.slots, C::kSlotStep), [&](auto steps) {
    MainLoop<C, steps() * C::kSlotStep>(work, stage, acc).run(part.chunks);
  });
  if (params.ctas() > 1) cluster_arrive();  // Only now, since the others send into the stages.
  named_barrier_sync(1, 32 * kWarps);
  auto& slots = reinterpret_cast<PartialAccumulators*>(&shared + 1)->of_warpgroups[warpgroup];
#pragma unroll
  for (int index = 0; index < kMaxSlots / 4; ++index) {
    const int j = index / 2;
    const int i = index % 2;
    reinterpret_cast<float2*>(slots[8 * j + threadIdx.x % 4 * 2 + i])[work.first_pair] = {acc[0][4 * j + i],
                                                                                          acc[0][4 * j + 2 + i]};
  }
  wait_for_copies();  // The header and the biases must have arrived.
  named_barrier_sync(1, 32 * kWarps);
  if (params.ctas() > 1) cluster_wait();
}

__device__ __forceinline__ float4 operator+(const float4& a, const float4& b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

template <DType kType>
__device__ __forceinline__ void store(const Phase& phase, int slot, int row, const float (&values)[4]) {
  const cuda::GemmParams& product = phase.product;
  constexpr cuda::EpilogueTraits kTraits{.rows = 4, .type = kType, .activates = false, .quantizes = false};
  cuda::run_epilogue<kTraits>(product, row, phase.vector_stores, [&](int offset, auto write) {
    write(row < product.rows, product.output + slot * product.output_stride_bytes + offset, values, slot);
  });
}

// The CTAs finish the slots in turn. Each is sent all CTAs' accumulators for its own, and adds them in a fixed order.
template <class C>
__device__ __forceinline__ void add_and_store(const Params& params, const Part& part, Shared& shared) {
  constexpr int kSlotsAtOnce = 32 * kWarps / kQuads;
  const PartialAccumulators& acc = *reinterpret_cast<PartialAccumulators*>(&shared + 1);
  const auto first_slot = static_cast<int>(threadIdx.x / kQuads);
  const auto quad = static_cast<int>(threadIdx.x % kQuads);
  const auto of_cta = [&](int slot) { return acc.of_warpgroups[0][slot][quad] + acc.of_warpgroups[1][slot][quad]; };
  const auto sent_by = [&](int cta, int slot) -> const float4& {
    return acc.inbox[(cta * kMaxSlots + slot) >> params.ctas_log2][quad];
  };
  if (params.ctas() > 1) {
    const int owner = first_slot & (params.ctas() - 1);
    const uint32_t full = shared_address(&shared.inbox_full);
#pragma unroll 1
    for (int slot = first_slot; slot < part.task.slots; slot += kSlotsAtOnce)
      send_vector(in_cta(shared_address(&sent_by(part.rank, slot)), owner), of_cta(slot), in_cta(full, owner));
    if (owner != part.rank) return;
    barrier_wait(full, 0);
  }
  const auto [even, odd] = shared.header.multipliers;
  const float4 scale = C::kRowMultipliers ? shared.row_scales[quad] : float4{even, odd, even, odd};
  const float4 bias = shared.biases[quad];
#pragma unroll 1
  for (int slot = first_slot; slot < part.task.slots; slot += kSlotsAtOnce) {
    float4 sum = params.ctas() > 1 ? sent_by(0, slot) : of_cta(slot);
    for (int cta = 1; cta < params.ctas(); ++cta) sum = sum + sent_by(cta, slot);
    store<C::kType>(
        params.phase, part.task.first_slot + slot, part.task.first_band * kBandRows + 4 * quad,
        {sum.x * scale.x + bias.x, sum.y * scale.y + bias.y, sum.z * scale.z + bias.z, sum.w * scale.w + bias.w});
  }
}

template <class C>
__global__ void __launch_bounds__(kThreads, 2) skinny_product(const __grid_constant__ Params params) {
  extern __shared__ __align__(kSwizzleBytes) std::byte dynamic_shared[];
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  const cuda::GemmParams& product = params.phase.product;
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  const Part part(params);
  if (threadIdx.x == 0) {
    const int own_slots = (part.task.slots - part.rank + params.ctas() - 1) >> params.ctas_log2;
    barrier_init(shared_address(&shared.inbox_full), 1);
    barrier_arrive_expecting(shared_address(&shared.inbox_full),
                             params.ctas() * own_slots * kBandRows * int{sizeof(float)});
  }
  if (threadIdx.x < kStages) {
    barrier_init(shared_address(shared.stage_full + threadIdx.x), 1 + C::kTokenThreads);
    barrier_init(shared_address(shared.stage_empty + threadIdx.x), 32 * kWarps);
  }
  publish_barriers();
  __syncthreads();
  if (threadIdx.x < kQuads) {
    const int row = part.task.first_band * kBandRows + 4 * static_cast<int>(threadIdx.x);
    copy_16_bytes(shared_address(&shared.header), product.weights, threadIdx.x == 0, false);
    copy_16_bytes(shared_address(shared.biases + threadIdx.x), product.weights + kHeaderBytes + row * sizeof(float),
                  true, !product.has_bias);
    if constexpr (C::kRowMultipliers) {
      const std::byte* const scales = product.weights + row_scales_offset(product.rows, product.has_bias);
      copy_16_bytes(shared_address(shared.row_scales + threadIdx.x), scales + row * sizeof(float), true, false);
    }
  }

  const bool streams_weights = warp == kThreads / 32 - 1;
  if (!streams_weights) cuda::wait_for_previous_kernel();
  if (warp < kWarps) {
    multiply<C>(params, part, shared, warp / 4);
    return add_and_store<C>(params, part, shared);
  }
  streams_weights ? stream_weights<C>(params, part, shared) : gather_tokens<C>(params, part, shared);
  if (params.ctas() == 1) return;
  __syncwarp();
  cluster_arrive();
  cluster_wait();
}

const char* refuse_groups(const Problem& problem, const Device& /*device*/) {
  return problem.op == Op::kGemm ? nullptr : "takes no groups";
}

template <Format kFormat, DType kType>
struct Entry {
  using C = Config<kFormat, kType>;

  static LaunchCode launch(const cuda::GemmChain& work, const Problem& problem, const Device& device, void* stream) {
    const int ctas = skinny_split(problem, device).ctas;
    Params params{.phase = plan_phase(kSkinny, work.products[0], kFormat),
                  .token_tiles = work.schedule.tile_count(),
                  .tile_slots = work.schedule.dense_tile_slots,
                  .ctas_log2 = std::countr_zero(static_cast<unsigned>(ctas))};
    params.phase.vector_stores = work.products[0].takes_stores_of(8);  // A thread stores four rows, not its pair.
    params.cta_chunks = ceil_div(params.phase.chunks, ctas);
    const cuda::Grid grid{int64_t{params.token_tiles} * params.phase.tasks * ctas, kThreads, kSmemBytes,
                          ctas > 1 ? ctas : 0};
    return cuda::launch_chained(skinny_product<C>, grid, device, stream, params);
  }

  static LaunchCode prepare() { return cuda::reserve_shared_memory(skinny_product<C>, kSmemBytes); }
  static double estimate(const Problem& problem, const Device& device) { return skinny_split(problem, device).us; }

  static constexpr cuda::GemmBackend kBackend{packing_for(kFormat), kMaxSlots, launch, prepare};

  static Kernel describe(std::string_view name) {
    // Not FP8: on a narrow matrix its estimates would take every batch size off the FP8 tensor cores.
    const Needs needs{
        .formats = {kFormat},
        .dtypes = {kType},
        .features = {Feature::kWgmma, Feature::kBulkCopy, Feature::kClusters, Feature::kDependentLaunch},
        .smem_bytes = kSmemBytes,
        .input_quant = {InputQuant::kAsGiven, InputQuant::kNvfp4, InputQuant::kMxfp4, InputQuant::kMxfp8}};
    return cuda::describe<kBackend, false>(
        {.name = name, .needs = needs, .bits_depend_on_batch = true, .refuse = refuse_groups, .estimate_us = estimate});
  }
};

}  // namespace
}  // namespace blockscale::sm90::skinny

namespace blockscale::sm90 {

std::span<const Kernel> skinny_kernels() {
  using skinny::Entry;
  static const std::array kKernels{Entry<Format::kMxfp4, DType::kBf16>::describe("sm90_mxfp4_bf16_skinny"),
                                   Entry<Format::kMxfp4, DType::kF16>::describe("sm90_mxfp4_f16_skinny"),
                                   Entry<Format::kNvfp4, DType::kBf16>::describe("sm90_nvfp4_bf16_skinny"),
                                   Entry<Format::kNvfp4, DType::kF16>::describe("sm90_nvfp4_f16_skinny"),
                                   Entry<Format::kMxfp8E4m3, DType::kBf16>::describe("sm90_mxfp8_bf16_skinny"),
                                   Entry<Format::kMxfp8E4m3, DType::kF16>::describe("sm90_mxfp8_f16_skinny"),
                                   Entry<Format::kFp8, DType::kBf16>::describe("sm90_fp8_bf16_skinny"),
                                   Entry<Format::kFp8, DType::kF16>::describe("sm90_fp8_f16_skinny")};
  return kKernels;
}

}  // namespace blockscale::sm90
