// What the few-token kernels are told, and their routing, which every warp works out for itself.
#pragma once

#include "kernels/cuda/moe/route.cuh"
#include "kernels/cuda/moe/work.h"
#include "kernels/cuda/weights/band_layout.h"

namespace blockscale::cuda::few {

using namespace bands;

// Each lane looks after one. Slot t * slots_per_token + j is token t's j-th expert.
inline constexpr int kMaxSlots = 32;
inline constexpr int kMaxColumns = kFewColumns;
inline constexpr int kMostRanks = 2048;  // Of all the tokens together, if the kernels route.

struct Matrices {
  const std::byte* weights;
  int64_t group_bytes;
  int32_t bands_offset;
  int32_t band_bytes;
  int32_t bands;
  int32_t chunks;
};

// Divides small numbers in three instructions. Every warp runs the prologue, and it is on the layer's critical path.
struct Divisor {
  __device__ int quotient(int value) const { return static_cast<int>((static_cast<float>(value) + 0.5F) * inverse); }

  float inverse;
};

// Without clusters, CTAs can share a slice only by a launch for each product.
enum class Products : uint8_t { kBoth, kGateUp, kDown };

struct Params {
  Matrices gate_up;
  Matrices down;
  const std::byte* input;
  int64_t input_stride_bytes;
  std::byte* output;
  int64_t output_stride_bytes;
  float* partials;  // [slot][chunk of down][its padded rows]
  const void* ids;
  const float* weights;
  const float* shared_weights;  // Null means 1.
  DType ids_dtype;
  KernelActivation activation;
  int32_t hidden;
  int32_t intermediate;
  int32_t tokens;
  int32_t top_k;
  int32_t slots_per_token;
  int32_t experts;
  int32_t columns;  // A pass takes at most this many slots, a power of two.
  int32_t cluster_ctas_log2;
  Divisor by_slices;  // An n_slice is a cluster's part of a slot: one chunk of down's K.
  Divisor by_slots_per_token;
  int32_t sum_parts_log2;
  bool has_bias;
  bool adds_to_output;
  Products products;
  RouteCall route;      // If it has logits, they take the place of `ids` and `weights`.
  float2* handed_over;  // [CTA][column][value]: gate/up's sums, from the first of two launches to the second.
};

struct Choice {
  int32_t expert;  // -1 adds nothing.
  float weight;
};

// Where a CTA routes its tokens.
struct RoutingScratch {
  Rank ranks[kMostRanks];
  Choice choices[kMaxSlots];  // [token][top_k]
};

// The CTA's warps share `count` tokens. Every thread must call it.
//
// Unrolled, the router is most of a kernel, and a driver would compile the portable form's PTX for over a minute. With
// clusters it stays so, since with the rolled loop a layer of 192 CTAs measured a third slower on an H200.
template <class Form>
__device__ __forceinline__ void route_tokens(const Params& params, int first, int count, RoutingScratch& scratch) {
  const RouteCall& call = params.route;
  for (auto own = static_cast<int>(threadIdx.x / 32); own < count; own += static_cast<int>(blockDim.x / 32)) {
    const int token = first + own;
    routing::route_token<1, 4, !Form::kClusters>(
        call, params.experts, params.top_k,
        [&](int id) { return load_float(call.logits, call.logits_dtype, token * call.logits_stride + id); },
        scratch.ranks + own * routing::ranks_per_token(call.router, params.experts),
        [&](int slot, int id, float weight) { scratch.choices[token * params.top_k + slot] = {id, weight}; });
  }
  __syncthreads();
}

__device__ __forceinline__ Choice choice_of(const Params& params, const RoutingScratch& routed, int token, int index) {
  if (token >= params.tokens || index >= params.slots_per_token) return {-1, 0};
  if (index >= params.top_k) {
    return {params.experts + index - params.top_k, params.shared_weights != nullptr ? params.shared_weights[token] : 1};
  }
  if (params.route.logits != nullptr) return routed.choices[token * params.top_k + index];
  const float weight = params.weights[token * params.top_k + index];
  const int64_t id = load_integer(params.ids, params.ids_dtype, token * params.top_k + index);
  return {id >= 0 && id < params.experts ? static_cast<int32_t>(id) : -1, weight};
}

// Whether the choice's weight multiplies its expert's input, and not its output.
__device__ __forceinline__ bool weighs_input(const Params& params, int expert) {
  return params.activation.weighs_input && expert < params.experts;
}

// One pass over an expert's weights. The first of its slots leads it.
struct ExpertPass {
  int32_t expert;
  int32_t columns;  // 0 if the slot leads none.
  uint32_t slots;   // It has a bit for each slot of this pass and of later ones.

  // `choice` is the lane's slot's.
  __device__ ExpertPass(const Params& params, const Choice& choice, int slot)
      : expert(__shfl_sync(~0U, choice.expert, slot)), slots(__ballot_sync(~0U, choice.expert == expert)) {
    const uint32_t earlier = slots & ((1U << slot) - 1);
    slots ^= earlier;
    columns = expert >= 0 && (__popc(earlier) & (params.columns - 1)) == 0 ? min(__popc(slots), params.columns) : 0;
  }

  // Returns the slot of a column. Past the last column it returns some lane.
  __device__ int slot(int column) const {
    uint32_t rest = slots;
#pragma unroll
    for (int skipped = 0; skipped < kMaxColumns - 1; ++skipped) rest &= skipped < column ? rest - 1 : rest;
    return (31 - __clz(static_cast<int>(rest & -rest))) & 31;
  }
};

}  // namespace blockscale::cuda::few
