// Planning on the device: from expert ids, or from group sizes, to a list of token tiles.
#pragma once

#include "kernels/cuda/moe/work.h"
#include "kernels/kernel.h"

namespace blockscale::cuda {

// Shared experts take the first slots: shared expert s has token t at s * tokens + t.
struct SortParams {
  const void* ids;  // [tokens, top_k]
  DType ids_dtype;
  int32_t tokens;
  int32_t top_k;
  int32_t experts;
  int32_t shared_experts;
  int32_t max_tile_slots;
  TileList list;
  int32_t* slot_tokens;
  int32_t* pair_slots;  // [tokens, top_k]; -1 for an id outside the layer.
  const float* pair_weights;
  float* slot_weights;  // If not null, it gets each slot's routing weight, and 1 for a shared expert's.
};

struct GroupsParams {
  const int32_t* sizes;
  int32_t groups;
  int32_t slots;
  int32_t max_tile_slots;
  TileList list;
  uint16_t* output;  // Its rows after the last group become zeros.
  int64_t output_stride;
  int32_t output_cols;
  int32_t size_step = 1;           // Sizes are rounded up to a multiple of this.
  int32_t* first_tiles = nullptr;  // If not null, it gets each group's first tile, and then the number of tiles.
};

LaunchCode prepare_sort();
LaunchCode launch_sort(const SortParams& params, const Device& device, void* stream);
LaunchCode launch_list_groups(const GroupsParams& params, const Device& device, void* stream);

}  // namespace blockscale::cuda
