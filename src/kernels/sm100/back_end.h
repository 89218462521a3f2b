// What tcgen05's kernels need, and how fast their MMAs are.
#pragma once

#include "kernels/blackwell/back_end.h"

namespace blockscale::sm100 {

extern const MmaProbe kPlainProbe;
extern const blackwell::ScaledProbes kScaledProbes;

inline constexpr blackwell::BackEnd kBackEnd{.name = "sm100",
                                             .features = {Feature::kTcgen05, Feature::kGather4, Feature::kMulticast},
                                             .mma_cost = 0.25,
                                             .plain_probe = &kPlainProbe,
                                             .scaled_probes = &kScaledProbes};

}  // namespace blockscale::sm100
