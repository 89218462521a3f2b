// A counting sort in one launch. CTAs never wait for each other: each counts all the ids, and places its own share.
// The order within an expert varies from run to run, and no result depends on it.
#include <algorithm>

#include "base/limits.h"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/moe/sort.h"

namespace blockscale::cuda {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxBlocks = 32;

// A running sum over the CTA's threads, round after round. It saturates at `cap`, which is below 2^31.
class BlockScan {
 public:
  __device__ explicit BlockScan(uint32_t cap) : cap_(cap) {}

  // The sum of all earlier values. Every thread of the CTA must call it.
  __device__ uint32_t add(uint32_t value, uint32_t (&warp_sums)[32]) {
    const unsigned lane = threadIdx.x % 32;
    const unsigned warp = threadIdx.x / 32;
    const uint32_t through_lane = scan_warp(value);
    if (lane == 31) warp_sums[warp] = through_lane;
    __syncthreads();
    const uint32_t through_warp = min(total_ + scan_warp(lane < blockDim.x / 32 ? warp_sums[lane] : 0), cap_);
    const uint32_t earlier_warps = __shfl_sync(~0U, through_warp, static_cast<int>(warp) - 1);
    const uint32_t earlier_lanes = __shfl_up_sync(~0U, through_lane, 1);
    const uint32_t earlier = (warp == 0 ? total_ : earlier_warps) + (lane == 0 ? 0 : earlier_lanes);
    total_ = __shfl_sync(~0U, through_warp, 31);
    return min(earlier, cap_);
  }

  __device__ uint32_t total() const { return total_; }

 private:
  __device__ uint32_t scan_warp(uint32_t value) const {
    for (unsigned step = 1; step < 32; step *= 2) {
      const uint32_t below = __shfl_up_sync(~0U, value, step);
      if (threadIdx.x % 32 >= step) value = min(value + below, cap_);
    }
    return value;
  }

