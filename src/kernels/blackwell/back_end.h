// What the kernels of one Blackwell back end have in common.
#pragma once

#include "kernels/kernel.h"

namespace blockscale::blackwell {

struct ScaledProbes {
  MmaProbe nvfp4;
  MmaProbe mxfp4;
  MmaProbe mxfp8;

  // FP4 beside FP8 is only as fast as FP8.
  constexpr const MmaProbe& of(Format a, Format b) const {
    return !is_fp4(a) || !is_fp4(b) ? mxfp8 : a == Format::kNvfp4 ? nvfp4 : mxfp4;
  }
};

struct BackEnd {
  std::string_view name;
  EnumSet<Feature> features;
  double mma_cost;              // The time of its 16-bit MMAs, relative to the portable kernels'.
  const MmaProbe* plain_probe;  // It is null if those MMAs are the portable kernels' too.
  const ScaledProbes* scaled_probes;
};

}  // namespace blockscale::blackwell
