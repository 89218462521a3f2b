#include "kernels/sm90/gemm.cuh"

namespace blockscale::sm90 {

std::span<const Kernel> gemm_mxfp8_kernels() { return gemm::entries<Format::kMxfp8E4m3>("sm90_mxfp8"); }

}  // namespace blockscale::sm90
