// An MoE layer for a few tokens, where latency is all that stands between the layer and DRAM's rate.
//
// A cluster takes 64 of an expert's intermediate values: the two gate/up bands that make them, or one band if there
// is no gate, and the one chunk of every down band that uses them. So no CTA waits for one outside its cluster, and
// each warp streams its chunks of both products without a pause. A second kernel adds up the clusters' partial outputs
// (few_sum.cuh).
#include <algorithm>
#include <bit>

#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/moe/few_sum.cuh"
#include "kernels/cuda/weights/band_decode.cuh"
#include "kernels/sm90/planner.h"
#include "kernels/sm90/ptx.cuh"

namespace blockscale::sm90::few {
namespace {

using namespace cuda::few;
using cuda::few::Params;  // The persistent kernel has one of its own.

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kMostClusterCtas = 8;
constexpr int kColumnBytes = kTokenChunkBytes + 16;  // The 16 keeps ldmatrix free of bank conflicts.
constexpr int64_t kMostPartialBytes = 24 << 20;      // One launch's partial outputs should stay in L2.

// After this struct comes an inbox, [CTA][column][row], for both bands' accumulators from the cluster's CTAs. Each
// warp's stage follows that.
struct alignas(128) Shared {
  float acc[kWarps][kMaxColumns][kBandRows];
  std::byte hidden[kMaxColumns][kColumnBytes];
  float2 biases[kChunkK];  // Each pair belongs to a gate and its up.
  Header gate_up;
  Header down;
  uint64_t acc_arrived;
  uint64_t stage_full[kWarps];
};

// Routing borrows the start of Shared. Its choices lie in `hidden`, which is first written after a barrier.
static_assert(offsetof(RoutingScratch, choices) == offsetof(Shared, hidden) &&
              sizeof(RoutingScratch) <= offsetof(Shared, biases));

constexpr int inbox_bytes(int ctas, int columns) { return ctas * columns * 2 * kBandRows * int{sizeof(float)}; }
constexpr int stage_bytes(Format format, int columns) { return chunk_bytes(format) + columns * kColumnBytes; }
constexpr int smem_bytes(Format format, int ctas, int columns) {
  return int{sizeof(Shared)} + inbox_bytes(ctas, columns) + kWarps * stage_bytes(format, columns);
}

__device__ __forceinline__ int lane() { return static_cast<int>(threadIdx.x % 32); }

// A warp's chunks, in the order of use. With two gate/up bands, even warps take the first, and odd ones the second.
template <int kBands>
struct WarpWork {
  __device__ WarpWork(const Params& params, int of_slice, int warp)
      : warps(kWarps << params.cluster_ctas_log2), first(warp), n_slice(of_slice) {
    static_assert(kWarps == 1 << 3);
    const int warps_log2 = 3 + params.cluster_ctas_log2;
    const bool has_band = gate_up_band() < params.gate_up.bands;
    gate_up_chunks =
        has_band ? (params.gate_up.chunks - warp / kBands + warps / kBands - 1) >> (warps_log2 - kBands / 2) : 0;
    chunks = gate_up_chunks + ((params.down.bands - warp + warps - 1) >> warps_log2);
  }

  __device__ int gate_up_band() const { return kBands * n_slice + first % kBands; }
  __device__ int k_chunk(int index) const { return first / kBands + index * (warps / kBands); }
  __device__ int down_band(int index) const { return first + (index - gate_up_chunks) * warps; }

