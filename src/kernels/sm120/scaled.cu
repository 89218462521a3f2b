// Packed weights times block-scaled activations.
#include "kernels/sm120/kernel.cuh"

namespace blockscale::sm120 {

std::span<const Kernel> scaled_kernels() {
  static const Entries kEntries = [] {
    Entries entries;
    for_each_scaled_packing([&]<class Pair>(Pair) {
      // At few slots the estimates tie and the first wins. The narrowest tile keeps the most weights in flight.
      entries.add_packed<Compiled<PackedJob<Pair, 64>, Schedule::kPingPong>>("pingpong64");
      // FP4's stages are so short that a warp on its own loses more between them than ping-pong gains between tasks.
      constexpr bool kCooperativeFirst = is_fp4(Pair::kB);
      for (const bool cooperative : {kCooperativeFirst, !kCooperativeFirst}) {
        cooperative ? entries.add_packed<Compiled<PackedJob<Pair, 128>, Schedule::kCooperative>>("cooperative128")
                    : entries.add_packed<Compiled<PackedJob<Pair, 128>, Schedule::kPingPong>>("pingpong128");
      }
    });
    return entries;
  }();
  return kEntries.kernels();
}

}  // namespace blockscale::sm120
