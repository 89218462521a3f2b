// The few-token kernel's parameters and its routing, which one warp of every block works out for itself.
#pragma once

#include "kernels/cuda/band_layout.h"
#include "kernels/cuda/work.h"

namespace blockscale::sm90::few {

using namespace cuda::bands;

inline constexpr int kMaxSlots = 32;  // A lane each. Slot t * slots_per_token + j is token t's j-th expert.
inline constexpr int kMaxColumns = cuda::kSlotStep;

// Everything is worked out on the host: here an instruction per task costs as much as one per weight fragment.
struct Phase {
  cuda::Product product;
  int32_t bands_offset;
  int32_t band_bytes;
  int32_t chunks;
  int32_t k_ways_log2;
  int32_t warp_chunks;
  uint32_t tasks;          // Per visit.
  uint32_t tasks_inverse;  // 2^31 / tasks, rounded up.
};

struct Params {
  Phase gate_up;
  Phase down;
  Swiglu swiglu;
  const void* ids;
  DType ids_dtype;
  const float* weights;
  std::byte* output;
  int64_t output_stride_bytes;
  uint32_t* tickets;  // Ends the workspace.
  int32_t workspace_vectors;
  int32_t tokens;
  int32_t top_k;
  int32_t slots_per_token;
  int32_t experts;
  int32_t columns;  // The most slots in a visit: a power of two.
};

// One pass over an expert's weights, for up to an MMA's width of its slots.
struct alignas(8) Visit {
  int32_t expert;
  int32_t columns;
  uint8_t slots[kMaxColumns];
  uint8_t tokens[kMaxColumns];
};

struct Routing {
  Visit visits[kMaxSlots];
  float slot_weights[kMaxSlots];
  uint32_t live_slots;
  int32_t visit_count;
};

// Run by a block's first warp.
__device__ __forceinline__ void plan_visits(const Params& params, Routing& routing) {
  const auto slot = static_cast<int>(threadIdx.x);
  const int token = slot / params.slots_per_token;
  const int choice = slot % params.slots_per_token;
  int32_t expert = token < params.tokens ? params.experts + choice - params.top_k : -1;
  float weight = 1;
  if (token < params.tokens && choice < params.top_k) {
    weight = params.weights[token * params.top_k + choice];
    const int64_t id = load_integer(params.ids, params.ids_dtype, token * params.top_k + choice);
    expert = id >= 0 && id < params.experts ? static_cast<int32_t>(id) : -1;
  }
  const uint32_t lanes_below = (1U << slot) - 1;
  const uint32_t same_expert = __match_any_sync(~0U, expert);
  const int column = __popc(same_expert & lanes_below) & (params.columns - 1);
  const uint32_t leaders = __ballot_sync(~0U, expert >= 0 && column == 0);
  const uint32_t live_slots = __ballot_sync(~0U, expert >= 0);
  if (expert >= 0) {
    const int leader = 31 - __clz(static_cast<int>(leaders & same_expert & (2 * lanes_below + 1)));
    Visit& visit = routing.visits[__popc(leaders & ((1U << leader) - 1))];
    visit.slots[column] = static_cast<uint8_t>(slot);
    visit.tokens[column] = static_cast<uint8_t>(token);
    if (column == 0) {
      visit.expert = expert;
      visit.columns = min(__popc(same_expert >> slot), params.columns);
    }
  }
  routing.slot_weights[slot] = weight;
  if (slot == 0) {
    routing.live_slots = live_slots;
    routing.visit_count = __popc(leaders);
  }
}

}  // namespace blockscale::sm90::few
