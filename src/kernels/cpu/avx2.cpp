// GEMM and the MoE layer with AVX2, FMA and F16C.
#include <immintrin.h>

#define BLOCKSCALE_CPU_TARGET [[gnu::target("avx2,fma,f16c")]]
#include "kernels/cpu/driver.h"
#include "kernels/cpu/slab_product.h"

namespace blockscale::cpu {
namespace {

// A permutation reads three bits of an FP4 code, which give the magnitude. XOR with the code, shifted to the top of
// the word, then sets the sign; the table cancels the three other bits that this flips.
constexpr std::array<uint32_t, 8> kE2m1Magnitudes = [] {
  std::array<uint32_t, 8> table{};
  for (uint32_t code = 0; code < table.size(); ++code) table[code] = float_bits(decode(code, e2m1())) ^ code << 28;
  return table;
}();

struct Avx2 {
  using Floats [[gnu::vector_size(32)]] = float;
  using Words [[gnu::vector_size(32)]] = uint32_t;
  using Halves [[gnu::vector_size(16)]] = uint16_t;
  static constexpr Tile kStreamTile{.vectors = 2, .rows = 5};
  static constexpr int kFp4StreamPasses = 1;
  static constexpr Tile kCachedTile{.vectors = 2, .rows = 6};

  BLOCKSCALE_CPU_INLINE static Floats broadcast(float value) { return _mm256_set1_ps(value); }
  BLOCKSCALE_CPU_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  BLOCKSCALE_CPU_INLINE static Words widen_bytes(const uint8_t* bytes) {
    return reinterpret_cast<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes)));
  }
  BLOCKSCALE_CPU_INLINE static Floats decode_e2m1(Words codes) {
    const __m256i table = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(kE2m1Magnitudes.data()));
    const __m256i magnitudes = _mm256_permutevar8x32_epi32(table, reinterpret_cast<__m256i>(codes));
    return reinterpret_cast<Floats>(reinterpret_cast<Words>(magnitudes) ^ codes << 28);
  }
  BLOCKSCALE_CPU_INLINE static Floats decode_e4m3(const uint8_t* codes) {
    return from_f16(e4m3_as_f16(sign_extend(codes))) * 256.0F;
  }
  BLOCKSCALE_CPU_INLINE static Floats decode_e5m2(const uint8_t* codes) { return from_f16(sign_extend(codes) << 8); }

 private:
  BLOCKSCALE_CPU_INLINE static Halves sign_extend(const uint8_t* bytes) {
    return reinterpret_cast<Halves>(_mm_cvtepi8_epi16(_mm_loadu_si64(bytes)));
  }
  BLOCKSCALE_CPU_INLINE static Floats from_f16(Halves bits) { return _mm256_cvtph_ps(reinterpret_cast<__m128i>(bits)); }
};

constexpr CoreRates kRates{.decode = 22e3, .multiply = 40e3};

}  // namespace

std::span<const Kernel> avx2_kernels() {
  static constexpr std::array kKernels{describe<multiply_slab<Avx2>, kRates>("cpu_avx2", {Feature::kAvx2})};
  return kKernels;
}

}  // namespace blockscale::cpu
