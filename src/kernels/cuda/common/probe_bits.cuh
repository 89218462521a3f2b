// Operands for the kernels that time MMAs. They are random, since zeros would draw less power, and run faster.
#pragma once

#include <cstdint>

#include "formats/format.h"

namespace blockscale::cuda {

__device__ inline uint32_t random_bits(uint32_t index) {
  uint32_t bits = (index + 1) * 0x9E3779B1U;
  bits = (bits ^ bits >> 16) * 0x7FEB352DU;
  bits = (bits ^ bits >> 15) * 0x846CA68BU;
  return bits ^ bits >> 16;
}

// Two BF16 numbers with random signs and mantissas, between 1/8 and 2.
__device__ inline uint32_t random_pair(uint32_t index) { return (random_bits(index) & 0x81FF81FFU) | 0x3E003E00U; }

// Finite codes of FP4 or E4M3.
template <Format kFormat>
__device__ uint32_t random_codes(uint32_t index) {
  return random_bits(index) & (is_fp4(kFormat) ? ~0U : 0xBFBFBFBFU);
}

// Four scales of 1.
constexpr uint32_t unit_scales(Format format) { return format == Format::kNvfp4 ? 0x38383838 : 0x7F7F7F7F; }

}  // namespace blockscale::cuda
