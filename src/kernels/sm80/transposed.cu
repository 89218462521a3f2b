// The portable backward passes through the layouts that every GPU has.
#include "kernels/cuda/backward/portable.cuh"

namespace blockscale::sm80 {
namespace {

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
Kernel with_odd_rows(std::string_view name) {
  using Reader = cuda::OddRowReader<cuda::BandReader<kFormat, kType>, kFormat, kType>;
  return cuda::TransposedEntry<Reader, kType, cuda::bands::kPackingWithOddRows>::describe(name, kFormat);
}

template <DType kType>
Kernel of_rounded(std::string_view name) {
  return cuda::TransposedEntry<cuda::RoundedReader<kType>, kType, cuda::rounded::kInt8Packing>::describe(
      name, Format::kNvfp4);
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
                                   of_bands<kMxfp8E5m2, kBf16>("sm80_mxfp8_e5m2_bf16_backward"),
                                   of_bands<kMxfp8E5m2, kF16>("sm80_mxfp8_e5m2_f16_backward"),
                                   of_rounded<kBf16>("sm80_nvfp4_int8_bf16_backward"),
                                   of_rounded<kF16>("sm80_nvfp4_int8_f16_backward"),
                                   of_float_scales<kBf16>("sm80_fp8_bf16_backward"),
                                   of_float_scales<kF16>("sm80_fp8_f16_backward"),
                                   with_odd_rows<kMxfp4, kBf16>("sm80_mxfp4_bf16_patched_backward"),
                                   with_odd_rows<kMxfp4, kF16>("sm80_mxfp4_f16_patched_backward"),
                                   with_odd_rows<kNvfp4, kBf16>("sm80_nvfp4_bf16_patched_backward"),
                                   with_odd_rows<kNvfp4, kF16>("sm80_nvfp4_f16_patched_backward"),
                                   with_odd_rows<kMxfp8E4m3, kBf16>("sm80_mxfp8_bf16_patched_backward"),
                                   with_odd_rows<kMxfp8E4m3, kF16>("sm80_mxfp8_f16_patched_backward"),
                                   with_odd_rows<kMxfp8E5m2, kBf16>("sm80_mxfp8_e5m2_bf16_patched_backward"),
                                   with_odd_rows<kMxfp8E5m2, kF16>("sm80_mxfp8_e5m2_f16_patched_backward")};
  return kKernels;
}

}  // namespace blockscale::sm80
