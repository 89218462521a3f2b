// A whole MoE layer for a few tokens in one launch: routing, both products and the weighted sum.
//
// Here latency is all that stands between the layer and DRAM's rate. So tasks are small (a warp takes 16 rows by a few
// chunks), weights go straight to registers, and several blocks share an SM, so that some load while others multiply.
// A block requests its down weights before it waits for their input: DRAM does not idle between the products.
//
// Values pass between blocks as their own flags. The workspace is first filled with a word that no result can be, and
// a reader polls until that word is gone. The launch is cooperative, so every block that is waited for is running.
#include <cooperative_groups.h>

#include <algorithm>
#include <bit>

#include "kernels/cuda/band_decode.cuh"
#include "kernels/cuda/dispatch.cuh"
#include "kernels/cuda/driver.h"
#include "kernels/cuda/epilogue.cuh"
#include "kernels/cuda/launch.cuh"
#include "kernels/cuda/mma.cuh"
#include "kernels/sm90/planner.h"
#include "kernels/sm90/ptx.cuh"
#include "kernels/sm90/visits.cuh"

namespace blockscale::sm90::few {
namespace {

constexpr int kWarps = 8;  // That multiply. One more comes first: it plans, and runs the grid's barrier.
constexpr int kThreads = 32 * (1 + kWarps);
constexpr int kBlocksPerSm = 3;
constexpr int kBatchChunks = 6;  // In a warp's registers at once: up to about 75 KB in flight per SM.
constexpr int kSlabRows = 16;
constexpr int kColumnBytes = kBatchChunks * kTokenChunkBytes + 16;  // The 16 keeps ldmatrix free of bank conflicts.

// Two NaNs with the sign set. Conversions give only the canonical NaN, whose sign is clear.
constexpr uint32_t kUnwritten = 0xFFFFFFFF;

// Each warp's columns of input follow it. Alternate tasks take alternate halves, so one barrier a task serves.
struct alignas(16) Shared {
  float sums[2][kWarps][kMaxColumns][kSlabRows];
  float4 row_terms[kWarps][5];  // The header, then the slab's biases.
  uint32_t next_task[2];
  Routing routing;
};

__device__ __forceinline__ void count_try([[maybe_unused]] int& tries) {
#ifdef BLOCKSCALE_BOUNDED_WAITS
  if (++tries > 1 << 24) __trap();
#endif
}

// A warp's part of a task. A task is as many slabs of a visit's rows as the block has sets of k_ways warps.
struct Part {
  const Visit* visit;
  const std::byte* group;
  const std::byte* band;
  uint32_t slab;
  int first_chunk;
  int end_chunk;  // 0 past the last row.
};

__device__ __forceinline__ Part part_of(const Phase& phase, const Routing& routing, uint32_t task, int warp) {
  uint32_t index = __umulhi(2 * task, phase.tasks_inverse);
  if (index * phase.tasks > task) --index;
  const Visit& visit = routing.visits[index];
  const uint32_t slab = ((task - index * phase.tasks) * kWarps + warp) >> phase.k_ways_log2;
  const int first_chunk = (warp & ((1 << phase.k_ways_log2) - 1)) * phase.warp_chunks;
  const std::byte* const group =
      phase.product.weights + static_cast<uint32_t>(uniform(visit.expert)) * phase.product.group_bytes;
  return {.visit = &visit,
          .group = group,
          .band = group + phase.bands_offset + uint64_t{slab / 4} * static_cast<uint32_t>(phase.band_bytes),
          .slab = slab,
          .first_chunk = first_chunk,
          .end_chunk = slab * kSlabRows < static_cast<uint32_t>(phase.product.rows)
                           ? min(first_chunk + phase.warp_chunks, phase.chunks)
                           : 0};
}

// Asks L2 for a part's first batch. A band's four slabs each ask for a quarter of their chunks' bytes.
template <Format kFormat>
__device__ __forceinline__ void prefetch(const Part& part) {
  const int bytes = min(part.end_chunk - part.first_chunk, kBatchChunks) * (chunk_bytes(kFormat) / 4);
  if (bytes > 0 && elect_one()) {
    prefetch_bulk(part.band + part.first_chunk * chunk_bytes(kFormat) + part.slab % 4 * bytes, bytes,
                  cache_policy(true));
  }
}

// One warp's state from task to task.
template <Format kFormat, DType kType>
class Worker {
 public:
  __device__ Worker(const Params& params, Shared& shared, int warp) : params_(params), shared_(shared), warp_(warp) {}

