// Packed weights times 16-bit activations, which are not quantized.
#include "kernels/sm100/kernel.cuh"

namespace blockscale::sm100 {

std::span<const Kernel> decoded_kernels() {
  static const Entries kEntries = [] {
    Entries entries;
    for_each_decoded_packing([&]<class Pair>(Pair) {
      entries.add_packed<Compiled<PackedJob<typename Pair::Deepest, 32>>>("t32");
      entries.add_packed<Compiled<PackedJob<Pair, 128, Sharing::kMulticast>>>("t128");
      // Wider accumulators would leave too few columns for the decoded weights.
      entries.add_packed<Compiled<PackedJob<Pair, 192, Sharing::kPair>>>("pair192");
    });
    return entries;
  }();
  return kEntries.kernels();
}

}  // namespace blockscale::sm100
