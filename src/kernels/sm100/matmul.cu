// Two block-scaled matrices.
#include "kernels/sm100/kernel.cuh"

namespace blockscale::sm100 {

std::span<const Kernel> matmul_kernels() {
  static const Entries kEntries = [] {
    Entries entries;
    for_each_matmul_pair([&]<class Pair>(Pair) {
      using Deep = typename Pair::Deepest;
      entries.add_matmul<Compiled<MatmulJob<Deep, kTaskRows, Sharing::kMulticast>>>("t128");
      entries.add_matmul<Compiled<MatmulJob<Deep, kTaskRows, Sharing::kPair>>>("pair256");
    });
    return entries;
  }();
  return kEntries.kernels();
}

}  // namespace blockscale::sm100
