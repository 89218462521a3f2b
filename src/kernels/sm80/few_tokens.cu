// The few-token kernel without clusters or bulk copies.
#include "kernels/cuda/moe/few_entries.cuh"

namespace blockscale::sm80 {

struct FewTokens {
  static constexpr bool kClusters = false;
  static constexpr bool kFirstUseTest = true;

  static double estimate_us(const Problem& problem, const Device& device) {
    return cuda::few::rough_estimate_us(problem, device, kClusters);
  }
};

std::span<const Kernel> few_tokens_kernels() { return cuda::few::entries<FewTokens>("sm80"); }

}  // namespace blockscale::sm80
