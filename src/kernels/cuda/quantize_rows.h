// Quantizes a product's input, by the rule of formats/activations.h.
#pragma once

#include "kernels/cuda/work.h"
#include "kernels/kernel.h"

namespace blockscale::cuda {

struct RowCoding {
  Format format;
  DType dtype;
  bool as_codes;  // Else as the values of `dtype` that the codes stand for.

  constexpr int64_t cols(int64_t k) const { return as_codes ? round_up(k, InputScales::kCodedK) : k; }
  constexpr int64_t row_bytes(int64_t k) const { return as_codes ? code_bytes(format, cols(k)) : 2 * k; }
  constexpr int64_t blocks(int64_t k) const { return cols(k) / block_size(format); }
  constexpr int64_t bytes(int64_t rows, int64_t k) const {
    return rows * (row_bytes(k) + (as_codes ? blocks(k) + int64_t{sizeof(float)} : 0));
  }
};

LaunchCode prepare_quantize_input();

// Writes the input of the work's one product to `staging`, and points the work there.
LaunchCode quantize_input(Work& work, const RowCoding& coding, std::byte* staging, const Device& device, void* stream);

}  // namespace blockscale::cuda
