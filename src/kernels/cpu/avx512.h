// What the three AVX-512 kernels share: their vectors, and the decoding of scales.
#pragma once

#include <immintrin.h>

#include "kernels/cpu/routines.h"

namespace blockscale::cpu {

// Always inlined, so it may be compiled for another target in each file.
struct Avx512Vectors {
  using Floats [[gnu::vector_size(64)]] = float;
  using Words [[gnu::vector_size(64)]] = uint32_t;
  using Halves [[gnu::vector_size(32)]] = uint16_t;

  // The unmasked intrinsics give the same instructions, and a false warning of an uninitialised value in GCC 12.
  static constexpr __mmask16 kAllLanes = 0xFFFF;

  BLOCKSCALE_CPU_INLINE static Floats broadcast(float value) { return _mm512_set1_ps(value); }
  BLOCKSCALE_CPU_INLINE static __m512i broadcast(uint32_t word) { return _mm512_set1_epi32(static_cast<int>(word)); }
  BLOCKSCALE_CPU_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
  BLOCKSCALE_CPU_INLINE static Words widen_bytes(const uint8_t* bytes) {
    return reinterpret_cast<Words>(_mm512_maskz_cvtepu8_epi32(kAllLanes, load_bytes(bytes)));
  }
  // Zero becomes 2^-127 and infinity NaN. Each digit says what a class of floats becomes: 0 is the first operand, 1 is
  // itself, and 3 is NaN.
  BLOCKSCALE_CPU_INLINE static Floats mend_e8m0(Floats powers) {
    return _mm512_fixupimm_ps(broadcast(decode_e8m0(0)), powers, broadcast(0x11311011U), 0);
  }
  BLOCKSCALE_CPU_INLINE static Floats decode_e4m3(const uint8_t* codes) {
    return from_f16(e4m3_as_f16(sign_extend(codes))) * 256.0F;
  }
  BLOCKSCALE_CPU_INLINE static Floats decode_e5m2(const uint8_t* codes) { return from_f16(sign_extend(codes) << 8); }

  BLOCKSCALE_CPU_INLINE static __m128i load_bytes(const void* bytes) {
    return _mm_loadu_si128(static_cast<const __m128i*>(bytes));
  }
  BLOCKSCALE_CPU_INLINE static Halves sign_extend(const uint8_t* bytes) {
    return reinterpret_cast<Halves>(_mm256_cvtepi8_epi16(load_bytes(bytes)));
  }
  BLOCKSCALE_CPU_INLINE static Floats from_f16(Halves bits) {
    return _mm512_maskz_cvtph_ps(kAllLanes, reinterpret_cast<__m256i>(bits));
  }
};

}  // namespace blockscale::cpu
