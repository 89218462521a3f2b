#include "kernels/sm80/product.cuh"

namespace blockscale::sm80 {

std::span<const Kernel> mxfp4_kernels() { return entries<Format::kMxfp4, kNarrow, kMiddle, kWide>("sm80_mxfp4"); }

}  // namespace blockscale::sm80
