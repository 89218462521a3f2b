// GEMM and the MoE layer with AVX-512. One permutation decodes 16 FP4 codes, since it reads only 4 bits of each index.
#include <immintrin.h>

#define BLOCKSCALE_CPU_TARGET [[gnu::target("avx512f,avx2,fma,f16c")]]
#include "kernels/cpu/driver.h"
#include "kernels/cpu/slab_product.h"

namespace blockscale::cpu {
namespace {

struct Avx512 {
  using Floats [[gnu::vector_size(64)]] = float;
  using Words [[gnu::vector_size(64)]] = uint32_t;
  using Halves [[gnu::vector_size(32)]] = uint16_t;
  static constexpr Tile kStreamTile{.vectors = 4, .rows = 6};
  static constexpr int kFp4StreamPasses = 2;
  static constexpr Tile kCachedTile{.vectors = 4, .rows = 6};

  BLOCKSCALE_CPU_INLINE static Floats broadcast(float value) { return _mm512_set1_ps(value); }
  BLOCKSCALE_CPU_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  BLOCKSCALE_CPU_INLINE static Words widen_bytes(const uint8_t* bytes) {
    return reinterpret_cast<Words>(_mm512_maskz_cvtepu8_epi32(kAllLanes, load_bytes(bytes)));
  }
  BLOCKSCALE_CPU_INLINE static Floats decode_e2m1(Words codes) {
    static constexpr auto kValues = decode_table<16>(e2m1());
    return _mm512_maskz_permutexvar_ps(kAllLanes, reinterpret_cast<__m512i>(codes), _mm512_loadu_ps(kValues.data()));
  }
  BLOCKSCALE_CPU_INLINE static Floats decode_e4m3(const uint8_t* codes) {
    return from_f16(e4m3_as_f16(sign_extend(codes))) * 256.0F;
  }
  BLOCKSCALE_CPU_INLINE static Floats decode_e5m2(const uint8_t* codes) { return from_f16(sign_extend(codes) << 8); }

 private:
  // The unmasked intrinsics give the same instructions, and a false warning of an uninitialised value in GCC 12.
  static constexpr __mmask16 kAllLanes = 0xFFFF;

  BLOCKSCALE_CPU_INLINE static __m128i load_bytes(const uint8_t* bytes) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
  }
  BLOCKSCALE_CPU_INLINE static Halves sign_extend(const uint8_t* bytes) {
    return reinterpret_cast<Halves>(_mm256_cvtepi8_epi16(load_bytes(bytes)));
  }
  BLOCKSCALE_CPU_INLINE static Floats from_f16(Halves bits) {
    return _mm512_maskz_cvtph_ps(kAllLanes, reinterpret_cast<__m256i>(bits));
  }
};

constexpr CoreRates kRates{.decode = 40e3, .multiply = 50e3};

}  // namespace

std::span<const Kernel> avx512_kernels() {
  static constexpr std::array kKernels{
      describe<multiply_slab<Avx512>, kRates>("cpu_avx512", {Feature::kAvx2, Feature::kAvx512})};
  return kKernels;
}

}  // namespace blockscale::cpu
