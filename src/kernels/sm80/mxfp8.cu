#include "kernels/sm80/product.cuh"

namespace blockscale::sm80 {

std::span<const Kernel> mxfp8_kernels() { return entries<Format::kMxfp8E4m3, kNarrow, kMiddle, kWide>("sm80_mxfp8"); }

}  // namespace blockscale::sm80
