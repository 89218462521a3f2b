// AVX2, FMA and F16C: in FP32, and on 8-bit activations.
#include <immintrin.h>

#define BLOCKSCALE_CPU_TARGET [[gnu::target("avx2,fma,f16c")]]
#include "kernels/cpu/routines.h"

namespace blockscale::cpu {
namespace {

// A permutation reads three bits of an FP4 code, which give the magnitude. XOR with the code, shifted to the top of
// the word, then sets the sign; the table cancels the three other bits that this flips.
constexpr std::array<uint32_t, 8> kE2m1Magnitudes = [] {
  std::array<uint32_t, 8> table{};
  for (uint32_t code = 0; code < table.size(); ++code) table[code] = float_bits(decode(code, e2m1())) ^ code << 28;
  return table;
}();

struct Avx2Vectors {
  using Floats [[gnu::vector_size(32)]] = float;
  using Words [[gnu::vector_size(32)]] = uint32_t;
  using Halves [[gnu::vector_size(16)]] = uint16_t;

  BLOCKSCALE_CPU_INLINE static Floats broadcast(float value) { return _mm256_set1_ps(value); }
  BLOCKSCALE_CPU_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
  BLOCKSCALE_CPU_INLINE static Words widen_bytes(const uint8_t* bytes) {
    return reinterpret_cast<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes)));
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

struct Avx2 : Avx2Vectors {
  using Chunk = FloatChunk;
  static constexpr Tile kStreamTile{.vectors = 2, .rows = 5};
  static constexpr int kFp4StreamPasses = 1;
  static constexpr Tile kCachedTile{.vectors = 2, .rows = 6};
  static constexpr CoreRates kRates{.decode = 22e3, .multiply = 40e3};

  BLOCKSCALE_CPU_INLINE static Floats decode_e2m1(Words units, int word) {
    const Words codes = units >> (4 * word);
    const __m256i table = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(kE2m1Magnitudes.data()));
    const __m256i magnitudes = _mm256_permutevar8x32_epi32(table, reinterpret_cast<__m256i>(codes));
    return reinterpret_cast<Floats>(reinterpret_cast<Words>(magnitudes) ^ codes << 28);
  }
};

// A lane holds two 16-bit sums for a whole block. With the weights' offset they wrap around, but once it has cancelled
// each is at most 16 x 12 x 127.
struct Avx2Int8 : Avx2Vectors {
  using Chunk = Int8Chunk;
  static constexpr Tile kStreamTile{.vectors = 2, .rows = 4};
  static constexpr int kFp4StreamPasses = 1;
  static constexpr Tile kCachedTile{.vectors = 2, .rows = 5};
  static constexpr CoreRates kRates{.decode = 80e3, .multiply = 110e3};

  BLOCKSCALE_CPU_INLINE static Words decode_e2m1(Words units, int word) {
    const __m256i table = _mm256_broadcastsi128_si256(load_bytes(kDoubledE2m1<kUnsignedOffset>.data()));
    return reinterpret_cast<Words>(
        _mm256_shuffle_epi8(table, reinterpret_cast<__m256i>(units >> (4 * word) & kLowNibbles)));
  }
  BLOCKSCALE_CPU_INLINE static Words dot(Words weights, uint32_t word, Words sums) {
    const __m256i pairs =
        _mm256_maddubs_epi16(reinterpret_cast<__m256i>(weights), _mm256_set1_epi32(static_cast<int>(word)));
    asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(pairs));  // Or GCC reorders the additions, and runs out of registers.
    return sums;
  }
  BLOCKSCALE_CPU_INLINE static Floats to_floats(Words sums) {
    return _mm256_cvtepi32_ps(_mm256_madd_epi16(reinterpret_cast<__m256i>(sums), _mm256_set1_epi16(1)));
  }
  template <int kBlock>
  BLOCKSCALE_CPU_INLINE static uint32_t start(const uint32_t* words) {
    __m128i sums = _mm_setzero_si128();
    for (int col = 0; col < kBlock; col += 16) {
      sums = _mm_sub_epi16(sums, _mm_maddubs_epi16(_mm_set1_epi8(kUnsignedOffset), load_bytes(words + col / 4)));
    }
    sums = _mm_add_epi16(sums, _mm_srli_si128(sums, 8));
    return _mm_cvtsi128_si32(_mm_add_epi16(sums, _mm_srli_si128(sums, 4)));
  }

 private:
  BLOCKSCALE_CPU_INLINE static __m128i load_bytes(const void* bytes) {
    return _mm_loadu_si128(static_cast<const __m128i*>(bytes));
  }
};

}  // namespace

std::span<const Kernel> avx2_kernels() {
  static constexpr std::array kKernels{describe<Avx2>("cpu_avx2", {Feature::kAvx2}),
                                       describe<Avx2Int8>("cpu_avx2_int8", {Feature::kAvx2})};
  return kKernels;
}

}  // namespace blockscale::cpu
