// What the kernels on the block-scaled mma.sync need, and how fast their MMAs are.
#pragma once

#include "kernels/blackwell/back_end.h"

namespace blockscale::sm120 {

extern const blackwell::ScaledProbes kScaledProbes;

inline constexpr blackwell::BackEnd kBackEnd{.name = "sm120",
                                             .features = {Feature::kBlockScaledMmaSync, Feature::kGather4},
                                             .mma_cost = 0.9,  // The warps that multiply issue no copies.
                                             .plain_probe = nullptr,
                                             .scaled_probes = &kScaledProbes};

}  // namespace blockscale::sm120