  int warps;  // The cluster has this many.
  int first;
  int n_slice;
  int gate_up_chunks;
  int chunks;
};

// acc[p][i] and acc[p][2 + i] are the rows of the thread's pair p, for column 2t + i.
using Accumulators = float[4][4];

// Four adjacent rows, from 32 * half + lane / 4 * 4 on.
__device__ __forceinline__ float4 rows_of(const Accumulators& acc, int half, int i) {
  return {acc[2 * half][i], acc[2 * half][2 + i], acc[2 * half + 1][i], acc[2 * half + 1][2 + i]};
}

// An MMA's B operands for a chunk. Columns past the last repeat it.
struct Columns {
  __device__ void load(uint32_t from, int columns) {
    from += min(lane() % 8, columns - 1) * kColumnBytes + lane() / 8 * 16;
    words[0] = load_matrices(from);
    words[1] = load_matrices(from + 64);
  }
  __device__ uint2 step(int index) const {
    const uint4& two = words[index / 2];
    return index % 2 == 0 ? uint2{two.x, two.y} : uint2{two.z, two.w};
  }

  uint4 words[2];
};

// A warp has one chunk in registers and the next in flight. More in flight measures slower.
template <Format kFormat, DType kType, int kBands>
class WeightLoader {
 public:
  // `token` is that of the column that this lane copies.
  __device__ WeightLoader(const Params& params, const WarpWork<kBands>& work, const ExpertPass& pass, int token,
                          uint32_t stage, uint32_t full)
      : params_(params),
        work_(work),
        columns_(pass.columns),
        stage_(stage),
        full_(full),
        gate_up_(first_band(params.gate_up, pass.expert) + int64_t{work.gate_up_band()} * params.gate_up.band_bytes),
        down_(first_band(params.down, pass.expert) + work.n_slice * kChunkBytes),
        token_(params.input + token * params.input_stride_bytes) {
    request<true>(0);
  }

  template <bool kFirstProduct>
  __device__ __forceinline__ void multiply(int index, Columns& columns, Accumulators& acc) const {
    if (kFirstProduct) wait_for_copies();
    barrier_wait(full_, index % 2);
    __syncwarp();
    PackedChunk<kFormat, kType, 2> packed[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) packed[half].load(stage_, 16 * half + lane() / 4 * 2);
    if (kFirstProduct) columns.load(stage_ + kChunkBytes, columns_);
    fence_async_proxy();  // Or the refill could overtake these loads.
    __syncwarp();
    request<kFirstProduct>(index + 1);
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        Fragment weights;
        packed[pair / 2].decode(pair % 2, step, weights);
        cuda::mma_16x8x16<kType>(acc[pair], weights, columns.step(step));
      }
    }
  }

 private:
  static constexpr int kChunkBytes = chunk_bytes(kFormat);

  __device__ static const std::byte* first_band(const Matrices& matrices, int expert) {
    return matrices.weights + expert * matrices.group_bytes + matrices.bands_offset;
  }

  // Eight lanes copy a column. K's tail becomes zeros.
  template <bool kMayBeFirst>
  __device__ __forceinline__ void request(int index) const {
    if (index >= work_.chunks) return;
    const bool first = kMayBeFirst && index < work_.gate_up_chunks;
    const std::byte* const from = first ? gate_up_ + work_.k_chunk(index) * kChunkBytes
                                        : down_ + int64_t{work_.down_band(index)} * params_.down.band_bytes;
    if (elect_one()) {
      barrier_arrive_expecting(full_, kChunkBytes);
      copy_bulk(stage_, from, kChunkBytes, full_, cache_policy(true));
    }
    if (!first) return;
    const int k = work_.k_chunk(index) * kChunkK + lane() % 8 * 8;
    copy_16_bytes(stage_ + kChunkBytes + lane() / 8 * kColumnBytes + lane() % 8 * 16, token_ + 2 * k,
                  lane() / 8 < columns_, k >= params_.hidden);
  }

  const Params& params_;
  const WarpWork<kBands>& work_;
  int columns_;
  uint32_t stage_;
  uint32_t full_;
  const std::byte* gate_up_;
  const std::byte* down_;
  const std::byte* token_;
};

