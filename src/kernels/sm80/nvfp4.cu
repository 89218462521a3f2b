#include "kernels/sm80/product.cuh"

namespace blockscale::sm80 {

std::span<const Kernel> nvfp4_kernels() { return entries<Format::kNvfp4, kNarrow, kMiddle, kWide>("sm80_nvfp4"); }

}  // namespace blockscale::sm80
