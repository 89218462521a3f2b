// GGUF's quantized tensors are rows of records, each with its own scales and then its codes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/files/strided.h"
#include "checkpoint/files/tensor.h"
#include "formats/matrix.h"

namespace blockscale {

// Empty for any type but MXFP4 and NVFP4.
std::optional<Format> gguf_format(const Tensor& tensor);

constexpr int64_t gguf_row_bytes(Format format, int64_t cols) {
  return code_bytes(format, cols) + cols / block_size(format);
}

// The same codes and scales in the usual order, in buffers added to `storage`.
ScaledMatrix unpack_gguf_records(Format format, const Strided& records, int64_t cols,
                                 std::vector<std::vector<uint8_t>>& storage);

// Q8_0 is an F16 scale and 32 signed bytes. Files with FP4 experts mostly keep their other matrices in it.
inline constexpr std::string_view kQ8Type = "Q8_0";
inline constexpr int64_t kQ8RecordBytes = 34;

// Takes whole records.
void decode_q8(std::span<const uint8_t> records, DType dtype, std::vector<uint8_t>& values);

}  // namespace blockscale
