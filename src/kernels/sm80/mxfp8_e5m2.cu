#include "kernels/sm80/product.cuh"

namespace blockscale::sm80 {

std::span<const Kernel> mxfp8_e5m2_kernels() {
  return entries<Format::kMxfp8E5m2, kNarrow, kMiddle>("sm80_mxfp8_e5m2");
}

}  // namespace blockscale::sm80
