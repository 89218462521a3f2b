#include "kernels/sm90/gemm.cuh"

namespace blockscale::sm90 {

std::span<const Kernel> gemm_mxfp4_kernels() { return gemm::entries<Format::kMxfp4>("sm90_mxfp4"); }

}  // namespace blockscale::sm90