// What the two epilogues need. A warp copies the biases, and two threads of another the headers.
template <int kBands>
__device__ __forceinline__ void request_epilogue_operands(const Params& params, Shared& shared, int expert, int n_slice,
                                                          int warp) {
  const std::byte* const gate_up = params.gate_up.weights + expert * params.gate_up.group_bytes;
  if (warp == kWarps - 1) {
    const int row = kBands * n_slice * kBandRows + 4 * lane();
    copy_16_bytes(shared_address(shared.biases + 2 * lane()), gate_up + kHeaderBytes + row * sizeof(float), true,
                  !params.has_bias || row >= kBands * params.intermediate);
  } else if (warp == kWarps - 2) {
    copy_16_bytes(shared_address(&shared.gate_up), gate_up, lane() == 0, false);
    copy_16_bytes(shared_address(&shared.down), params.down.weights + expert * params.down.group_bytes, lane() == 0,
                  false);
  }
}

template <int kBands>
__device__ __forceinline__ float hidden_value(const Params& params, const Shared& shared, float2 sums, int value,
                                              float input_weight) {
  const KernelActivation& activation = params.activation;
  const auto& multipliers = shared.gate_up.multipliers;
  if constexpr (kBands == 1) {
    const float bias = reinterpret_cast<const float*>(shared.biases)[value];
    return cuda::apply_ungated(activation, (sums.x + sums.y) * multipliers[value % 2] + bias);
  } else {
    const float gate = sums.x * multipliers[0] + shared.biases[value].x;
    const float up = sums.y * multipliers[1] + shared.biases[value].y;
    return activation.is_sigmoid_gate() ? cuda::apply_sigmoid_gate(activation, gate, up)
                                        : cuda::apply_any_gate(activation, input_weight * gate, input_weight * up);
  }
}

// Adds the cluster's accumulators in a fixed order. Every CTA makes all the activations, a thread for each.
template <DType kType, int kBands>
__device__ __forceinline__ void activate(const Params& params, Shared& shared, const Accumulators& acc,
                                         const ExpertPass& pass, float lane_weight, int n_slice) {
  const int columns = pass.columns;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const int column = lane() % 4 * 2 + index % 2;
    if (column < columns) {
      *reinterpret_cast<float4*>(&shared.acc[threadIdx.x / 32][column][index / 2 * 32 + lane() / 4 * 4]) =
          rows_of(acc, index / 2, index % 2);
    }
  }
  wait_for_copies();
  __syncthreads();
  const auto column = static_cast<int>(threadIdx.x / kChunkK);
  const auto value = static_cast<int>(threadIdx.x % kChunkK);
  if (column < columns) {
    float2 pair{};
#pragma unroll
    for (int warp = 0; warp < kWarps; warp += 2) {
      // Without a gate, the pair is the even and the odd warps' share of one value.
      const float2 part = kBands == 2 ? reinterpret_cast<const float2*>(shared.acc[warp + value / 32][column])[lane()]
                                      : float2{shared.acc[warp][column][value], shared.acc[warp + 1][column][value]};
      pair = {pair.x + part.x, pair.y + part.y};
    }
    if (const int ctas = 1 << params.cluster_ctas_log2; ctas > 1) {
      const float2* const inbox = reinterpret_cast<const float2*>(&shared + 1) + threadIdx.x;
      const uint32_t own = shared_address(inbox + (blockIdx.x & (ctas - 1)) * columns * kChunkK);
      const uint32_t arrived = shared_address(&shared.acc_arrived);
      for (int cta = 0; cta < ctas; ++cta) {
        send_float(in_cta(own, cta), pair.x, in_cta(arrived, cta));
        send_float(in_cta(own, cta) + 4, pair.y, in_cta(arrived, cta));
      }
      barrier_wait(arrived, 0);
      pair = {};
      for (int cta = 0; cta < ctas; ++cta) {
        const float2 part = inbox[cta * columns * kChunkK];
        pair = {pair.x + part.x, pair.y + part.y};
      }
    }
    const float input_weight = weighs_input(params, pass.expert) ? __shfl_sync(~0U, lane_weight, pass.slot(column)) : 1;
    const float activated = hidden_value<kBands>(params, shared, pair, value, input_weight);
    reinterpret_cast<uint16_t*>(shared.hidden[column])[value] =
        n_slice * kChunkK + value < params.intermediate ? static_cast<uint16_t>(cuda::pack_pair<kType>(activated, 0))
                                                        : 0;
  }
  __syncthreads();
}

