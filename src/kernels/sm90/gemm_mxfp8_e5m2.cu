#include "kernels/sm90/gemm.cuh"

namespace blockscale::sm90 {

std::span<const Kernel> gemm_mxfp8_e5m2_kernels() { return gemm::entries<Format::kMxfp8E5m2>("sm90_mxfp8_e5m2"); }

}  // namespace blockscale::sm90
