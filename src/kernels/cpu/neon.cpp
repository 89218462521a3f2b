// NEON in FP32. One table look-up decodes 16 FP4 codes to small integers, and a fixed-point conversion makes floats.
#define BLOCKSCALE_CPU_TARGET
#include "kernels/cpu/neon.h"

namespace blockscale::cpu {
namespace {

struct Neon : NeonVectors {
  using Chunk = FloatChunk;
  static constexpr CoreRates kRates{.decode = 12e3, .multiply = 30e3};

  BLOCKSCALE_CPU_INLINE static Floats decode_e2m1(Words units, int word) {
    // Moves one byte of each lane to its top. An index of 255 gives zero.
    const Words top_byte = (Words{0, 4, 8, 12} + static_cast<uint32_t>(word / 2)) << 24 | 0xFFFFFF;
    const int8x16_t doubled = vqtbl1q_s8(doubled_e2m1(units, word % 2 == 1), vreinterpretq_u8_u32(top_byte));
    return vcvtq_n_f32_s32(vreinterpretq_s32_s8(doubled), 25);
  }
};

}  // namespace

std::span<const Kernel> neon_kernels() {
  static constexpr std::array kKernels{describe<Neon>("cpu_neon", {Feature::kNeon})};
  return kKernels;
}

}  // namespace blockscale::cpu
