#include "ops/operand.h"

#include <algorithm>

#include "base/checked.h"
#include "base/limits.h"

namespace blockscale {

Operand::Operand(std::string_view name, const void* data, int64_t element_bytes, int64_t rows, int64_t cols,
                 int64_t stride, int64_t alignment_bytes)
    : name_(name),
      begin_(reinterpret_cast<uintptr_t>(data)),
      end_(begin_),
      element_bytes_(element_bytes),
      row_bytes_(checked_product({cols, element_bytes}, name)),
      stride_bytes_(row_bytes_) {
  if (rows == 0 || cols == 0) return;
  if (data == nullptr) fail(Status::kInvalidArgument, "{} is null", name);
  if (stride != 0 && stride < cols) {
    fail(Status::kInvalidArgument, "{} has a stride of {}, less than its rows' length of {}", name, stride, cols);
  }
  if (stride != 0 && rows > 1) stride_bytes_ = checked_product({stride, element_bytes}, name);
  const auto span_bytes = static_cast<uintptr_t>(checked_product({rows, stride_bytes_}, name));
  if (__builtin_add_overflow(begin_, span_bytes - (stride_bytes_ - row_bytes_), &end_)) {
    fail(Status::kInvalidArgument, "{} runs past the end of the address space", name);
  }
  constexpr int64_t kMaxStrideBytes = (int64_t{1} << 36) - 1;  // Kernels count a stride's 16-byte units in 32 bits.
  if (rows > 1 && stride_bytes_ > kMaxStrideBytes) {
    fail(Status::kInvalidArgument, "{} has rows {} bytes apart, past the limit of {}", name, stride_bytes_,
         kMaxStrideBytes);
  }
  const int64_t alignment = std::max(alignment_bytes, element_bytes);
  if (begin_ % alignment != 0) {
    fail(Status::kInvalidArgument, "{} is at {}, but must be aligned to {} bytes", name, data, alignment);
  }
  if (rows > 1 && stride_bytes_ % alignment != 0) {
    fail(Status::kInvalidArgument, "{} has rows {} bytes apart, but each must be aligned to {} bytes", name,
         stride_bytes_, alignment);
  }
}

bool Operand::overlaps(const Operand& other) const {
  if (std::max(begin_, other.begin_) >= std::min(end_, other.end_)) return false;
  if (stride_bytes_ != other.stride_bytes_) return true;
  const Operand& first = begin_ <= other.begin_ ? *this : other;
  const Operand& second = begin_ <= other.begin_ ? other : *this;
  const auto column = static_cast<int64_t>(second.begin_ - first.begin_) % stride_bytes_;
  return column < first.row_bytes_ || column + second.row_bytes_ > stride_bytes_;
}

void Operand::check_apart_from(std::initializer_list<Operand> others) const {
  for (const Operand& other : others) {
    if (overlaps(other)) fail(Status::kInvalidArgument, "{} overlaps {}; give each its own memory", name_, other.name_);
  }
}

void check_weight_format(Format format, std::string_view what) {
  if (std::ranges::find(kWeightFormats, format) == kWeightFormats.end()) {
    fail(Status::kInvalidArgument, "{} is {}, which is no block-scaled format", what, static_cast<int>(format));
  }
}

void check_format(Format format, std::string_view what) {
  check_weight_format(format, what);
  if (has_float_scales(format)) {
    fail(Status::kUnsupported, "{} is {}, which has float scales and serves only as packed weights", what,
         name_of(format));
  }
}

void check_input_quant(InputQuant input_quant, Format weights) {
  if (std::ranges::find(kInputQuants, input_quant) == kInputQuants.end()) {
    fail(Status::kInvalidArgument,
         "activations is {}, but must be 0 (as given), 1 (int8), 2 (nvfp4), 3 (mxfp4), 4 (mxfp8), 5 (fp8) or 6 "
         "(nvfp4-static)",
         static_cast<int>(input_quant));
  }
  if (!suits(input_quant, weights)) {
    fail(Status::kInvalidArgument,
         "activations is {}, which does not go with {} weights: nvfp4 and nvfp4-static go with nvfp4, mxfp4 with "
         "mxfp4, fp8 with either, and mxfp8 with mxfp4 or mxfp8",
         name_of(input_quant), name_of(weights));
  }
}

// Within this range its products with every block scale are normal floats.
void check_static_scale(InputQuant input_quant, float scale, std::string_view what) {
  if (input_quant == InputQuant::kNvfp4Static && !(scale >= 0x1p-100F && scale <= 0x1p100F)) {
    fail(Status::kInvalidArgument, "{} is {}, but nvfp4-static needs the calibrated one, from 2^-100 to 2^100", what,
         scale);
  }
}

void check_scale_layout(ScaleLayout layout, std::string_view what) {
  if (layout != ScaleLayout::kLinear && layout != ScaleLayout::kTiled128x4) {
    fail(Status::kInvalidArgument, "{} is {}, but must be linear (0) or tiled (1)", what, static_cast<int>(layout));
  }
}

void check_float(DType dtype, std::string_view what) {
  if (!is_float(dtype)) {
    fail(Status::kInvalidArgument, "{} is {} ({}), but must be bf16, f16 or f32", what, static_cast<int>(dtype),
         name_of(dtype));
  }
}

void check_blocked_length(int64_t length, Format format, std::string_view what) {
  check_range(length, block_size(format), kMaxDimension, what);
  if (length % block_size(format) != 0) {
    fail(Status::kInvalidArgument, "{} is {}, but must be a multiple of {}'s block of {}", what, length,
         name_of(format), block_size(format));
  }
}

void check_all_apart(std::span<const Operand> written, std::initializer_list<Operand> others) {
  for (size_t index = 0; index < written.size(); ++index) {
    written[index].check_apart_from(others);
    for (const Operand& earlier : written.first(index)) written[index].check_apart_from({earlier});
  }
}

void check_matrix_shape(const ScaledMatrix& matrix) {
  check_format(matrix.format, "format");
  check_weight_shape(matrix);
}

void check_weight_shape(const ScaledMatrix& matrix) {
  check_weight_format(matrix.format, "format");
  check_range(matrix.rows, 0, kMaxTokens, "rows");
  if (matrix.cols != 0) check_blocked_length(matrix.cols, matrix.format, "cols");
  check_scale_layout(matrix.scale_layout, "scale_layout");
}

}  // namespace blockscale
