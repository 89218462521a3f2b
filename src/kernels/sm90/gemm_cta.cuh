// What the warps of the GEMM kernel share: a ring whose depth is chosen at launch, and one walk over the tasks.
#pragma once

#include "kernels/sm90/cta.cuh"
#include "kernels/sm90/gemm_params.h"

namespace blockscale::sm90::gemm {

template <Format kFormat, DType kType, Tiling kTiling>
struct Config : Shape<kFormat, kType, kTiling> {
  static constexpr int kCtasPerSm = kTiling.ctas_per_sm;
  static constexpr int kMultiplyingThreads = 128 * kTiling.warpgroups;
  // A CTA that fills an SM gives its producers' registers to the accumulators, which takes a whole warpgroup of them.
  static constexpr bool kMovesRegisters = kCtasPerSm == 1;
  static constexpr int kThreads = kMultiplyingThreads + (kMovesRegisters ? 128 : 64);
  static constexpr int kRegisters = kTiling.warpgroups == 2 ? 232 : 160;
  static constexpr bool kMayStream = kCtasPerSm == 1;

  struct Shared {
    uint64_t stage_full[kMostStages];
    uint64_t stage_empty[kMostStages];
    uint64_t inbox_full;
    alignas(8) float slot_scales[kTiling.bands()][kTiling.fp8 ? kTiling.max_slots : 1];
    fp8::MagnitudeTableIf<Config::kRoundsWeights> magnitudes;

    __device__ std::byte* buffer() { return reinterpret_cast<std::byte*>(this) + memory().head_bytes(); }
  };

  static constexpr Memory memory() { return {kTiling, kFormat}; }
  static constexpr int stage_chunks(int slots) { return memory().stage_chunks(slots); }
  static_assert(sizeof(Shared) <= Memory{kTiling, kFormat}.head_bytes());
};

// One warp's place in the ring.
template <class C>
class Cursor {
 public:
  __device__ Cursor(const Params& params, typename C::Shared& shared) : params_(params), shared_(shared) {}

  __device__ uint32_t data() const {
    return shared_address(&shared_) + params_.ring_offset + stage_ * params_.stage_bytes;
  }
  __device__ uint32_t full() const { return shared_address(shared_.stage_full + stage_); }
  __device__ uint32_t empty() const { return shared_address(shared_.stage_empty + stage_); }
  __device__ void wait_until_full() const { barrier_wait(full(), parity_); }
  __device__ void wait_until_empty() const { barrier_wait(empty(), parity_ ^ 1); }

  __device__ void advance() {
    const bool wraps = ++stage_ == params_.stages;
    stage_ = wraps ? 0 : stage_;
    parity_ ^= wraps ? 1 : 0;
  }

 private:
  const Params& params_;
  typename C::Shared& shared_;
  int32_t stage_ = 0;
  uint32_t parity_ = 0;
};

struct Task : TaskPlace {
  cuda::TokenTile tile;
  int32_t first_band;
  int32_t width;
};

// Every role makes the same walk, so only stages pass between them.
template <class C>
class TaskWalk {
 public:
  __device__ explicit TaskWalk(const Params& params)
      : params_(params), token_tiles_(uniform(params.token_tiles())), piece_(piece_at(ticket_)) {}

  __device__ bool has_task() const { return params_.order.exists(piece_, token_tiles_); }
  __device__ bool is_last() const { return !params_.order.exists(piece_at(ticket_ + gridDim.x), token_tiles_); }
  __device__ void advance() { piece_ = piece_at(ticket_ += gridDim.x); }

  __device__ __forceinline__ Task task() const {
    const TaskPlace place = params_.order.place_of(piece_, token_tiles_);
    const cuda::TokenTile tile = params_.schedule.tile(place.token_tile, token_tiles_);
    return {{place.token_tile, place.row_tile, uniform(place.first_chunk), uniform(place.chunks), place.is_part},
            {uniform(tile.group), uniform(tile.first_slot), uniform(tile.slots), uniform(tile.group_tiles)},
            uniform(place.row_tile * C::kBands),
            uniform(params_.width_of(tile.slots))};
  }

 private:
  __device__ Piece piece_at(uint32_t ticket) const { return params_.order.piece_at<C::kMayStream>(ticket); }

  const Params& params_;
  int32_t token_tiles_;
  uint32_t ticket_ = blockIdx.x;
  Piece piece_;
};

}  // namespace blockscale::sm90::gemm