  // Returns the block's next task.
  template <bool kGated>
  __device__ __forceinline__ uint32_t run(uint32_t task) {
    const Phase& phase = kGated ? params_.gate_up : params_.down;
    const cuda::Product& product = phase.product;
    const Part part = part_of(phase, shared_.routing, task, warp_);
    const Visit& visit = *part.visit;
    const uint32_t slab = part.slab;
    const int columns = uniform(visit.columns);
    const bool finishes = part.first_chunk == 0 && part.end_chunk != 0;
    const int pair = static_cast<int>(slab % 4 * 8 + lane() / 4);

    float sums[4] = {};
    uint32_t ticket = 0;
#pragma unroll 1
    for (int chunk = part.first_chunk; chunk < part.end_chunk; chunk += kBatchChunks) {
      // The ticket is taken late, so that a long task does not hold back the one after it.
      const auto meanwhile = [&] {
        if (!finishes || chunk + kBatchChunks < part.end_chunk) return;
        take_ticket_if(threadIdx.x == 32, params_.tickets, ticket);
        const uint32_t offset = lane() == 0 ? 0 : kHeaderBytes + 4 * kSlabRows * slab + 16 * (lane() - 1);
        copy_16_bytes(shared_address(shared_.row_terms[warp_]) + 16 * lane(), part.group + offset,
                      lane() < (product.has_bias ? 5 : 1), false);
      };
      cuda::with_constant<1, kBatchChunks>(part.end_chunk - chunk, [&](auto chunks) {
        multiply<kGated, chunks()>(product, visit, columns, part.band + chunk * chunk_bytes(kFormat), pair,
                                   chunk * kChunkK, sums, meanwhile);
      });
    }

    float* const partial = &shared_.sums[half_][warp_][lane() % 4 * 2][lane() / 4 * 2];
    *reinterpret_cast<float2*>(partial) = {sums[0], sums[2]};
    *reinterpret_cast<float2*>(partial + kSlabRows) = {sums[1], sums[3]};
    if (threadIdx.x == 32) shared_.next_task[half_] = gridDim.x + ticket;
    wait_for_copies();
    named_barrier_sync(1, 32 * kWarps);
    const uint32_t next_task = uniform(static_cast<int>(shared_.next_task[half_]));
    if (finishes) finish<kGated>(phase, visit, columns, slab);
    half_ ^= 1;
    return next_task;
  }

 private:
  static __device__ uint32_t lane() { return threadIdx.x % 32; }

  template <bool kGated, int kChunks, class Meanwhile>
  __device__ __forceinline__ void multiply(const cuda::Product& product, const Visit& visit, int columns,
                                           const std::byte* from, int pair, int first_k, float (&sums)[4],
                                           Meanwhile meanwhile) {
    using Packed = PackedChunk<kFormat, kType, 1>;
    Packed packed[kChunks];
    const std::byte* const codes = from + codes_offset(pair, static_cast<int>(lane() % 4));
    const std::byte* const scales = from + scales_offset(kFormat, pair);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      load_streaming<kChunkSteps>(packed[i].codes[0], codes + i * chunk_bytes(kFormat), policy_);
      load_streaming<Packed::kScaleWords>(packed[i].scales, scales + i * chunk_bytes(kFormat), policy_);
    }
    __syncwarp();  // The last batch's input has been read; and ptxas keeps the loads ahead of the waits.
    std::byte* const inputs = reinterpret_cast<std::byte*>(&shared_ + 1) + warp_ * params_.columns * kColumnBytes;
    if constexpr (kGated) {
      request_tokens<kChunks>(product, visit, columns, first_k, shared_address(inputs));
      meanwhile();
      wait_for_copies();
    } else {
      meanwhile();
      receive_activations<kChunks>(product, visit, columns, first_k, inputs);
    }
    __syncwarp();

    const uint32_t operands = shared_address(inputs) + min(lane() % 8, columns - 1) * kColumnBytes + lane() / 8 * 16;
#pragma unroll
    for (int step = 0; step < kChunks * kChunkSteps; step += 2) {
      const uint4 b = load_matrices(operands + step * 32);
      Fragment a;
      packed[step / kChunkSteps].decode(0, step % kChunkSteps, a);
      cuda::mma_16x8x16<kType>(sums, a, {b.x, b.y});
      packed[step / kChunkSteps].decode(0, step % kChunkSteps + 1, a);
      cuda::mma_16x8x16<kType>(sums, a, {b.z, b.w});
    }
  }

