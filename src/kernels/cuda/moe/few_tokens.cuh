// An MoE layer for a few tokens, where latency is all that stands between the layer and DRAM's rate.
//
// A cluster takes 64 of an expert's intermediate values: the two gate/up bands that make them, or one band if there
// is no gate, and the one chunk of every down band that uses them. So no CTA waits for one outside its cluster, and
// each warp streams its chunks of both products without a pause. A second kernel adds up the clusters' partial outputs
// (few_sum.cuh). On a GPU without clusters, one CTA does a cluster's work. If that would leave most SMs idle, each
// product has a launch, and the CTAs of a cluster exchange their sums through global memory.
//
// Each back end instantiates this with a `Form` of its own, since it compiles for targets of its own. A Form has
// kClusters, and what few_entries.cuh asks for.
#pragma once

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/pairs.cuh"
#include "kernels/cuda/moe/activation.cuh"
#include "kernels/cuda/moe/few_warp.cuh"

namespace blockscale::cuda::few {

inline constexpr int kThreads = 32 * kWarps;
inline constexpr int kMostClusterCtas = 8;
static_assert(kThreads == kMaxColumns * kChunkK);

// After this struct comes an inbox, [CTA][column][row], for both bands' accumulators from the cluster's CTAs. Each
// warp's stages follow that.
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
constexpr int warp_bytes(Format format, bool clusters, int columns) {
  return warp_stages(clusters) * stage_bytes(format, columns);
}
constexpr int smem_bytes(Format format, bool clusters, int ctas, int columns) {
  return int{sizeof(Shared)} + inbox_bytes(clusters ? ctas : 0, columns) +
         kWarps * warp_bytes(format, clusters, columns);
}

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
    return apply_ungated(activation, (sums.x + sums.y) * multipliers[value % 2] + bias);
  } else {
    const float gate = sums.x * multipliers[0] + shared.biases[value].x;
    const float up = sums.y * multipliers[1] + shared.biases[value].y;
    return activation.is_sigmoid_gate() ? apply_sigmoid_gate(activation, gate, up)
                                        : apply_any_gate(activation, input_weight * gate, input_weight * up);
  }
}

// Adds the cluster's accumulators in a fixed order. Every CTA makes all the activations, a thread for each.
template <DType kType, int kBands, bool kClusters>
__device__ __forceinline__ void activate(const Params& params, Shared& shared, const Accumulators& acc,
                                         const ExpertPass& pass, float lane_weight, int n_slice, Products products) {
  const int columns = pass.columns;
#pragma unroll
  for (int index = 0; index < 4; ++index) {
    const int column = lane() % 4 * 2 + index % 2;
    if (column < columns) {
      *reinterpret_cast<float4*>(&shared.acc[threadIdx.x / 32][column][index / 2 * 32 + lane() / 4 * 4]) =
          rows_of(acc, index / 2, index % 2);
    }
  }
  wait_for_own_copies<kClusters>();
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
    const int ctas = 1 << params.cluster_ctas_log2;
    if (products != Products::kBoth) {
      float2* const sums = params.handed_over + threadIdx.x;
      if (products == Products::kGateUp) sums[blockIdx.x * kThreads] = pair;
#pragma unroll
      for (int cta = 0; cta < kMostClusterCtas; ++cta) {
        if (products == Products::kGateUp || cta >= ctas) break;
        const float2 part = __ldcg(sums + ((blockIdx.x & -ctas) + cta) * kThreads);
        pair = {pair.x + part.x, pair.y + part.y};
      }
    } else if (kClusters && ctas > 1) {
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
        n_slice * kChunkK + value < params.intermediate ? static_cast<uint16_t>(pack_pair<kType>(activated, 0)) : 0;
  }
  __syncthreads();
}

// With kApart a launch does one of the products. That is a kernel of its own, since the tests would slow the usual one.
template <class Form, Format kFormat, DType kType, int kBands, bool kApart>
__global__ void __launch_bounds__(kThreads, few_ctas_per_sm(kFormat))
    few_tokens(const __grid_constant__ Params params) {
  extern __shared__ __align__(128) std::byte dynamic_shared[];
  constexpr bool kClusters = Form::kClusters;
  auto& shared = *reinterpret_cast<Shared*>(dynamic_shared);
  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  const int ctas = 1 << params.cluster_ctas_log2;
  const auto cluster = static_cast<int>(blockIdx.x >> params.cluster_ctas_log2);
  const int slot = params.by_slices.quotient(cluster);
  const int n_slice = cluster - slot * params.down.chunks;
  const Products products = kApart ? params.products : Products::kBoth;
  const WarpWork<kBands> work(params, products, n_slice, static_cast<int>(blockIdx.x & (ctas - 1)) * kWarps + warp);
  const int token = params.by_slots_per_token.quotient(lane());
  if constexpr (kClusters) {
    if (threadIdx.x == 0) barrier_init(shared_address(&shared.acc_arrived), 1);
    if (lane() == 0) barrier_init(shared_address(&shared.stage_full[warp]), 1);
    publish_barriers();
    __syncthreads();
    cluster_arrive();
  }

  wait_for_previous_kernel();
  let_next_kernel_start();
  auto& routing = *reinterpret_cast<RoutingScratch*>(dynamic_shared);
  if (params.route.logits != nullptr) route_tokens<Form>(params, 0, params.tokens, routing);
  const Choice choice = choice_of(params, routing, token, lane() - token * params.slots_per_token);
  const ExpertPass pass(params, choice, slot);
  if (pass.columns == 0) return;  // So does the whole cluster.
  const uint32_t stage = shared_address(&shared + 1) + inbox_bytes(kClusters ? ctas : 0, params.columns) +
                         warp * warp_bytes(kFormat, kClusters, params.columns);
  const WeightLoader<kFormat, kType, kBands, kClusters> loader(params, work, pass,
                                                               __shfl_sync(~0U, token, pass.slot(lane() / 8)), stage,
                                                               shared_address(&shared.stage_full[warp]));
  request_epilogue_operands<kBands>(params, shared, pass.expert, n_slice, warp);
  loader.request_second();
  if constexpr (kClusters) {
    if (threadIdx.x == 0)
      barrier_arrive_expecting(shared_address(&shared.acc_arrived), inbox_bytes(ctas, pass.columns));
    __syncwarp();
    cluster_wait();
  }

  Columns columns{};
  int index = 0;
  {
    Accumulators acc{};
#pragma unroll 1
    for (; index < work.gate_up_chunks; ++index) loader.template multiply<true>(index, columns, acc);
    activate<kType, kBands, kClusters>(params, shared, acc, pass, choice.weight, n_slice, products);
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

}  // namespace blockscale::cuda::few
