#include "kernels/sm80/product.cuh"

namespace blockscale::sm80 {

std::span<const Kernel> float_scales_kernels() { return entries<Format::kFp8, kNarrow, kMiddle>("sm80_fp8"); }

}  // namespace blockscale::sm80
