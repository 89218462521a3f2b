// FP8 weights with float scales, times 16-bit activations.
#include "kernels/sm90/kernel.cuh"

namespace blockscale::sm90 {

// As kWide, with fewer accumulators, since the scales take registers too.
inline constexpr Tiling kWideWithScales{.warpgroups = 2, .pairs = 2, .k_ways = 1, .max_slots = 128, .gathers = true};

std::span<const Kernel> float_scales_kernels() {
  static const std::array kKernels{Entry<Format::kFp8, DType::kBf16, kWideWithScales>::describe("sm90_fp8_bf16_t128"),
                                   Entry<Format::kFp8, DType::kBf16, kMiddle>::describe("sm90_fp8_bf16_t80"),
                                   Entry<Format::kFp8, DType::kBf16, kNarrow>::describe("sm90_fp8_bf16_t16"),
                                   Entry<Format::kFp8, DType::kF16, kWideWithScales>::describe("sm90_fp8_f16_t128"),
                                   Entry<Format::kFp8, DType::kF16, kMiddle>::describe("sm90_fp8_f16_t80"),
                                   Entry<Format::kFp8, DType::kF16, kNarrow>::describe("sm90_fp8_f16_t16")};
  return kKernels;
}

}  // namespace blockscale::sm90
