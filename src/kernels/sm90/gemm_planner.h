// The host's part of a launch of the GEMM kernel: how a product is cut into tasks, and how long they should take.
#pragma once

#include "kernels/sm90/gemm_params.h"
#include "kernels/sm90/planner.h"

namespace blockscale::sm90::gemm {

// A weight is decoded once for the most slots.
inline constexpr Tiling kWidest{.warpgroups = 2, .pairs = 1, .k_ways = 1, .max_slots = 256};
// A third warpgroup hides more of a narrow MMA's latency, and gives the waves another size.
inline constexpr Tiling kSquare{.warpgroups = 3, .pairs = 1, .k_ways = 1, .max_slots = 192};
// These take half an SM. The next kernel's CTAs move in while they finish, so DRAM does not idle between the two.
inline constexpr Tiling kSkinny{.warpgroups = 2, .pairs = 1, .k_ways = 2, .max_slots = 32, .ctas_per_sm = 2};
inline constexpr Tiling kSkinnyWide{.warpgroups = 2, .pairs = 1, .k_ways = 2, .max_slots = 64, .ctas_per_sm = 2};
inline constexpr Tiling kSkinnyPair{.warpgroups = 2, .pairs = 1, .k_ways = 1, .max_slots = 32, .ctas_per_sm = 2};
inline constexpr Tiling kSkinnyTrio{.warpgroups = 3, .pairs = 1, .k_ways = 1, .max_slots = 16, .ctas_per_sm = 2};

enum class Splits : uint8_t { kNever, kWhereFaster };

inline constexpr int32_t kStreamK = -1;

struct Cut {
  int32_t tile_slots = 0;
  int32_t cluster_ctas = 1;  // Or kStreamK.
  double us = 0;
};

// The cut that is estimated fastest.
Cut best_cut(const Tiling& tiling, Splits splits, const Problem& problem, const Device& device);

// Enough for stream-K in any cut. It is 0 where there is none, so that decoding needs no workspace.
int64_t hand_over_bytes(const Tiling& tiling, Splits splits, const Problem& problem);

Order order_of(const Tiling& tiling, const Cut& cut, const Problem& problem, const Device& device);

Params plan_launch(const Tiling& tiling, Splits splits, const cuda::GemmChain& work, const Problem& problem,
                   const Device& device);

}  // namespace blockscale::sm90::gemm
