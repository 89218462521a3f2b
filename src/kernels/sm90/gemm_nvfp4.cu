#include "kernels/sm90/gemm.cuh"

namespace blockscale::sm90 {

std::span<const Kernel> gemm_nvfp4_kernels() { return gemm::entries<Format::kNvfp4>("sm90_nvfp4"); }

}  // namespace blockscale::sm90
