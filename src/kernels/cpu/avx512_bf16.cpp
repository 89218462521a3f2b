// AVX-512 on pairs of BF16, which holds every FP4 value: a permutation decodes 32 codes, and an instruction multiplies
// them. The products are exact and the sums FP32, but the instruction reads and writes subnormals as zero.
#define BLOCKSCALE_CPU_TARGET [[gnu::target("avx512bf16,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")]]
#include "kernels/cpu/avx512.h"

namespace blockscale::cpu {
namespace {

// The permutation reads five bits, and the fifth is the next code's.
constexpr std::array<uint16_t, 32> kE2m1Twice = [] {
  std::array<uint16_t, 32> table{};
  for (uint32_t index = 0; index < table.size(); ++index) table[index] = float_to_bf16(decode(index % 16, e2m1()));
  return table;
}();

struct Avx512Bf16 : Avx512Vectors {
  using Chunk = Bf16Chunk;
  static constexpr Tile kStreamTile{.vectors = 2, .rows = 6};
  static constexpr int kFp4StreamPasses = 2;
  static constexpr Tile kCachedTile{.vectors = 4, .rows = 3};
  static constexpr CoreRates kRates{.decode = 80e3, .multiply = 100e3};

  BLOCKSCALE_CPU_INLINE static Words decode_e2m1(Words units, int word) {
    return reinterpret_cast<Words>(_mm512_permutexvar_epi16(reinterpret_cast<__m512i>(units >> (4 * word)),
                                                            _mm512_loadu_si512(kE2m1Twice.data())));
  }
  BLOCKSCALE_CPU_INLINE static Floats dot(Words weights, uint32_t word, Floats sums) {
    return _mm512_dpbf16_ps(sums, reinterpret_cast<__m512bh>(weights), reinterpret_cast<__m512bh>(broadcast(word)));
  }
};

}  // namespace

std::span<const Kernel> avx512_bf16_kernels() {
  static constexpr std::array kKernels{
      describe<Avx512Bf16>("cpu_avx512_bf16", {Feature::kAvx2, Feature::kAvx512, Feature::kAvx512Bf16})};
  return kKernels;
}

}  // namespace blockscale::cpu
