// The block-scaled mma.sync and the ldmatrix of FP4 and of bytes, by shuffles.
#pragma once

#include "formats/format.h"
#include "models/warp_mma.h"
#include "shared_bytes.cuh"

namespace blockscale::sm120 {

// Whole words, since ptxas has passed 16-bit fields to a function in registers that it does not read.
struct ScaleChoice {
  uint32_t word;
  int32_t byte;
  int32_t thread;
};

constexpr models::Code code_of(Format format) {
  if (is_fp4(format)) return models::Code::kE2m1;
  return format == Format::kMxfp8E4m3 ? models::Code::kE4m3 : models::Code::kE5m2;
}

// A function of its own, since a kernel has hundreds of MMAs.
template <Format kA, Format kB>
__device__ __noinline__ float4 model_mma(float4 acc, uint4 a, uint2 b, ScaleChoice of_a, ScaleChoice of_b) {
  constexpr int kK = is_fp4(kA) && is_fp4(kB) ? 64 : 32;
  constexpr models::WarpMma kMma{kK, kA == Format::kNvfp4 ? models::Code::kUe4m3 : models::Code::kUe8m0,
                                 kK / block_size(kA)};
  shadow::require((of_a.byte | of_b.byte) % kMma.blocks == 0 && (of_a.byte | of_b.byte | of_b.thread) < 4 &&
                  of_a.thread < 2);
  const uint32_t a_words[]{of_a.word, a.x, a.y, a.z, a.w};
  const uint32_t b_words[]{of_b.word, b.x, b.y};
  float results[]{acc.x, acc.y, acc.z, acc.w};
#pragma unroll 1
  for (int index = 0; index < 4; ++index) {
    const models::Place place = models::result_place(static_cast<int>(threadIdx.x % 32), index);
    const models::Line row = warp_row(kMma, {code_of(kA), of_a.byte, of_a.thread}, place.row,
                                      [&](int word, int lane) { return __shfl_sync(~0U, a_words[1 + word], lane); });
    const models::Line col = warp_column(kMma, {code_of(kB), of_b.byte, of_b.thread}, place.col,
                                         [&](int word, int lane) { return __shfl_sync(~0U, b_words[1 + word], lane); });
    results[index] = models::add_product(results[index], row, col);
  }
  return {results[0], results[1], results[2], results[3]};
}

template <Format kA, Format kB>
__device__ __forceinline__ void scaled_mma(float (&d)[4], uint4 a, uint2 b, ScaleChoice of_a, ScaleChoice of_b) {
  const float4 acc = model_mma<kA, kB>({d[0], d[1], d[2], d[3]}, a, b, of_a, of_b);
  d[0] = acc.x;
  d[1] = acc.y;
  d[2] = acc.z;
  d[3] = acc.w;
}

__device__ __forceinline__ uint4 load_spread_matrices(uint32_t from) {
  const auto lane = static_cast<int>(threadIdx.x % 32);
  const auto matrix = [&](int index) {
    const uint32_t codes = __shfl_sync(~0U, from, 8 * index + lane / 4) + models::spread_source_byte(lane);
    return models::spread_codes(shadow::read_shared(codes) | shadow::read_shared(codes + 1) << 8);
  };
  return {matrix(0), matrix(1), matrix(2), matrix(3)};
}

// A function of its own, since a kernel has dozens.
__device__ __noinline__ inline uint4 load_transposed_bytes(uint32_t from) {
  uint32_t words[4]{};
#pragma unroll
  for (int at = 0; at < 16; ++at) {
    const models::Place source = models::transposed_source(static_cast<int>(threadIdx.x % 32), at / 4, at % 4);
    words[at / 4] |= uint32_t{shadow::read_shared(__shfl_sync(~0U, from, source.row) + source.col)} << at % 4 * 8;
  }
  return {words[0], words[1], words[2], words[3]};
}

}  // namespace blockscale::sm120