  uint32_t cap_;
  uint32_t total_ = 0;
};

struct GroupSize {
  int32_t group;
  int32_t slots;
};

// Lays the groups end to end, cut off at `max_slots`, and calls place(index, first slot, first tile) for each.
// CTA 0 writes the tile list. Returns the slots in use.
template <class SizeOf, class Place>
__device__ int32_t list_tiles(int32_t groups, int32_t max_slots, int32_t max_tile_slots, const TileList& list,
                              SizeOf size_of, Place place) {
  // The two scans alternate, so each one's barrier also protects the other's sums.
  __shared__ uint32_t slot_sums[32];
  __shared__ uint32_t tile_sums[32];
  BlockScan slot_scan(max_slots);
  BlockScan tile_scan(max_slots);
  for (int32_t round = 0; round < groups; round += static_cast<int32_t>(blockDim.x)) {
    const int32_t index = round + static_cast<int32_t>(threadIdx.x);
    const GroupSize size = index < groups ? size_of(index) : GroupSize{};
    const auto first_slot = static_cast<int32_t>(slot_scan.add(size.slots, slot_sums));
    const int32_t slots = min(size.slots, max_slots - first_slot);
    const int32_t tiles = ceil_div(slots, max_tile_slots);
    const uint32_t first_tile = tile_scan.add(tiles, tile_sums);
    if (index < groups) place(index, first_slot, static_cast<int32_t>(first_tile));
    if (blockIdx.x != 0 || tiles == 0) continue;
    const int32_t each = even_tile_slots(slots, max_tile_slots);
    for (int32_t tile = 0; tile < tiles; ++tile) {
      list.tiles[first_tile + tile] = {size.group, first_slot + tile * each, min(each, slots - tile * each), tiles};
      list.progress[first_tile + tile] = 0;
    }
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) *list.counters = {static_cast<int32_t>(tile_scan.total()), 0};
  return static_cast<int32_t>(slot_scan.total());
}

template <class Id>
__device__ bool in_layer(Id id, const SortParams& params) {
  return id >= 0 && id < params.experts;
}

template <class Id>
__device__ void count_ids(const SortParams& params, uint32_t begin, uint32_t end, int32_t* counts) {
  constexpr int kInFlight = 16;
  for (uint32_t first = begin + threadIdx.x; first < end; first += kInFlight * blockDim.x) {
    Id ids[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const uint32_t pair = first + i * blockDim.x;
      ids[i] = pair < end ? static_cast<const Id*>(params.ids)[pair] : -1;
    }
#pragma unroll
    for (const Id id : ids) {
      if (in_layer(id, params)) atomicAdd(counts + id, 1);
    }
  }
}

constexpr int64_t sort_smem_bytes(int64_t experts) { return 2 * experts * int64_t{sizeof(int32_t)}; }

template <class Id>
__global__ void __launch_bounds__(kMaxThreads) sort_by_expert(const __grid_constant__ SortParams params) {
  extern __shared__ int32_t counts[];
  int32_t* const cursors = counts;  // At first, the pairs before this CTA's share.
  int32_t* const remaining = counts + params.experts;
  const uint32_t pairs = params.tokens * params.top_k;
  const uint32_t share = ceil_div(pairs, gridDim.x);
  const uint32_t begin = min(blockIdx.x * share, pairs);
  const uint32_t end = min(begin + share, pairs);
  const int32_t shared_slots = params.shared_experts * params.tokens;

  let_next_kernel_start();
  for (unsigned i = threadIdx.x; i < 2U * params.experts; i += blockDim.x) counts[i] = 0;
  __syncthreads();
  wait_for_previous_kernel();
  count_ids<Id>(params, begin, pairs, remaining);  // First, so that the CTAs miss L2 on different ids.
  count_ids<Id>(params, 0, begin, cursors);
  __syncthreads();

  list_tiles(
      params.shared_experts + params.experts, shared_slots + static_cast<int32_t>(pairs), params.max_tile_slots,
      params.list,
      [&](int32_t index) {
        const int32_t expert = index - params.shared_experts;
        return expert < 0 ? GroupSize{params.experts + index, params.tokens}
                          : GroupSize{expert, cursors[expert] + remaining[expert]};
      },
      [&](int32_t index, int32_t first_slot, int32_t) {
        if (index >= params.shared_experts) cursors[index - params.shared_experts] += first_slot;
      });
  __syncthreads();

  for (uint32_t pair = begin + threadIdx.x; pair < end; pair += blockDim.x) {
    const Id id = static_cast<const Id*>(params.ids)[pair];
    const int32_t slot = in_layer(id, params) ? atomicAdd(cursors + id, 1) : -1;
    params.pair_slots[pair] = slot;
    if (slot >= 0) params.slot_tokens[slot] = static_cast<int32_t>(pair / params.top_k);
    if (slot >= 0 && params.slot_weights != nullptr) params.slot_weights[slot] = params.pair_weights[pair];
  }
  for (uint32_t slot = blockIdx.x * blockDim.x + threadIdx.x; slot < static_cast<uint32_t>(shared_slots);
       slot += gridDim.x * blockDim.x) {
    params.slot_tokens[slot] = static_cast<int32_t>(slot % params.tokens);
    if (params.slot_weights != nullptr) params.slot_weights[slot] = 1;
  }
}

__global__ void __launch_bounds__(kMaxThreads) list_groups(const __grid_constant__ GroupsParams params) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const bool notes_firsts = params.first_tiles != nullptr && blockIdx.x == 0;
  const int32_t used = list_tiles(
      params.groups, params.slots, params.max_tile_slots, params.list,
      [&](int32_t group) {
        return GroupSize{group, round_up(min(max(params.sizes[group], 0), params.slots), params.size_step)};
      },
      [&](int32_t group, int32_t, int32_t first_tile) {
        if (notes_firsts) params.first_tiles[group] = first_tile;
      });
  if (notes_firsts && threadIdx.x == 0) params.first_tiles[params.groups] = params.list.counters->tiles;
  for (int64_t row = used + blockIdx.x; row < params.slots; row += gridDim.x) {
    for (int64_t col = threadIdx.x; col < params.output_cols; col += blockDim.x) {
      params.output[row * params.output_stride + col] = 0;
    }
  }
}

int threads_for(int64_t items) { return static_cast<int>(std::clamp<int64_t>(round_up(items, 32), 128, kMaxThreads)); }

}  // namespace

LaunchCode prepare_sort() {
  for (const auto kernel : {sort_by_expert<int32_t>, sort_by_expert<int64_t>}) {
    if (const LaunchCode code = reserve_shared_memory(kernel, sort_smem_bytes(kMaxExperts))) return code;
  }
  return reserve_shared_memory(list_groups, 0);
}

LaunchCode launch_sort(const SortParams& params, const Device& device, void* stream) {
  const int64_t pairs = int64_t{params.tokens} * std::max(params.top_k, 1);  // A layer may have only a shared expert.
  const Grid grid{std::min<int64_t>(ceil_div(pairs, kMaxThreads), kMaxBlocks),
                  threads_for(std::max<int64_t>(pairs, params.experts + params.shared_experts)),
                  sort_smem_bytes(params.experts)};
  const auto kernel = params.ids_dtype == DType::kI64 ? sort_by_expert<int64_t> : sort_by_expert<int32_t>;
  return launch_chained(kernel, grid, device, stream, params);
}

LaunchCode launch_list_groups(const GroupsParams& params, const Device& device, void* stream) {
  const Grid grid{std::clamp(ceil_div(params.slots, 64), 1, device.cores), threads_for(std::max(params.groups, 256))};
  return launch_chained(list_groups, grid, device, stream, params);
}

}  // namespace blockscale::cuda
