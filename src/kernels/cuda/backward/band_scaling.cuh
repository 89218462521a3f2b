// A product with the transpose of bands sums over even and odd rows at once, and their multipliers may differ.
#pragma once

#include "kernels/cuda/backward/pipeline.h"
#include "kernels/cuda/common/pairs.cuh"
#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/weights/band_layout.h"

namespace blockscale::cuda::bands {

// The sums get the larger multiplier. Those of MX formats are powers of two, so the other rows' block scales take up
// the difference. NVFP4's input does.
template <Format kFormat, DType kType>
class SharedMultiplier {
 public:
  __device__ explicit SharedMultiplier(const std::array<float, 2>& multipliers)
      : value_(fmaxf(multipliers[0], multipliers[1])),
        ratios_(pack_pair<kType>(multipliers[0] / value_, multipliers[1] / value_)) {}

  __device__ float value() const { return value_; }

  // The factors of a pair of rows, from its word of scales and which of that word's two blocks is meant.
  __device__ uint32_t factors(uint32_t word, uint32_t block) const {
    const uint32_t own = spread_scales<kFormat, kType>(word >> 8 * block, 0);
    return has_global_scale(kFormat) ? own : multiply_halves<kType>(own, ratios_);
  }

 private:
  float value_;
  uint32_t ratios_;
};

// The unrounded multipliers follow the header that kernels read.
constexpr TermOffsets term_offsets(const GroupShape& /*shape*/) { return {kHeaderBytes, sizeof(Header)}; }

}  // namespace blockscale::cuda::bands
