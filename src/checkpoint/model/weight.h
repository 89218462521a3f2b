// A weight matrix, or a stack of them, put together from the tensors that a producer wrote for it.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/files/strided.h"
#include "checkpoint/model/declarations.h"
#include "formats/matrix.h"

namespace blockscale {

struct Weight {
  std::string name;              // As it is named when not quantized: "model.layers.0.mlp.up_proj.weight".
  std::optional<Format> format;  // Empty if `elements` holds plain floats.
  const Spelling* spelling = nullptr;
  Shape stack;  // The dimensions before the matrix's own: [] or [experts].
  int64_t rows = 0;
  int64_t cols = 0;
  bool transposed = false;        // The file holds [cols, rows].
  std::optional<ScaleTile> tile;  // What one scale covers, if that is not a block. Reading repeats it for each block.
  bool high_nibble_first = false;
  ScaleLayout scale_layout = ScaleLayout::kLinear;  // In the file. A stack is tiled as one tall matrix.
  const Tensor* elements = nullptr;
  const Tensor* scales = nullptr;  // In GGUF, the same tensor.
  const Tensor* global_scale = nullptr;
  const Tensor* description = nullptr;           // ComfyUI's.
  std::vector<const Tensor*> activation_scales;  // Unused, since activations are not quantized.

  int64_t count() const { return stack.empty() ? 1 : stack[0]; }
  Shape shape() const;
  // Elements and scales.
  std::vector<const Tensor*> tensors() const;
  // Those whose spelling this is.
  EnumSet<Dialect> dialects() const;

  // Whether the weight is [experts, cols, rows] when it is not quantized. It must be quantized.
  bool plain_is_transposed() const { return transposed || spelling->plain_is_transposed; }
  // Whether nothing but the family could say which side is K: so it is for plain floats, and under one scale for all.
  bool can_transpose() const { return !format || (tile && tile->count(rows, cols) == 1); }
  // Takes the elements to be the transpose of the weight.
  void transpose() {
    transposed = true;
    std::swap(rows, cols);
    if (tile) tile = ScaleTile{rows, cols};
  }

  // Matrix `index` of the stack, as rows of plain floats, of code bytes or of GGUF's records.
  Strided element_rows(int64_t index) const;
  // Some rows of a block-scaled matrix. Reads their scales, and fails on one that is not a number. The result views
  // the file, or copies added to `storage` if the file holds them in another order.
  ScaledMatrix read(int64_t index, const RowRange& range, std::vector<std::vector<uint8_t>>& storage) const;
  // Some rows of any matrix, as contiguous values of a float type. The file's pages are let go afterwards.
  void decode(int64_t index, const RowRange& range, DType dtype, std::vector<uint8_t>& values) const;
};

// The name of the weight whose codes or block scales this tensor is. Empty for any other tensor.
std::optional<std::string> quantized_weight_name(const Tensor& tensor);

// Whether this tensor holds a quantized weight under a name that no dialect of ours has.
bool holds_unknown_codes(const Shards& shards, const Tensor& tensor);

// Checks names, types and shapes, and reads no data. Fails with kBadFile if they are inconsistent, and with
// kUnsupported if the weight is sound but quantized in some other way.
Weight describe_weight(const Shards& shards, std::span<const Declaration> declarations, const std::string& name);

bool has_weight(const Shards& shards, const std::string& name);

// For linear scales of one byte.
std::optional<int64_t> first_row_with_nan_scale(const ScaledMatrix& matrix);

}  // namespace blockscale
