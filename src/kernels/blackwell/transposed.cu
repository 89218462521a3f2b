// The backward passes through the layout for quantized activations, on the portable kernel.
#include "kernels/blackwell/tile_layout.h"
#include "kernels/cuda/backward/portable.cuh"

namespace blockscale::blackwell {
namespace {

struct TilePlaces : TileLayout {
  static constexpr cuda::TermOffsets kTerms = cuda::bands::term_offsets({});
  static constexpr int kTileSteps = kScaledK / 16;

  constexpr int64_t codes(int row, int step) const {
    return codes_offset(row / kTaskRows * chunks() + step / kTileSteps) + line_of(row) * line_bytes() +
           code_bytes(format, 16) * (step % kTileSteps);
  }
  constexpr int64_t scale(int row, int block) const {
    return scales_offset(row / kTaskRows * chunks()) + tiled_scale_offset(line_of(row), block, 0);
  }
};

template <Format kFormat, DType kType>
Kernel of_tiles(std::string_view name) {
  return cuda::TransposedEntry<cuda::CodeReader<TilePlaces, kFormat, kType>, kType, kTilePacking>::describe(name,
                                                                                                            kFormat);
}

}  // namespace

std::span<const Kernel> transposed_kernels() {
  using enum Format;
  using enum DType;
  static const std::array kKernels{of_tiles<kMxfp4, kBf16>("blackwell_mxfp4_bf16_backward"),
                                   of_tiles<kMxfp4, kF16>("blackwell_mxfp4_f16_backward"),
                                   of_tiles<kNvfp4, kBf16>("blackwell_nvfp4_bf16_backward"),
                                   of_tiles<kNvfp4, kF16>("blackwell_nvfp4_f16_backward"),
                                   of_tiles<kMxfp8E4m3, kBf16>("blackwell_mxfp8_bf16_backward"),
                                   of_tiles<kMxfp8E4m3, kF16>("blackwell_mxfp8_f16_backward")};
  return kKernels;
}

}  // namespace blockscale::blackwell
