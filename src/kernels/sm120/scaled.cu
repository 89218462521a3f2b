// Packed weights times block-scaled activations.
#include "kernels/sm120/kernel.cuh"

namespace blockscale::sm120 {

std::span<const Kernel> scaled_kernels() {
  static const Entries kEntries = [] {
    Entries entries("sm120");
    for_each_scaled_packing([&]<class Pair>(Pair) {
      // At few slots the estimates tie and the first wins. The narrowest tile keeps the most weights in flight.
      entries.add_packed<Compiled<PackedJob<Pair, 64>, Schedule::kPingPong>>("pingpong64");
      entries.add_packed<Compiled<PackedJob<Pair, 128>, Schedule::kPingPong>>("pingpong128");
      entries.add_packed<Compiled<PackedJob<Pair, 128>, Schedule::kCooperative>>("cooperative128");
    });
    return entries;
  }();
  return kEntries.kernels();
}

}  // namespace blockscale::sm120
