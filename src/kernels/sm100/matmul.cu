// Two block-scaled matrices.
#include "kernels/sm100/kernel.cuh"

namespace blockscale::sm100 {

std::span<const Kernel> matmul_kernels() {
  static const Entries kEntries = [] {
    Entries entries("sm100");
    for_each_matmul_pair([&]<class Pair>(Pair) { entries.add_matmul<Compiled<MatmulJob<Pair, 2>>>("t128"); });
    return entries;
  }();
  return kEntries.kernels();
}

}  // namespace blockscale::sm100