template <Format kFormat, DType kType, int kBands>
__global__ void __launch_bounds__(kThreads, few_ctas_per_sm(kFormat))
    few_tokens(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) std::byte dynamic_shared[];
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  const int ctas = 1 << params.cluster_ctas_log2;
  const auto cluster = static_cast<int>(blockIdx.x >> params.cluster_ctas_log2);
  const int slot = params.by_slices.quotient(cluster);
  const int n_slice = cluster - slot * params.down.chunks;
  const WarpWork<kBands> work(params, n_slice, static_cast<int>(blockIdx.x & (ctas - 1)) * kWarps + warp);
  const int token = params.by_slots_per_token.quotient(lane());
  if (threadIdx.x == 0) barrier_init(shared_address(&shared.acc_arrived), 1);
  if (lane() == 0) barrier_init(shared_address(&shared.stage_full[warp]), 1);
  publish_barriers();
  __syncthreads();
  cluster_arrive();

  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();
  auto& routing = *reinterpret_cast<RoutingScratch*>(dynamic_shared);
  if (params.route.logits != nullptr) route_tokens(params, 0, params.tokens, routing);
  const Choice choice = choice_of(params, routing, token, lane() - token * params.slots_per_token);
  const ExpertPass pass(params, choice, slot);
  if (pass.columns == 0) return;  // So does the whole cluster.
  const uint32_t stage =
      shared_address(&shared + 1) + inbox_bytes(ctas, params.columns) + warp * stage_bytes(kFormat, params.columns);
  const WeightLoader<kFormat, kType, kBands> loader(params, work, pass, __shfl_sync(~0U, token, pass.slot(lane() / 8)),
                                                    stage, shared_address(&shared.stage_full[warp]));
  request_epilogue_operands<kBands>(params, shared, pass.expert, n_slice, warp);
  if (threadIdx.x == 0) barrier_arrive_expecting(shared_address(&shared.acc_arrived), inbox_bytes(ctas, pass.columns));
  __syncwarp();
  cluster_wait();

  Columns columns{};
  int index = 0;
  {
    Accumulators acc{};
#pragma unroll 1
    for (; index < work.gate_up_chunks; ++index) loader.template multiply<true>(index, columns, acc);
    activate<kType, kBands>(params, shared, acc, pass, choice.weight, n_slice);
  }
  columns.load(shared_address(shared.hidden), pass.columns);
  int first_partials[2];
  float weights[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int own_slot = pass.slot(lane() % 4 * 2 + i);
    first_partials[i] = (own_slot * params.down.chunks + n_slice) * params.down.bands * kBandRows + lane() / 4 * 4;
    weights[i] = __shfl_sync(~0U, weighs_input(params, pass.expert) ? 1.0F : choice.weight, own_slot);
  }
#pragma unroll 1
  for (; index < work.chunks; ++index) {
    Accumulators acc{};
    loader.template multiply<false>(index, columns, acc);
    const auto [even, odd] = shared.down.multipliers;
#pragma unroll
    for (int part = 0; part < 4; ++part) {
      const int i = part % 2;
      const float4 y = rows_of(acc, part / 2, i);
      if (lane() % 4 * 2 + i >= pass.columns) continue;
      *reinterpret_cast<float4*>(params.partials + first_partials[i] + work.down_band(index) * kBandRows +
                                 part / 2 * 32) = {y.x * even * weights[i], y.y * odd * weights[i],
                                                   y.z * even * weights[i], y.w * odd * weights[i]};
    }
  }
}

