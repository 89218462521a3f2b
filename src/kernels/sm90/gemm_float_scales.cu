#include "kernels/sm90/gemm.cuh"

namespace blockscale::sm90 {

std::span<const Kernel> gemm_float_scales_kernels() { return gemm::entries<Format::kFp8>("sm90_fp8"); }

}  // namespace blockscale::sm90