  // Puts kChunks of the visit's tokens in shared memory. K's tail becomes zeros.
  template <int kChunks>
  static __device__ __forceinline__ void request_tokens(const cuda::Product& product, const Visit& visit, int columns,
                                                        int first_k, uint32_t to) {
    const int k = first_k + 8 * static_cast<int>(lane());
#pragma unroll 1
    for (int column = 0; column < columns; ++column, to += kColumnBytes) {
      const std::byte* const from = product.input + visit.tokens[column] * product.input_stride_bytes + 2 * k;
#pragma unroll
      for (int vector = 0; vector < kChunks * 8; vector += 32) {
        copy_16_bytes(to + 16 * (vector + lane()), from + 16 * vector, vector + lane() < kChunks * 8,
                      k + 8 * vector >= product.k);
      }
    }
  }

  // Likewise for the activations, which other blocks may still be computing.
  template <int kChunks>
  static __device__ __forceinline__ void receive_activations(const cuda::Product& product, const Visit& visit,
                                                             int columns, int first_k, std::byte* to) {
    constexpr int kRounds = ceil_div(kChunks * 8, 32);
    const int k = first_k + 8 * static_cast<int>(lane());
#pragma unroll 1
    for (int column = 0; column < columns; ++column, to += kColumnBytes) {
      const auto* const from =
          reinterpret_cast<const uint4*>(product.input + 2 * (visit.slots[column] * product.k + k));
      const auto in_batch = [](int round) { return 32 * round + lane() < kChunks * 8; };
      uint4 vectors[kRounds];
      uint32_t largest = 0;
      int tries = 0;
      do {
#pragma unroll
        for (int round = 0; round < kRounds; ++round) {
          vectors[round] = in_batch(round) && k + 256 * round < product.k ? load_relaxed(from + 32 * round) : uint4{};
        }
        largest = 0;
#pragma unroll
        for (const uint4& words : vectors) largest = max(largest, max(max(words.x, words.y), max(words.z, words.w)));
        count_try(tries);
      } while (__any_sync(~0U, largest == kUnwritten));
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        if (in_batch(round)) reinterpret_cast<uint4*>(to)[32 * round + lane()] = vectors[round];
      }
    }
  }

  // Adds the slab's parts in a fixed order. Each lane finishes four rows of one column.
  template <bool kGated>
  __device__ __forceinline__ void finish(const Phase& phase, const Visit& visit, int columns, uint32_t slab) const {
    const cuda::Product& product = phase.product;
    float4 total{};
#pragma unroll 2
    for (int part = 0; part < 1 << phase.k_ways_log2; ++part) {
      const float4 partial = reinterpret_cast<const float4*>(shared_.sums[half_][warp_ + part])[lane()];
      total = {total.x + partial.x, total.y + partial.y, total.z + partial.z, total.w + partial.w};
    }
    const float4 header = shared_.row_terms[warp_][0];
    const float4 biases = product.has_bias ? shared_.row_terms[warp_][1 + lane() % 4] : float4{};
    total = {total.x * header.x + biases.x, total.y * header.y + biases.y, total.z * header.x + biases.z,
             total.w * header.y + biases.w};
    const bool live = static_cast<int>(lane() / 4) < columns;
    const uint32_t quad = visit.slots[live ? lane() / 4 : 0] * (product.rows / 4) + 4 * slab + lane() % 4;
    auto* const output = reinterpret_cast<uint32_t*>(product.output);
    if constexpr (kGated) {
      store_relaxed_if(live, output + quad,
                       cuda::pack_pair<kType>(cuda::apply_swiglu(params_.swiglu, total.x, total.y),
                                              cuda::apply_swiglu(params_.swiglu, total.z, total.w)));
    } else {
      store_relaxed_if(live, output + 2 * quad, cuda::pack_pair<kType>(total.x, total.y));
      store_relaxed_if(live, output + 2 * quad + 1, cuda::pack_pair<kType>(total.z, total.w));
    }
  }

  const Params& params_;
  Shared& shared_;
  int warp_;
  uint64_t policy_ = cache_policy(true);
  int half_ = 0;
};

