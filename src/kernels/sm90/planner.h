// The host's part of a launch: how work is cut for a tiling, and how long that should take. It needs no GPU.
#pragma once

#include "arch/device.h"
#include "kernels/calls.h"
#include "kernels/sm90/params.h"

namespace blockscale::sm90 {

// For a few tokens: tasks as small as one band, so that every SM has work.
inline constexpr Tiling kNarrow{.warpgroups = 4, .pairs = 1, .max_slots = 16};
// For everything else. 160 slots are what the registers hold.
inline constexpr Tiling kWide{.warpgroups = 2, .pairs = 2, .max_slots = 160};

struct Launch {
  Params params;
  int64_t blocks;
};

Launch plan_launch(const Tiling& tiling, int32_t ring_bytes, const cuda::Work& work, const Problem& problem,
                   const Device& device);

double estimate_us(const Tiling& tiling, const Problem& problem, const Device& device);

}  // namespace blockscale::sm90
