// NEON on 8-bit activations: a table look-up decodes 16 FP4 codes, and one instruction multiplies them.
#define BLOCKSCALE_CPU_TARGET [[gnu::target("arch=armv8.2-a+dotprod")]]
#include "kernels/cpu/neon.h"

namespace blockscale::cpu {
namespace {

struct NeonDot : NeonVectors {
  using Chunk = Int8Chunk;
  static constexpr CoreRates kRates{.decode = 60e3, .multiply = 100e3};

  BLOCKSCALE_CPU_INLINE static Words decode_e2m1(Words units, int word) {
    return vreinterpretq_u32_s8(doubled_e2m1(units, word == 1));
  }
  BLOCKSCALE_CPU_INLINE static Words dot(Words weights, uint32_t word, Words sums) {
    return vreinterpretq_u32_s32(
        vdotq_s32(vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(weights), vreinterpretq_s8_u32(vdupq_n_u32(word))));
  }
  BLOCKSCALE_CPU_INLINE static Floats to_floats(Words sums) { return vcvtq_f32_s32(vreinterpretq_s32_u32(sums)); }
  template <int kBlock>
  BLOCKSCALE_CPU_INLINE static uint32_t start(const uint32_t* /*words*/) {
    return 0;
  }
};

}  // namespace

std::span<const Kernel> neon_dot_kernels() {
  static constexpr std::array kKernels{describe<NeonDot>("cpu_neon_int8", {Feature::kNeon, Feature::kNeonDot})};
  return kKernels;
}

}  // namespace blockscale::cpu
