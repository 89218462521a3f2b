// Packed weights times 16-bit activations, which are not quantized.
#include "kernels/sm120/kernel.cuh"

namespace blockscale::sm120 {

std::span<const Kernel> decoded_kernels() {
  static const Entries kEntries = [] {
    Entries entries;
    for_each_decoded_packing([&]<class Pair>(Pair) {
      // At few slots the estimates tie and the first wins. The narrowest tile keeps the most weights in flight.
      entries.add_packed<Compiled<PackedJob<Pair, 64>, Schedule::kPingPong>>("pingpong64");
      entries.add_packed<Compiled<PackedJob<Pair, 128>, Schedule::kCooperative>>("cooperative128");
    });
    return entries;
  }();
  return kEntries.kernels();
}

}  // namespace blockscale::sm120
