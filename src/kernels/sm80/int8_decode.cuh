// From NVFP4 weights to the INT8 fragments of four k32 steps, in about 17 instructions for 8 weights.
#pragma once

#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/weights/rounded_layout.h"

namespace blockscale::sm80 {

// It serves a thread's two adjacent pairs of rows.
class Int8Decoder {
 public:
  __device__ void set_rows(const float4& largest_scales) {
    using cuda::rounded::level_factor;
    factors_ = {level_factor(largest_scales.x), level_factor(largest_scales.y), level_factor(largest_scales.z),
                level_factor(largest_scales.w)};
  }

  // From two chunks in shared memory.
  __device__ __forceinline__ void decode(uint32_t chunks, int first_pair, cuda::Fragment (&fragments)[2][4]) const {
    using namespace cuda::rounded;
    const auto t = static_cast<int>(threadIdx.x % 4);
#pragma unroll
    for (int chunk = 0; chunk < 2; ++chunk) {
      uint32_t levels = 0;
      cuda::load_shared<1>(&levels, chunks + chunk * kChunkBytes + scale_offset(2 * first_pair, t));
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        uint32_t codes[4];
        cuda::load_shared<4>(codes, chunks + chunk * kChunkBytes + codes_offset(first_pair + pair, t));
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          const int own = 2 * pair + row;
          const Magnitudes table = int8_magnitudes(__byte_perm(levels, 0, 0x4440 + own), factors_[own]);
#pragma unroll
          for (int step = 0; step < 2; ++step) {
            const auto words = decode_int8(codes[2 * step + row], table);
            fragments[pair][2 * chunk + step][row] = words[0];
            fragments[pair][2 * chunk + step][2 + row] = words[1];
          }
        }
      }
    }
  }

 private:
  std::array<float, 4> factors_;
};

}  // namespace blockscale::sm80
