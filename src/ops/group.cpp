#include "ops/group.h"

#include <cmath>
#include <limits>

#include "arch/cuda.h"
#include "base/checked.h"
#include "ops/operand.h"

namespace blockscale {
namespace {

// In a ScaledMatrix, as everywhere, a stride of 0 means contiguous.
ScaledMatrix with_explicit_strides(ScaledMatrix matrix) {
  if (matrix.codes_stride_bytes == 0) matrix.codes_stride_bytes = code_bytes(matrix.format, matrix.cols);
  if (matrix.scales_stride_bytes == 0) matrix.scales_stride_bytes = matrix.row_scale_bytes();
  return matrix;
}

void check_global_scale(const ScaledMatrix& weight, std::string_view name) {
  const GlobalScale scale = weight.global_scale;
  if (!std::isfinite(scale.value) || scale.value <= 0 || scale.multiplier() > std::numeric_limits<float>::max()) {
    fail(Status::kInvalidArgument, "{} has a global scale of {}, but it must come to a positive, finite float", name,
         scale.value);
  }
  if (!has_global_scale(weight.format) && scale.value != 1) {
    fail(Status::kInvalidArgument, "{} has a global scale of {}, but {} has none", name, scale.value,
         name_of(weight.format));
  }
}

void check_float_scales(const ScaledMatrix& weight, std::string_view name) {
  if (weight.scale_layout != ScaleLayout::kLinear) {
    fail(Status::kInvalidArgument, "{} has float scales, whose layout must be linear", name);
  }
  for (int64_t row = 0; row < weight.rows; ++row) {
    for (int64_t block = 0, blocks = weight.blocks(); block < blocks; ++block) {
      if (const float scale = scale_of(weight, row, block); !is_finite(scale) || scale < 0) {
        fail(Status::kInvalidArgument, "{} has a scale of {} in row {}, but each must be finite and not negative", name,
             scale, row);
      }
    }
  }
}

// Returns whether it is on the GPU.
bool check_source_array(const std::string& name, const void* data, int64_t rows, int64_t row_bytes,
                        int64_t stride_bytes, const Device& device) {
  [[maybe_unused]] const Operand checked(name, data, 1, rows, row_bytes, stride_bytes);
  return rows > 0 && is_on_gpu(data, device, name);
}

}  // namespace

// A plan for the CPU does not ask, since that would start CUDA.
bool is_on_gpu(const void* data, const Device& device, std::string_view name) {
  const std::optional<int> owner = device.is_cpu() ? std::nullopt : cuda::owner_of(data);
  if (owner && *owner != device.ordinal) {
    fail(Status::kInvalidArgument, "{} is in the memory of GPU {}, but the plan is for GPU {}", name, *owner,
         device.ordinal);
  }
  return owner.has_value();
}

void check_linear(const Linear& linear, const LinearSpec& spec, const Device& device, std::string_view name) {
  const ScaledMatrix& weight = linear.weight;
  if (weight.format != spec.format) {
    fail(Status::kInvalidArgument, "{} is {}, but the plan is for {}", name, name_of(weight.format),
         name_of(spec.format));
  }
  if (weight.rows != spec.rows || weight.cols != spec.cols) {
    fail(Status::kInvalidArgument, "{} is [{}, {}], but the plan needs [{}, {}]", name, weight.rows, weight.cols,
         spec.rows, spec.cols);
  }
  const bool tiled = weight.scale_layout == ScaleLayout::kTiled128x4;
  check_scale_layout(weight.scale_layout, fmt::format("{}.scale_layout", name));
  check_source_array(fmt::format("{}.codes", name), weight.codes, weight.rows, code_bytes(weight.format, weight.cols),
                     weight.codes_stride_bytes, device);
  if (check_source_array(fmt::format("{}.scales", name), weight.scales, weight.rows, weight.row_scale_bytes(),
                         tiled ? 0 : weight.scales_stride_bytes, device) &&
      (tiled || has_float_scales(weight.format))) {
    fail(Status::kInternal, "{}.scales must first be fetched from the GPU", name);
  }
  check_global_scale(weight, name);
  if (has_float_scales(weight.format)) check_float_scales(with_explicit_strides(weight), name);
  if (linear.bias.empty()) return;
  if (!spec.has_bias) fail(Status::kInvalidArgument, "{} has a bias, but the plan was made without has_bias", name);
  if (std::ssize(linear.bias) != spec.rows) {
    fail(Status::kInvalidArgument, "{} has {} biases for its {} rows", name, linear.bias.size(), spec.rows);
  }
}

Group Group::plain(const GroupShape& shape, const Linear& linear, int64_t piece) {
  return {shape, {&linear, 0, 2, piece * shape.k}, {&linear, 1, 2, piece * shape.k}};
}

Group Group::ungated(const GroupShape& shape, const Linear& up, int64_t piece) {
  return {shape, {&up, piece * shape.rows, 2, 0}, {&up, piece * shape.rows + 1, 2, 0}};
}

Group Group::gated(const GroupShape& shape, const Linear& gate, const Linear& up, int64_t piece) {
  const int64_t first_row = piece * shape.rows / 2;
  return {shape, {&gate, first_row, 1, 0}, {&up, first_row, 1, 0}};
}

bool Group::has_source_on(const Device& device) const {
  return std::ranges::any_of(windows_, [&](const Window& window) {
    const ScaledMatrix& weight = window.linear->weight;
    return is_on_gpu(weight.codes, device, "codes") || is_on_gpu(weight.scales, device, "scales");
  });
}

GroupSource Group::source(std::vector<uint8_t>& scratch) const {
  const int64_t blocks = shape_.k / block_size(shape_.format);
  const int64_t even_rows = ceil_div(shape_.rows, 2);
  scratch.resize(shape_.rows * blocks);
  return {{half(windows_[0], even_rows, scratch.data()),
           half(windows_[1], shape_.rows - even_rows, scratch.data() + even_rows * blocks)}};
}

GroupSource::Half Group::half(const Window& window, int64_t rows, uint8_t* untiled) const {
  const ScaledMatrix whole = with_explicit_strides(window.linear->weight);
  const int64_t first_block = window.first_col / block_size(whole.format);

  GroupSource::Half half{.weight = whole, .bias_stride = window.row_step};
  ScaledMatrix& part = half.weight;
  part.rows = rows;
  part.cols = shape_.k;
  part.scale_layout = ScaleLayout::kLinear;
  if (rows == 0) return half;

  part.codes = whole.row_codes(window.first_row) + code_bytes(whole.format, window.first_col);
  part.codes_stride_bytes *= window.row_step;
  if (whole.scale_layout == ScaleLayout::kLinear) {
    part.scales = whole.scales_at(window.first_row, window.first_col);
    part.scales_stride_bytes *= window.row_step;
  } else {
    part.scales = untiled;
    part.scales_stride_bytes = part.blocks();
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t block = 0; block < part.blocks(); ++block) {
        *untiled++ = whole.scale(window.first_row + row * window.row_step, first_block + block);
      }
    }
  }
  if (!window.linear->bias.empty() && window.first_col == 0) half.bias = &window.linear->bias[window.first_row];
  return half;
}

}  // namespace blockscale
