#include "kernels/sm90/kernel.cuh"

namespace blockscale::sm90 {

std::span<const Kernel> nvfp4_fp8_kernels() {
  static const std::array kKernels{
      Entry<Format::kNvfp4, DType::kBf16, kWide.on_fp8()>::describe("sm90_nvfp4_fp8_bf16_t160"),
      Entry<Format::kNvfp4, DType::kBf16, kMiddle.on_fp8()>::describe("sm90_nvfp4_fp8_bf16_t80"),
      Entry<Format::kNvfp4, DType::kBf16, kNarrow.on_fp8()>::describe("sm90_nvfp4_fp8_bf16_t16"),
      Entry<Format::kNvfp4, DType::kF16, kWide.on_fp8()>::describe("sm90_nvfp4_fp8_f16_t160"),
      Entry<Format::kNvfp4, DType::kF16, kMiddle.on_fp8()>::describe("sm90_nvfp4_fp8_f16_t80"),
      Entry<Format::kNvfp4, DType::kF16, kNarrow.on_fp8()>::describe("sm90_nvfp4_fp8_f16_t16")};
  return kKernels;
}

}  // namespace blockscale::sm90
