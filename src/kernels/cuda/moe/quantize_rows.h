// Quantizes a product's input, by the rule of formats/input_quant.h.
#pragma once

#include "kernels/cuda/moe/work.h"
#include "kernels/cuda/weights/rounded_layout.h"
#include "kernels/kernel.h"

namespace blockscale::cuda {

struct RowCoding {
  InputQuant input_quant;
  DType dtype;
  bool as_codes;            // Otherwise rows are written as the values of `dtype` that the codes stand for.
  bool transposes = false;  // Codes are in whole chunks, each in the order of K that rounded_layout.h reads.
  float fixed_amax = 0;     // FP8: if not 0, it takes the place of any finite one.

  constexpr Format format() const { return format_of(input_quant); }
  constexpr bool is_fp8_codes() const { return as_codes && input_quant == InputQuant::kFp8; }
  constexpr bool is_int8() const { return input_quant == InputQuant::kInt8; }
  constexpr bool keeps_blocks() const { return as_codes && input_quant != InputQuant::kFp8; }
  constexpr int64_t cols(int64_t k) const {
    if (keeps_blocks()) return round_up(k, InputScales::kCodedK);
    return transposes ? round_up(k, rounded::kChunkK) : k;
  }
  constexpr int64_t row_bytes(int64_t k) const {
    if (!as_codes) return 2 * k;
    return is_int8() ? cols(k) : code_bytes(format(), cols(k));
  }
  constexpr int64_t block_scale_bytes(int64_t k) const {
    if (is_int8()) return cols(k) / kGpuInt8Block * int64_t{sizeof(float)};
    return keeps_blocks() ? cols(k) / block_size(format()) : 0;
  }
  constexpr int64_t bytes(int64_t rows, int64_t k) const {
    return rows * (row_bytes(k) + (as_codes ? block_scale_bytes(k) + int64_t{sizeof(float)} : 0));
  }
};

LaunchCode prepare_quantize_input(InputQuant input_quant);

// Writes the input of the work's first product to `staging`, and points the work there. Resets the tickets.
LaunchCode quantize_input(GemmChain& work, const RowCoding& coding, std::byte* staging, const Device& device,
                          void* stream);

}  // namespace blockscale::cuda
