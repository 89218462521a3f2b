// The portable backward passes through the layouts that every GPU has.
#include "kernels/cuda/backward/portable.cuh"
#include "kernels/sm80/exact_packing.h"

namespace blockscale::sm80 {
namespace {

struct ExactPlaces : ExactLayout {
  static constexpr cuda::TermOffsets kTerms{kBiasOffset, 0};

  constexpr int64_t codes(int row, int step) const { return codes_offset(row) + code_bytes(format, 16) * step; }
  constexpr int64_t scale(int row, int block) const { return scales_offset(row) + block; }
};

template <Format kFormat, DType kType>
Kernel of_bands(std::string_view name) {
  return cuda::TransposedEntry<cuda::BandReader<kFormat, kType>, kType, cuda::bands::kPacking>::describe(name, kFormat);
}

template <DType kType>
Kernel of_float_scales(std::string_view name) {
  return cuda::TransposedEntry<cuda::FloatScaleReader<kType>, kType, cuda::bands::kFloatScalePacking>::describe(
      name, Format::kFp8);
}

template <Format kFormat, DType kType>
Kernel of_exact(std::string_view name) {
  return cuda::TransposedEntry<cuda::CodeReader<ExactPlaces, kFormat, kType>, kType, kExactPacking>::describe(name,
                                                                                                              kFormat);
}

}  // namespace

std::span<const Kernel> transposed_kernels() {
  using enum Format;
  using enum DType;
  static const std::array kKernels{of_bands<kMxfp4, kBf16>("sm80_mxfp4_bf16_backward"),
                                   of_bands<kMxfp4, kF16>("sm80_mxfp4_f16_backward"),
                                   of_bands<kNvfp4, kBf16>("sm80_nvfp4_bf16_backward"),
                                   of_bands<kNvfp4, kF16>("sm80_nvfp4_f16_backward"),
                                   of_bands<kMxfp8E4m3, kBf16>("sm80_mxfp8_bf16_backward"),
                                   of_bands<kMxfp8E4m3, kF16>("sm80_mxfp8_f16_backward"),
                                   of_float_scales<kBf16>("sm80_fp8_bf16_backward"),
                                   of_float_scales<kF16>("sm80_fp8_f16_backward"),
                                   of_exact<kMxfp4, kBf16>("sm80_exact_mxfp4_bf16_backward"),
                                   of_exact<kMxfp4, kF16>("sm80_exact_mxfp4_f16_backward"),
                                   of_exact<kNvfp4, kBf16>("sm80_exact_nvfp4_bf16_backward"),
                                   of_exact<kNvfp4, kF16>("sm80_exact_nvfp4_f16_backward"),
                                   of_exact<kMxfp8E4m3, kBf16>("sm80_exact_mxfp8_bf16_backward"),
                                   of_exact<kMxfp8E4m3, kF16>("sm80_exact_mxfp8_f16_backward"),
                                   of_exact<kMxfp8E5m2, kBf16>("sm80_exact_mxfp8_e5m2_bf16_backward"),
                                   of_exact<kMxfp8E5m2, kF16>("sm80_exact_mxfp8_e5m2_f16_backward")};
  return kKernels;
}

}  // namespace blockscale::sm80
