// The backward passes through the layouts for FP8 activations, on the portable kernel.
#include "kernels/cuda/backward/portable.cuh"
#include "kernels/sm90/fp8_layout.h"

namespace blockscale::sm90 {
namespace {

using namespace cuda;

template <DType kType>
class Fp8BandReader {
 public:
  static TermOffsets term_offsets(const GroupShape& shape) { return {fp8::biases_offset(shape.rows)}; }

  __device__ Fp8BandReader(const GroupShape& shape, const std::byte* group) : shape_(shape), group_(group) {}

  __device__ static float multiplier() { return 1; }
  __device__ static float unit() { return 1; }
  static constexpr OddRowOffsets offsets(const GroupShape& shape) { return fp8::odd_row_offsets(shape); }

  __device__ void load(int row, int step) {
    using namespace fp8;
    const std::byte* const chunk = group_ + first_band_offset(shape_.rows, shape_.has_bias) +
                                   row / kBandRows * band_bytes(Format::kMxfp4, shape_.k) +
                                   step / kChunkSteps * kChunkBytes;
    step_ = step % kChunkSteps;
#pragma unroll
    for (int t = 0; t < 4; ++t) words_[t] = read_global<uint2>(chunk + word_offset(row % kBandRows, step_ / 2, t));
    scales_ = read_global<uint32_t>(chunk + scales_offset(Format::kMxfp4, row % kBandRows / 2));
    multipliers_ = read_global<float2>(group_ + row * sizeof(float));
  }

  __device__ void decode(RowPair& rows) const {
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const int row = index / 4;
      const int t = index % 4;
      const uint32_t scale = scales_ >> 8 * bands::scale_byte_index(row, step_ / 2) & 0xFF;
      const auto halves = fp8::decode_word(row == 0 ? words_[t].x : words_[t].y, scale);
      const uint32_t codes = step_ % 2 == 0 ? halves[0] : halves[1];
      const float multiplier = row == 0 ? multipliers_.x : multipliers_.y;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float2 elements = decode_pair<Format::kMxfp8E4m3>(codes >> 16 * i);
        rows[row][2 * t + i] = pack_pair<kType>(elements.x * multiplier, elements.y * multiplier);
      }
    }
  }

 private:
  const GroupShape& shape_;
  const std::byte* group_;
  uint2 words_[4]{};
  uint32_t scales_ = 0;
  float2 multipliers_{};
  int step_ = 0;
};

template <DType kType>
Kernel of_fp8_bands(std::string_view name) {
  return TransposedEntry<Fp8BandReader<kType>, kType, fp8::kPacking>::describe(name, Format::kMxfp4);
}

template <DType kType>
Kernel with_odd_rows(std::string_view name) {
  using Reader = OddRowReader<Fp8BandReader<kType>, Format::kMxfp4, kType>;
  return TransposedEntry<Reader, kType, fp8::kPackingWithOddRows>::describe(name, Format::kMxfp4);
}

template <DType kType>
Kernel of_rounded(std::string_view name) {
  return TransposedEntry<RoundedReader<kType>, kType, rounded::kE4m3Packing>::describe(name, Format::kNvfp4);
}

}  // namespace

std::span<const Kernel> transposed_fp8_kernels() {
  static const std::array kKernels{of_fp8_bands<DType::kBf16>("sm90_mxfp4_fp8_bf16_backward"),
                                   of_fp8_bands<DType::kF16>("sm90_mxfp4_fp8_f16_backward"),
                                   with_odd_rows<DType::kBf16>("sm90_mxfp4_fp8_bf16_patched_backward"),
                                   with_odd_rows<DType::kF16>("sm90_mxfp4_fp8_f16_patched_backward"),
                                   of_rounded<DType::kBf16>("sm90_nvfp4_fp8_bf16_backward"),
                                   of_rounded<DType::kF16>("sm90_nvfp4_fp8_f16_backward")};
  return kKernels;
}

}  // namespace blockscale::sm90
