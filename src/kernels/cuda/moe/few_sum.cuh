// Adds up a token's partial outputs, and the down product's biases, in FP32 and in a fixed order.
#pragma once

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/moe/epilogue.cuh"
#include "kernels/cuda/moe/few_routing.cuh"

namespace blockscale::cuda::few {

inline constexpr int kSumThreads = 256;
inline constexpr int kSumsInFlight = 6;

// A thread adds four columns of every so many partials. The fewer those parts, the more columns a CTA takes.
constexpr int sum_columns(int parts_log2) { return 4 * kSumThreads >> parts_log2; }

__device__ __forceinline__ void add(float4& sum, const float4& partial, float weight = 1) {
  sum = {sum.x + weight * partial.x, sum.y + weight * partial.y, sum.z + weight * partial.z,
         sum.w + weight * partial.w};
}

// The kernel before lets this one start only after its own wait, so the routing can be read at once. Routing a
// second time costs nothing, since this kernel would only wait meanwhile.
//
// With 32 registers, three CTAs fit in the room of one of that kernel's; only the router spills. A CTA that finds no
// room reads the routing and the biases after that kernel has ended.
template <class Form, DType kType>
__global__ void __maxnreg__(32) sum_partials(const __grid_constant__ Params params) {
  __shared__ union {
    float4 sums[kSumThreads];
    RoutingScratch routing;
  } shared;
  auto& sums = shared.sums;
  static_assert(sizeof sums <= sizeof shared.routing.ranks, "the choices are read while the sums are written");
  const int parts = 1 << params.sum_parts_log2;
  const int columns = sum_columns(params.sum_parts_log2);
  const unsigned token_ctas = ceil_div(params.hidden, columns);
  const auto token = static_cast<int>(blockIdx.x / token_ctas);
  const auto first_col = static_cast<int>(blockIdx.x % token_ctas) * columns;
  const auto part = static_cast<int>(threadIdx.x) / (columns / 4);
  const int quad = min(first_col / 4 + static_cast<int>(threadIdx.x) - part * (columns / 4), params.hidden / 4 - 1);

  if (params.route.logits != nullptr) route_tokens<Form>(params, token, 1, shared.routing);
  const Choice choice = choice_of(params, shared.routing, token, static_cast<int>(threadIdx.x % 32));
  if (params.route.logits != nullptr && first_col == 0 && threadIdx.x < params.top_k) {
    params.route.topk_ids[token * params.top_k + threadIdx.x] = choice.expert;
    params.route.topk_weights[token * params.top_k + threadIdx.x] = choice.weight;
  }
  const uint32_t live = __ballot_sync(~0U, choice.expert >= 0);
  float4 sum{};
  for (int first = 0; params.has_bias && first < params.slots_per_token; first += parts) {
    const int expert = __shfl_sync(~0U, choice.expert, first + part);
    const float weight = __shfl_sync(~0U, choice.weight, first + part);
    const std::byte* const biases = params.down.weights + expert * params.down.group_bytes + kHeaderBytes;
    if (expert >= 0) add(sum, reinterpret_cast<const float4*>(biases)[quad], weight);
  }
  const int partials = params.slots_per_token * params.down.chunks;
  const int stride = params.down.bands * kBandRows / 4;
  const float4* const column = reinterpret_cast<const float4*>(params.partials) + token * partials * stride + quad;

  for (int first = 0; first < partials; first += kSumsInFlight * parts) {
    uint32_t wanted = 0;
#pragma unroll
    for (int i = 0; i < kSumsInFlight; ++i) {
      const int partial = first + i * parts + part;
      wanted |= (partial < partials ? live >> params.by_slices.quotient(partial) & 1 : 0) << i;
    }
    if (first == 0) {
      wait_for_previous_kernel();
      let_next_kernel_start();  // Any sooner, and its CTAs would crowd onto the first SMs to come free.
    }
    float4 loaded[kSumsInFlight];
#pragma unroll
    for (int i = 0; i < kSumsInFlight; ++i)
      loaded[i] = (wanted >> i & 1) != 0 ? __ldcg(column + (first + i * parts + part) * stride) : float4{};
#pragma unroll
    for (const float4& partial : loaded) add(sum, partial);
  }
  sums[threadIdx.x] = sum;
  __syncthreads();
  const int col = first_col + static_cast<int>(threadIdx.x);
  if (col >= min(first_col + columns, params.hidden)) return;
  float totals[4] = {};
#pragma unroll 2
  for (int first = 0; first < parts; first += 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) totals[i] += reinterpret_cast<const float*>(sums)[(first + i) * columns + threadIdx.x];
  }
  uint16_t* const output = reinterpret_cast<uint16_t*>(params.output + token * params.output_stride_bytes) + col;
  if (params.adds_to_output) totals[0] += unpack_pair<kType>(__ldcg(output)).x;
  *output = static_cast<uint16_t>(pack_pair<kType>((totals[0] + totals[1]) + (totals[2] + totals[3]), 0));
}

}  // namespace blockscale::cuda::few
