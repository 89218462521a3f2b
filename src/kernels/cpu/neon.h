// What the two NEON kernels share: their vectors, and the decoding of scales.
#pragma once

#include <arm_neon.h>

#include "kernels/cpu/routines.h"

namespace blockscale::cpu {

// Always inlined, so it may be compiled for another target in each file.
struct NeonVectors {
  using Floats = float32x4_t;
  using Words = uint32x4_t;
  static constexpr Tile kStreamTile{.vectors = 4, .rows = 3};
  static constexpr int kFp4StreamPasses = 1;
  static constexpr Tile kCachedTile{.vectors = 4, .rows = 4};

  BLOCKSCALE_CPU_INLINE static Floats broadcast(float value) { return vdupq_n_f32(value); }
  BLOCKSCALE_CPU_INLINE static Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  BLOCKSCALE_CPU_INLINE static Words widen_bytes(const uint8_t* bytes) {
    return vmovl_u16(vget_low_u16(vmovl_u8(load_four(bytes))));
  }
  BLOCKSCALE_CPU_INLINE static Floats decode_e4m3(const uint8_t* codes) {
    return from_f16(e4m3_as_f16(sign_extend(codes))) * 256.0F;
  }
  BLOCKSCALE_CPU_INLINE static Floats decode_e5m2(const uint8_t* codes) { return from_f16(sign_extend(codes) << 8); }

  // Twice the value of each low nibble, or of each high one.
  BLOCKSCALE_CPU_INLINE static int8x16_t doubled_e2m1(Words units, bool high) {
    const uint8x16_t bytes = vreinterpretq_u8_u32(units);
    return vqtbl1q_s8(vld1q_s8(kDoubledE2m1<0>.data()), high ? bytes >> 4 : bytes & 0xF);
  }

 private:
  BLOCKSCALE_CPU_INLINE static uint8x8_t load_four(const uint8_t* bytes) {
    uint32_t word = 0;
    std::memcpy(&word, bytes, sizeof(word));
    return vcreate_u8(word);
  }
  BLOCKSCALE_CPU_INLINE static uint16x4_t sign_extend(const uint8_t* bytes) {
    return vreinterpret_u16_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_four(bytes)))));
  }
  BLOCKSCALE_CPU_INLINE static Floats from_f16(uint16x4_t bits) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }
};

}  // namespace blockscale::cpu
