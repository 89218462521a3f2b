// Hopper's few-token kernel, which has no instruction that Blackwell lacks.
#include "kernels/cuda/moe/few_entries.cuh"

namespace blockscale::blackwell {

struct FewTokens {
  static constexpr bool kClusters = true;
  static constexpr bool kFirstUseTest = true;

  static double estimate_us(const Problem& problem, const Device& device) {
    return cuda::few::rough_estimate_us(problem, device, kClusters);
  }
};

std::span<const Kernel> few_tokens_kernels() { return cuda::few::entries<FewTokens>("blackwell"); }

}  // namespace blockscale::blackwell