Matrices matrices_of(const GroupShape& shape, const std::byte* weights) {
  return {.weights = weights,
          .group_bytes = kPacking.group_bytes(shape),
          .bands_offset = static_cast<int32_t>(bands_offset(shape.format, shape.rows, shape.has_bias)),
          .band_bytes = static_cast<int32_t>(band_bytes(shape.format, shape.k)),
          .bands = static_cast<int32_t>(ceil_div(shape.rows, kBandRows)),
          .chunks = static_cast<int32_t>(ceil_div(shape.k, kChunkK))};
}

int64_t token_clusters(const Problem& problem) { return problem.slots_per_token() * ceil_div(problem.n, kChunkK); }

int64_t token_partial_bytes(const Problem& problem) {
  return token_clusters(problem) * round_up(problem.k, kBandRows) * int64_t{sizeof(float)};
}

// More tokens than this go in several launches.
Problem one_launch(Problem problem) {
  problem.m =
      std::min({problem.m, kMaxSlots / problem.slots_per_token(), kMostPartialBytes / token_partial_bytes(problem)});
  return problem;
}

// Returns the largest cluster size at which every CTA starts at once. A cluster must fit within one group of SMs, which
// wastes some room.
int cluster_ctas(const Problem& problem, const Device& device) {
  const int64_t room =
      int64_t{device.cores} * few_ctas_per_sm(problem.format) * 15 / 16 / (problem.m * token_clusters(problem));
  return static_cast<int>(std::bit_floor(static_cast<uint32_t>(std::clamp<int64_t>(room, 1, kMostClusterCtas))));
}

// The final sum is cut into 4 to 32 parts, enough that a thread's loads are all in flight at once.
int sum_parts_log2(const Problem& problem) {
  return std::clamp<int>(
      static_cast<int>(std::bit_width(static_cast<uint64_t>(token_clusters(problem) - 1) / kSumsInFlight)), 2, 5);
}

template <Format kFormat, DType kType>
auto kernel_for(const Problem& problem) {
  return problem.gated ? few_tokens<kFormat, kType, 2> : few_tokens<kFormat, kType, 1>;
}

template <Format kFormat, DType kType>
LaunchCode launch(const Problem& problem, const Device& device, const MoeCall& call) {
  for (Problem rest = problem; rest.m > 0; rest.m -= one_launch(rest).m) {
    const Problem part = one_launch(rest);
    const int64_t first = problem.m - rest.m;
    const int ctas = cluster_ctas(part, device);
    const Params params{
        .gate_up = matrices_of(part.gate_up_shape(), call.gate_up),
        .down = matrices_of(part.down_shape(), call.down),
        .input = static_cast<const std::byte*>(call.input) + first * call.input_stride * 2,
        .input_stride_bytes = call.input_stride * 2,
        .output = static_cast<std::byte*>(call.output) + first * call.output_stride * 2,
        .output_stride_bytes = call.output_stride * 2,
        .partials = reinterpret_cast<float*>(call.workspace),
        .ids = static_cast<const std::byte*>(call.topk_ids) + first * part.top_k * dtype_bytes(call.ids_dtype),
        .weights = call.topk_weights + first * part.top_k,
        .shared_weights = call.shared_weights != nullptr ? call.shared_weights + first : nullptr,
        .ids_dtype = call.ids_dtype,
        .activation = call.activation,
        .hidden = static_cast<int32_t>(part.k),
        .intermediate = static_cast<int32_t>(part.n),
        .tokens = static_cast<int32_t>(part.m),
        .top_k = static_cast<int32_t>(part.top_k),
        .slots_per_token = static_cast<int32_t>(part.slots_per_token()),
        .experts = static_cast<int32_t>(part.groups),
        .columns = std::min(static_cast<int32_t>(std::bit_ceil(static_cast<uint32_t>(part.m))), kMaxColumns),
        .cluster_ctas_log2 = std::countr_zero(static_cast<unsigned>(ctas)),
        .by_slices = {1.0F / static_cast<float>(ceil_div(part.n, kChunkK))},
        .by_slots_per_token = {1.0F / static_cast<float>(part.slots_per_token())},
        .sum_parts_log2 = sum_parts_log2(part),
        .has_bias = part.has_bias,
        .adds_to_output = call.adds_to_output,
        .route = call.route};
    const cuda::Grid grid{part.m * token_clusters(part) * ctas, kThreads, smem_bytes(kFormat, ctas, params.columns),
                          ctas};
    if (const LaunchCode code =
            cuda::launch_chained(kernel_for<kFormat, kType>(problem), grid, device, call.stream, params))
      return code;
    const cuda::Grid sum_grid{part.m * ceil_div(part.k, sum_columns(params.sum_parts_log2)), kSumThreads};
    if (const LaunchCode code = cuda::launch_chained(sum_partials<kType>, sum_grid, device, call.stream, params))
      return code;
  }
  return cudaSuccess;
}

