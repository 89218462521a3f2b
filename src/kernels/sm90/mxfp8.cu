#include "kernels/sm90/kernel.cuh"

namespace blockscale::sm90 {

std::span<const Kernel> mxfp8_kernels() {
  static const std::array kKernels{Entry<Format::kMxfp8E4m3, DType::kBf16, kWide>::describe("sm90_mxfp8_bf16_t160"),
                                   Entry<Format::kMxfp8E4m3, DType::kBf16, kMiddle>::describe("sm90_mxfp8_bf16_t80"),
                                   Entry<Format::kMxfp8E4m3, DType::kBf16, kNarrow>::describe("sm90_mxfp8_bf16_t16"),
                                   Entry<Format::kMxfp8E4m3, DType::kF16, kWide>::describe("sm90_mxfp8_f16_t160"),
                                   Entry<Format::kMxfp8E4m3, DType::kF16, kMiddle>::describe("sm90_mxfp8_f16_t80"),
                                   Entry<Format::kMxfp8E4m3, DType::kF16, kNarrow>::describe("sm90_mxfp8_f16_t16")};
  return kKernels;
}

}  // namespace blockscale::sm90
