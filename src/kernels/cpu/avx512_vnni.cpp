// AVX-512 on 8-bit activations: a byte shuffle decodes 64 FP4 codes, and one instruction multiplies them.
#define BLOCKSCALE_CPU_TARGET [[gnu::target("avx512vnni,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma,f16c")]]
#include "kernels/cpu/avx512.h"

namespace blockscale::cpu {
namespace {

struct Avx512Vnni : Avx512Vectors {
  using Chunk = Int8Chunk;
  static constexpr Tile kStreamTile{.vectors = 2, .rows = 6};
  static constexpr int kFp4StreamPasses = 4;
  static constexpr Tile kCachedTile{.vectors = 4, .rows = 3};
  static constexpr CoreRates kRates{.decode = 120e3, .multiply = 170e3};

  BLOCKSCALE_CPU_INLINE static Words decode_e2m1(Words units, int word) {
    const __m512i table = _mm512_maskz_broadcast_i32x4(kAllLanes, load_bytes(kDoubledE2m1<kUnsignedOffset>.data()));
    return reinterpret_cast<Words>(
        _mm512_shuffle_epi8(table, reinterpret_cast<__m512i>(units >> (4 * word) & kLowNibbles)));
  }
  // In assembly, because with the intrinsic GCC 12 copies each sum to another register and back.
  BLOCKSCALE_CPU_INLINE static Words dot(Words weights, uint32_t word, Words sums) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(broadcast(word)));
    return sums;
  }
  BLOCKSCALE_CPU_INLINE static Floats to_floats(Words sums) {
    return _mm512_maskz_cvtepi32_ps(kAllLanes, reinterpret_cast<__m512i>(sums));
  }
  template <int kBlock>
  BLOCKSCALE_CPU_INLINE static uint32_t start(const uint32_t* words) {
    __m128i sums = _mm_setzero_si128();
    for (int col = 0; col < kBlock; col += 16)
      sums = _mm_dpbusd_epi32(sums, _mm_set1_epi8(kUnsignedOffset), load_bytes(words + col / 4));
    sums = _mm_hadd_epi32(sums, sums);
    return -_mm_cvtsi128_si32(_mm_hadd_epi32(sums, sums));
  }
};

}  // namespace

std::span<const Kernel> avx512_vnni_kernels() {
  static constexpr std::array kKernels{
      describe<Avx512Vnni>("cpu_avx512_int8", {Feature::kAvx2, Feature::kAvx512, Feature::kAvx512Vnni})};
  return kKernels;
}

}  // namespace blockscale::cpu
