// Packed weights times block-scaled activations.
#include "kernels/sm100/kernel.cuh"

namespace blockscale::sm100 {

std::span<const Kernel> scaled_kernels() {
  static const Entries kEntries = [] {
    Entries entries;
    for_each_scaled_packing([&]<class Pair>(Pair) {
      using Deep = typename Pair::Deepest;
      entries.add_packed<Compiled<PackedJob<Deep, 32>>>("t32");
      entries.add_packed<Compiled<PackedJob<Deep, 128, Sharing::kMulticast>>>("t128");
      entries.add_packed<Compiled<PackedJob<Deep, 256, Sharing::kPair>>>("pair256");
    });
    return entries;
  }();
  return kEntries.kernels();
}

}  // namespace blockscale::sm100
