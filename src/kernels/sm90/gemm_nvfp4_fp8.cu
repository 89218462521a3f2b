#include "kernels/sm90/gemm.cuh"

namespace blockscale::sm90 {

std::span<const Kernel> gemm_nvfp4_fp8_kernels() { return gemm::entries<Format::kNvfp4, true>("sm90_nvfp4_fp8"); }

}  // namespace blockscale::sm90
