// Packed weights times block-scaled activations.
#include "kernels/sm100/kernel.cuh"

namespace blockscale::sm100 {

std::span<const Kernel> scaled_kernels() {
  static const Entries kEntries = [] {
    Entries entries("sm100");
    for_each_scaled_packing([&]<class Pair>(Pair) {
      entries.add_packed<Compiled<PackedJob<Pair, 32, 1>>>("t32");
      entries.add_packed<Compiled<PackedJob<Pair, 128, 2>>>("t128");
    });
    return entries;
  }();
  return kEntries.kernels();
}

}  // namespace blockscale::sm100