const char* refuse(const Problem& problem, const Device&) {
  if (problem.slots_per_token() > kMaxSlots) return "takes at most 32 experts per token, shared ones included";
  return token_partial_bytes(problem) > kMostPartialBytes ? "takes at most 1.2 billion weights per token" : nullptr;
}

bool routes(const Problem& problem, const Router& router) {
  return one_launch(problem).m == problem.m &&
         problem.m * cuda::routing::ranks_per_token(router, problem.groups) <= kMostRanks;
}

double estimate(const Problem& problem, const Device& device) {
  const Problem part = one_launch(problem);
  return static_cast<double>(ceil_div(problem.m, part.m)) * few_tokens_estimate_us(part, device);
}

template <Format kFormat, DType kType>
Kernel describe(std::string_view name) {
  constexpr int kMostSmemBytes = smem_bytes(kFormat, kMostClusterCtas, kMaxColumns);
  return {.name = name,
          .needs = {.formats = {kFormat},
                    .dtypes = {kType},
                    .features = {Feature::kMmaSync, Feature::kBulkCopy, Feature::kClusters, Feature::kDependentLaunch},
                    .smem_bytes = kMostSmemBytes,
                    .alignment_bytes = 16,
                    .functions = kEveryFunction},
          .packing = &kPacking,
          .bits_depend_on_batch = true,
          .refuse = refuse,
          .workspace_bytes = [](const Problem& problem,
                                const Device&) { return one_launch(problem).m * token_partial_bytes(problem); },
          .routes = routes,
          .estimate_us = estimate,
          .prepare =
              [](const Problem& problem) {
                if (const LaunchCode code = cuda::reserve_shared_memory(sum_partials<kType>, 0)) return code;
                return cuda::reserve_shared_memory(kernel_for<kFormat, kType>(problem), kMostSmemBytes);
              },
          .moe = launch<kFormat, kType>};
}

}  // namespace
}  // namespace blockscale::sm90::few

namespace blockscale::sm90 {

std::span<const Kernel> few_tokens_kernels() {
  static const std::array kKernels{few::describe<Format::kMxfp4, DType::kBf16>("sm90_mxfp4_bf16_few"),
                                   few::describe<Format::kMxfp4, DType::kF16>("sm90_mxfp4_f16_few"),
                                   few::describe<Format::kNvfp4, DType::kBf16>("sm90_nvfp4_bf16_few"),
                                   few::describe<Format::kNvfp4, DType::kF16>("sm90_nvfp4_f16_few"),
                                   few::describe<Format::kMxfp8E4m3, DType::kBf16>("sm90_mxfp8_bf16_few"),
                                   few::describe<Format::kMxfp8E4m3, DType::kF16>("sm90_mxfp8_f16_few")};
  return kKernels;
}

}  // namespace blockscale::sm90
