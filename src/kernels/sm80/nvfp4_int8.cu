#include "kernels/sm80/product.cuh"

namespace blockscale::sm80 {

std::span<const Kernel> nvfp4_int8_kernels() {
  return entries<Format::kNvfp4, kNarrowInt8, kMiddleInt8>("sm80_nvfp4_int8");
}

}  // namespace blockscale::sm80