// Two columns of a token's output: the sum in the order of its ids.
template <DType kType>
__device__ __forceinline__ void sum_slots(const Params& params, const Routing& routing, int token, int word) {
  constexpr int kInFlight = 8;
  const cuda::Product& down = params.down.product;
  const int end_slot = (token + 1) * params.slots_per_token;
  float2 sum{};
  for (int first = token * params.slots_per_token; first < end_slot; first += kInFlight) {
    const auto* const from = reinterpret_cast<const uint32_t*>(down.output) + first * (down.rows / 2) + word;
    const uint32_t live = routing.live_slots >> first & ((1U << min(end_slot - first, kInFlight)) - 1);
    uint32_t words[kInFlight];
    uint32_t largest = 0;
    int tries = 0;
    do {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        words[i] = (live >> i & 1) != 0 ? load_relaxed(from + i * (down.rows / 2)) : 0;
      largest = 0;
#pragma unroll
      for (const uint32_t pair : words) largest = max(largest, pair);
      count_try(tries);
    } while (largest == kUnwritten);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const float weight = (live >> i & 1) != 0 ? routing.slot_weights[first + i] : 0;
      const float2 values = cuda::unpack_pair<kType>(words[i]);
      sum = {sum.x + weight * values.x, sum.y + weight * values.y};
    }
  }
  reinterpret_cast<uint32_t*>(params.output + token * params.output_stride_bytes)[word] =
      cuda::pack_pair<kType>(sum.x, sum.y);
}

template <Format kFormat, DType kType>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) few_tokens(const __grid_constant__ Params params) {
  extern __shared__ __align__(16) std::byte dynamic_shared[];
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  const int warp = uniform(static_cast<int>(threadIdx.x / 32)) - 1;
  const auto blocks = static_cast<int>(gridDim.x);
  const auto block = static_cast<int>(blockIdx.x);
  const auto lane = static_cast<int>(threadIdx.x % 32);
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  if (warp < 0) {
    plan_visits(params, shared.routing);
  } else {
    auto* const workspace = reinterpret_cast<uint4*>(params.gate_up.product.output);
#pragma unroll 1
    for (int i = (warp * blocks + block) * 32 + lane; i < params.workspace_vectors; i += blocks * 32 * kWarps) {
      workspace[i] = {kUnwritten, kUnwritten, kUnwritten, kUnwritten};
    }
    if (block == 0 && threadIdx.x == 32) *params.tickets = 0;
  }
  const cooperative_groups::grid_group grid = cooperative_groups::this_grid();
  auto arrival = grid.barrier_arrive();
  const uint32_t visits = uniform(shared.routing.visit_count);
  const uint32_t gate_up_tasks = visits * params.gate_up.tasks;
  const uint32_t tasks = gate_up_tasks + visits * params.down.tasks;
  uint32_t task = blockIdx.x;
  if (warp >= 0 && task < tasks) {  // DRAM works while the barrier completes.
    prefetch<kFormat>(task < gate_up_tasks ? part_of(params.gate_up, shared.routing, task, warp)
                                           : part_of(params.down, shared.routing, task - gate_up_tasks, warp));
  }
  grid.barrier_wait(std::move(arrival));  // NOLINT(performance-move-const-arg): it takes an rvalue.
  if (warp < 0) return;

  __syncwarp();
  Worker<kFormat, kType> worker(params, shared, warp);
  while (task < gate_up_tasks) task = worker.template run<true>(task);
  while (task < tasks) task = worker.template run<false>(task - gate_up_tasks);

  const int row_words = params.down.product.rows / 2;
  for (int i = (warp * blocks + block) * 32 + lane; i < params.tokens * row_words; i += blocks * 32 * kWarps) {
    sum_slots<kType>(params, shared.routing, i / row_words, i % row_words);
  }
}

Phase phase_of(const GroupShape& shape, const std::byte* weights, const void* input, int64_t input_stride,
               void* output) {
  Phase phase{.product = cuda::product_of(kPacking, shape, weights, input, input_stride, output,
                                          shape.gated ? shape.rows / 2 : shape.rows),
              .bands_offset = static_cast<int32_t>(bands_offset(shape.rows, shape.has_bias)),
              .band_bytes = static_cast<int32_t>(band_bytes(shape.format, shape.k)),
              .chunks = static_cast<int32_t>(ceil_div(shape.k, kChunkK))};
  while (1 << phase.k_ways_log2 < kWarps && phase.chunks > kBatchChunks << phase.k_ways_log2) ++phase.k_ways_log2;
  phase.warp_chunks = ceil_div(phase.chunks, 1 << phase.k_ways_log2);
  phase.tasks = ceil_div(phase.product.rows / kSlabRows, kWarps >> phase.k_ways_log2);
  phase.tasks_inverse = ceil_div(1U << 31, phase.tasks);
  return phase;
}

