// Two block-scaled matrices.
#include "kernels/sm120/kernel.cuh"

namespace blockscale::sm120 {

std::span<const Kernel> matmul_kernels() {
  static const Entries kEntries = [] {
    Entries entries;
    for_each_matmul_pair([&]<class Pair>(Pair) {
      entries.add_matmul<Compiled<MatmulJob<Pair, kTaskRows>, Schedule::kPingPong>>("pingpong128");
      entries.add_matmul<Compiled<MatmulJob<Pair, kTaskRows>, Schedule::kCooperative>>("cooperative128");
      entries.add_matmul<Compiled<MatmulJob<Pair, 64>, Schedule::kPingPong>>("pingpong128_a64");
    });
    return entries;
  }();
  return kEntries.kernels();
}

}  // namespace blockscale::sm120
