// AVX-512 in FP32. One permutation decodes 16 FP4 codes, since it reads only 4 bits of each index.
#define BLOCKSCALE_CPU_TARGET [[gnu::target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")]]
#include "kernels/cpu/avx512.h"

namespace blockscale::cpu {
namespace {

struct Avx512 : Avx512Vectors {
  using Chunk = FloatChunk;
  static constexpr Tile kStreamTile{.vectors = 4, .rows = 6};
  static constexpr int kFp4StreamPasses = 2;
  static constexpr Tile kCachedTile{.vectors = 4, .rows = 6};
  static constexpr CoreRates kRates{.decode = 40e3, .multiply = 50e3};

  BLOCKSCALE_CPU_INLINE static Floats decode_e2m1(Words units, int word) {
    static constexpr auto kValues = decode_table<16>(e2m1());
    return _mm512_maskz_permutexvar_ps(kAllLanes, reinterpret_cast<__m512i>(units >> (4 * word)),
                                       _mm512_loadu_ps(kValues.data()));
  }
};

}  // namespace

std::span<const Kernel> avx512_kernels() {
  static constexpr std::array kKernels{describe<Avx512>("cpu_avx512", {Feature::kAvx2, Feature::kAvx512})};
  return kKernels;
}

}  // namespace blockscale::cpu
