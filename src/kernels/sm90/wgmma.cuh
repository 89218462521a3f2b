// wgmma with A (64 weight rows) in registers, B (N slots) in shared memory, and FP32 accumulators.
#pragma once

#include <cstdint>

#include "kernels/sm90/ptx.cuh"

namespace blockscale::sm90 {

// The instruction names its accumulators one by one, so each width needs its own text.
template <int N>
struct Wgmma;

// clang-format off
#define BS_WGMMA_OF(K, TYPE, TAIL, N, A0, A1, A2, A3, B)                                            \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #N K ".f32." TYPE "." TYPE " {" BS_TEXT_##N "}, " \
               "{%" #A0 ",%" #A1 ",%" #A2 ",%" #A3 "}, %" #B ", 1, 1, 1" TAIL                         \
               : BS_OPERANDS_##N : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))
#define BS_WGMMA(N, ...)                                                                            \
  template <>                                                                                       \
  struct Wgmma<N> {                                                                                 \
    template <DType kType, bool kFp8, int kCount>                                                   \
    static __device__ __forceinline__ void run(float (&d)[kCount], const Fragment& a, uint64_t b) { \
      if constexpr (kFp8) {                                                                         \
        BS_WGMMA_OF("k32", "e4m3", ";", N, __VA_ARGS__);                                            \
      } else if constexpr (kType == DType::kBf16) {                                                 \
        BS_WGMMA_OF("k16", "bf16", ", 0;", N, __VA_ARGS__);                                         \
      } else {                                                                                      \
        BS_WGMMA_OF("k16", "f16", ", 0;", N, __VA_ARGS__);                                          \
      }                                                                                             \
    }                                                                                               \
  };
#define BS_FOUR(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])

#define BS_TEXT_8 "%0,%1,%2,%3"
#define BS_TEXT_16 BS_TEXT_8 ",%4,%5,%6,%7"
#define BS_TEXT_24 BS_TEXT_16 ",%8,%9,%10,%11"
#define BS_TEXT_32 BS_TEXT_24 ",%12,%13,%14,%15"
#define BS_TEXT_40 BS_TEXT_32 ",%16,%17,%18,%19"
#define BS_TEXT_48 BS_TEXT_40 ",%20,%21,%22,%23"
#define BS_TEXT_56 BS_TEXT_48 ",%24,%25,%26,%27"
#define BS_TEXT_64 BS_TEXT_56 ",%28,%29,%30,%31"
#define BS_TEXT_72 BS_TEXT_64 ",%32,%33,%34,%35"
#define BS_TEXT_80 BS_TEXT_72 ",%36,%37,%38,%39"
#define BS_TEXT_88 BS_TEXT_80 ",%40,%41,%42,%43"
#define BS_TEXT_96 BS_TEXT_88 ",%44,%45,%46,%47"
#define BS_TEXT_104 BS_TEXT_96 ",%48,%49,%50,%51"
#define BS_TEXT_112 BS_TEXT_104 ",%52,%53,%54,%55"
#define BS_TEXT_120 BS_TEXT_112 ",%56,%57,%58,%59"
#define BS_TEXT_128 BS_TEXT_120 ",%60,%61,%62,%63"
#define BS_TEXT_136 BS_TEXT_128 ",%64,%65,%66,%67"
#define BS_TEXT_144 BS_TEXT_136 ",%68,%69,%70,%71"
#define BS_TEXT_152 BS_TEXT_144 ",%72,%73,%74,%75"
#define BS_TEXT_160 BS_TEXT_152 ",%76,%77,%78,%79"
#define BS_TEXT_176 BS_TEXT_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define BS_TEXT_192 BS_TEXT_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define BS_TEXT_208 BS_TEXT_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define BS_TEXT_224 BS_TEXT_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define BS_TEXT_240 BS_TEXT_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define BS_TEXT_256 BS_TEXT_240 ",%120,%121,%122,%123,%124,%125,%126,%127"

#define BS_OPERANDS_8 BS_FOUR(0)
#define BS_OPERANDS_16 BS_OPERANDS_8, BS_FOUR(4)
#define BS_OPERANDS_24 BS_OPERANDS_16, BS_FOUR(8)
#define BS_OPERANDS_32 BS_OPERANDS_24, BS_FOUR(12)
#define BS_OPERANDS_40 BS_OPERANDS_32, BS_FOUR(16)
#define BS_OPERANDS_48 BS_OPERANDS_40, BS_FOUR(20)
#define BS_OPERANDS_56 BS_OPERANDS_48, BS_FOUR(24)
#define BS_OPERANDS_64 BS_OPERANDS_56, BS_FOUR(28)
#define BS_OPERANDS_72 BS_OPERANDS_64, BS_FOUR(32)
#define BS_OPERANDS_80 BS_OPERANDS_72, BS_FOUR(36)
#define BS_OPERANDS_88 BS_OPERANDS_80, BS_FOUR(40)
#define BS_OPERANDS_96 BS_OPERANDS_88, BS_FOUR(44)
#define BS_OPERANDS_104 BS_OPERANDS_96, BS_FOUR(48)
#define BS_OPERANDS_112 BS_OPERANDS_104, BS_FOUR(52)
#define BS_OPERANDS_120 BS_OPERANDS_112, BS_FOUR(56)
#define BS_OPERANDS_128 BS_OPERANDS_120, BS_FOUR(60)
#define BS_OPERANDS_136 BS_OPERANDS_128, BS_FOUR(64)
#define BS_OPERANDS_144 BS_OPERANDS_136, BS_FOUR(68)
#define BS_OPERANDS_152 BS_OPERANDS_144, BS_FOUR(72)
#define BS_OPERANDS_160 BS_OPERANDS_152, BS_FOUR(76)
#define BS_OPERANDS_176 BS_OPERANDS_160, BS_FOUR(80), BS_FOUR(84)
#define BS_OPERANDS_192 BS_OPERANDS_176, BS_FOUR(88), BS_FOUR(92)
#define BS_OPERANDS_208 BS_OPERANDS_192, BS_FOUR(96), BS_FOUR(100)
#define BS_OPERANDS_224 BS_OPERANDS_208, BS_FOUR(104), BS_FOUR(108)
#define BS_OPERANDS_240 BS_OPERANDS_224, BS_FOUR(112), BS_FOUR(116)
#define BS_OPERANDS_256 BS_OPERANDS_240, BS_FOUR(120), BS_FOUR(124)

BS_WGMMA(8, 4, 5, 6, 7, 8)
BS_WGMMA(16, 8, 9, 10, 11, 12)
BS_WGMMA(24, 12, 13, 14, 15, 16)
BS_WGMMA(32, 16, 17, 18, 19, 20)
BS_WGMMA(40, 20, 21, 22, 23, 24)
BS_WGMMA(48, 24, 25, 26, 27, 28)
BS_WGMMA(56, 28, 29, 30, 31, 32)
BS_WGMMA(64, 32, 33, 34, 35, 36)
BS_WGMMA(72, 36, 37, 38, 39, 40)
BS_WGMMA(80, 40, 41, 42, 43, 44)
BS_WGMMA(88, 44, 45, 46, 47, 48)
BS_WGMMA(96, 48, 49, 50, 51, 52)
BS_WGMMA(104, 52, 53, 54, 55, 56)
BS_WGMMA(112, 56, 57, 58, 59, 60)
BS_WGMMA(120, 60, 61, 62, 63, 64)
BS_WGMMA(128, 64, 65, 66, 67, 68)
BS_WGMMA(136, 68, 69, 70, 71, 72)
BS_WGMMA(144, 72, 73, 74, 75, 76)
BS_WGMMA(152, 76, 77, 78, 79, 80)
BS_WGMMA(160, 80, 81, 82, 83, 84)
BS_WGMMA(176, 88, 89, 90, 91, 92)
BS_WGMMA(192, 96, 97, 98, 99, 100)
BS_WGMMA(208, 104, 105, 106, 107, 108)
BS_WGMMA(224, 112, 113, 114, 115, 116)
BS_WGMMA(240, 120, 121, 122, 123, 124)
BS_WGMMA(256, 128, 129, 130, 131, 132)

// 64 x 256 x 16 in BF16, with A in shared memory too.
__device__ __forceinline__ void wgmma_from_shared(float (&d)[128], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" BS_TEXT_256 "}, %128, %129, 1, 1, 1, 0, 0;"
               : BS_OPERANDS_256 : "l"(a), "l"(b));
}

// 64 x 128 x 32 in FP8, with A in shared memory too. B is E4M3. Without kAdds the product replaces `d`.
template <bool kE5m2, bool kAdds>
__device__ __forceinline__ void fp8_wgmma_from_shared(float (&d)[64], uint64_t a, uint64_t b) {
#define BS_FP8_WGMMA(TYPE)                                                                                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32." TYPE ".e4m3 {" BS_TEXT_128 "}, %64, %65, %66, 1, 1;" \
               : BS_OPERANDS_128 : "l"(a), "l"(b), "n"(kAdds ? 1 : 0))
  if constexpr (kE5m2) {
    BS_FP8_WGMMA("e5m2");
  } else {
    BS_FP8_WGMMA("e4m3");
  }
#undef BS_FP8_WGMMA
}
// clang-format on

}  // namespace blockscale::sm90