constexpr int64_t smem_bytes(int columns) { return int64_t{sizeof(Shared)} + int64_t{kWarps} * columns * kColumnBytes; }

// More tokens than this go in several launches.
Problem one_launch(Problem problem) {
  problem.m = std::min(problem.m, kMaxSlots / problem.slots_per_token());
  return problem;
}

// Each slot's activations, then each slot's output.
int64_t exchanged_bytes(const Problem& problem) {
  return problem.m * problem.slots_per_token() * (problem.n + problem.k) * 2;
}

template <Format kFormat, DType kType>
LaunchCode launch(const Problem& problem, const Device& device, const MoeCall& call) {
  for (Problem rest = problem; rest.m > 0; rest.m -= one_launch(rest).m) {
    const Problem part = one_launch(rest);
    const int64_t first = problem.m - rest.m;
    const void* const input = static_cast<const uint16_t*>(call.input) + first * call.input_stride;
    std::byte* const slot_outputs = call.workspace + part.m * part.slots_per_token() * part.n * 2;
    const Params params{
        .gate_up = phase_of(part.gate_up_shape(), call.gate_up, input, call.input_stride, call.workspace),
        .down = phase_of(part.down_shape(), call.down, call.workspace, part.n, slot_outputs),
        .swiglu = call.swiglu,
        .ids = static_cast<const std::byte*>(call.topk_ids) + first * part.top_k * dtype_bytes(call.ids_dtype),
        .ids_dtype = call.ids_dtype,
        .weights = call.topk_weights + first * part.top_k,
        .output = static_cast<std::byte*>(call.output) + first * call.output_stride * 2,
        .output_stride_bytes = call.output_stride * 2,
        .tickets = reinterpret_cast<uint32_t*>(call.workspace + exchanged_bytes(part)),
        .workspace_vectors = static_cast<int32_t>(exchanged_bytes(part) / 16),
        .tokens = static_cast<int32_t>(part.m),
        .top_k = static_cast<int32_t>(part.top_k),
        .slots_per_token = static_cast<int32_t>(part.slots_per_token()),
        .experts = static_cast<int32_t>(part.groups),
        .columns = std::min(static_cast<int32_t>(std::bit_ceil(static_cast<uint32_t>(part.m))), kMaxColumns)};
    const cuda::Grid grid{int64_t{device.cores} * kBlocksPerSm, kThreads, smem_bytes(params.columns), true};
    if (const LaunchCode code = cuda::launch_chained(few_tokens<kFormat, kType>, grid, device, call.stream, params))
      return code;
  }
  return cudaSuccess;
}

const char* refuse(const Problem& problem, const Device&) {
  return problem.slots_per_token() > kMaxSlots ? "takes at most 32 experts per token, shared ones included" : nullptr;
}

double estimate(const Problem& problem, const Device& device) {
  const Problem part = one_launch(problem);
  return static_cast<double>(ceil_div(problem.m, part.m)) * few_tokens_estimate_us(part, device);
}

template <Format kFormat, DType kType>
Kernel describe(std::string_view name) {
  return {.name = name,
          .needs = {.formats = {kFormat},
                    .dtypes = {kType},
                    .features = {Feature::kMmaSync, Feature::kDependentLaunch},
                    .smem_bytes = smem_bytes(kMaxColumns),
                    .alignment_bytes = 16},
          .packing = &kPacking,
          .bits_depend_on_batch = true,
          .refuse = refuse,
          .workspace_bytes = [](const Problem& problem,
                                const Device&) { return exchanged_bytes(one_launch(problem)) + 16; },
          .estimate_us = estimate,
          .prepare = [] { return cuda::reserve_shared_memory(few_tokens<kFormat, kType>, smem_bytes(kMaxColumns)); },
          .moe = launch<kFormat, kType>};
}

}  // namespace
}  // namespace blockscale::sm90::few

namespace blockscale::sm90 {

std::span<const Kernel> few_tokens_kernels() {
  static const std::array kKernels{few::describe<Format::kMxfp4, DType::kBf16>("sm90_mxfp4_bf16_few"),
                                   few::describe<Format::kMxfp4, DType::kF16>("sm90_mxfp4_f16_few"),
                                   few::describe<Format::kNvfp4, DType::kBf16>("sm90_nvfp4_bf16_few"),
                                   few::describe<Format::kNvfp4, DType::kF16>("sm90_nvfp4_f16_few")};
  return kKernels;
}

}  // namespace blockscale::sm90
