// The few-token kernel, under its fitted cost model.
#include "kernels/cuda/moe/few_entries.cuh"
#include "kernels/sm90/planner.h"

namespace blockscale::sm90 {

struct FewTokens {
  static constexpr bool kClusters = true;
  static constexpr bool kFirstUseTest = false;

  static double estimate_us(const Problem& problem, const Device& device) {
    return few_tokens_estimate_us(problem, cuda::few::cluster_ctas(problem, device), device);
  }
};

std::span<const Kernel> few_tokens_kernels() { return cuda::few::entries<FewTokens>("sm90"); }

}  // namespace blockscale::sm90
