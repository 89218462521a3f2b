#include "kernels/sm90/kernel.cuh"

namespace blockscale::sm90 {

std::span<const Kernel> mxfp4_kernels() {
  static const std::array kKernels{Entry<Format::kMxfp4, DType::kBf16, kWide>::describe("sm90_mxfp4_bf16_t160"),
                                   Entry<Format::kMxfp4, DType::kBf16, kMiddle>::describe("sm90_mxfp4_bf16_t80"),
                                   Entry<Format::kMxfp4, DType::kBf16, kNarrow>::describe("sm90_mxfp4_bf16_t16"),
                                   Entry<Format::kMxfp4, DType::kF16, kWide>::describe("sm90_mxfp4_f16_t160"),
                                   Entry<Format::kMxfp4, DType::kF16, kMiddle>::describe("sm90_mxfp4_f16_t80"),
                                   Entry<Format::kMxfp4, DType::kF16, kNarrow>::describe("sm90_mxfp4_f16_t16")};
  return kKernels;
}

}  // namespace blockscale::sm90
