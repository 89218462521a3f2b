#include "matrices.h"

#include <array>
#include <utility>

namespace blockscale::shim {
namespace {

struct FormatTypes {
  const char* name;
  ScalarType code;
  ScalarType scale;
  int64_t per_byte;
  int64_t block;
};

const FormatTypes& types_of(int64_t format) {
  static constexpr std::array kTypes{
      FormatTypes{"nvfp4", ScalarType::Float4_e2m1fn_x2, ScalarType::Float8_e4m3fn, 2, 16},
      FormatTypes{"mxfp4", ScalarType::Float4_e2m1fn_x2, ScalarType::Float8_e8m0fnu, 2, 32},
      FormatTypes{"mxfp8", ScalarType::Float8_e4m3fn, ScalarType::Float8_e8m0fnu, 1, 32},
      FormatTypes{"mxfp8_e5m2", ScalarType::Float8_e5m2, ScalarType::Float8_e8m0fnu, 1, 32}};
  if (format < BLOCKSCALE_NVFP4 || format > BLOCKSCALE_MXFP8_E5M2) {
    refuse("format is ", format, ", which is no block-scaled format");
  }
  return kTypes[format - BLOCKSCALE_NVFP4];
}

const Tensor& checked_type(const Tensor& tensor, const char* name, ScalarType own, const char* format) {
  if (tensor.scalar_type() != own && tensor.scalar_type() != ScalarType::Byte) {
    refuse(name, " is ", describe(tensor), ", but ", format, " needs uint8 or ", name_of(own));
  }
  return tensor;
}

int64_t scale_bytes(const blockscale_matrix& matrix) {
  int64_t codes = 0;
  int64_t scales = 0;
  check(blockscale_matrix_bytes(&matrix, &codes, &scales));
  return scales;
}

blockscale_matrix shaped(int64_t format, bool tiled, int64_t rows, int64_t cols) {
  return {.size = sizeof(blockscale_matrix),
          .format = static_cast<blockscale_format>(format),
          .scale_layout = tiled ? BLOCKSCALE_SCALES_TILED_128X4 : BLOCKSCALE_SCALES_LINEAR,
          .rows = rows,
          .cols = cols};
}

}  // namespace

Matrix::Matrix(const Tensor& code_tensor, const Tensor& scale_tensor, int64_t format, bool tiled)
    : codes(checked_type(code_tensor, "codes", types_of(format).code, types_of(format).name), "codes"),
      scales(checked_type(scale_tensor, "scales", types_of(format).scale, types_of(format).name), "scales"),
      view(shaped(format, tiled, codes.count, codes.cols * types_of(format).per_byte)) {
  const FormatTypes& types = types_of(format);
  check_device(scale_tensor, "scales", device_of(code_tensor));
  const int64_t bytes = scale_bytes(view);
  if (tiled ? scale_tensor.numel() != bytes
            : shape_of(scale_tensor) != with_cols(code_tensor, view.cols / types.block)) {
    refuse("scales is ", describe(scale_tensor), ", but codes is ", describe(code_tensor), ", which as ", types.name,
           " needs ", tiled ? bytes : view.cols / types.block, tiled ? " tiled scales" : " scales in each row");
  }
  if (tiled && scales.stride != scales.cols) refuse("scales is tiled, and so must be contiguous");
  view.codes = codes.data;
  view.codes_stride_bytes = codes.stride;
  view.scales = scales.data;
  view.scales_stride_bytes = tiled ? 0 : scales.stride;
}

Matrix::Matrix(Rows new_codes, Rows new_scales, const blockscale_matrix& shape)
    : codes(std::move(new_codes)), scales(std::move(new_scales)), view(shape) {
  view.codes = codes.data;
  view.scales = scales.data;
}

Matrix Matrix::like(const Tensor& input, int64_t format, bool tiled) {
  const FormatTypes& types = types_of(format);
  const auto sizes = input.sizes();
  if (sizes.empty() || sizes.back() % types.block != 0) {
    refuse("input is ", describe(input), ", but ", types.name, " needs a last dimension that is a multiple of ",
           types.block);
  }
  const int64_t cols = sizes.back();
  const blockscale_device device = device_of(input);
  Rows codes(empty(device, with_cols(input, cols / types.per_byte), ScalarType::Byte), "codes");
  const blockscale_matrix shape = shaped(format, tiled, codes.count, cols);
  const Shape scales = tiled ? Shape{scale_bytes(shape)} : with_cols(input, cols / types.block);
  return {std::move(codes), Rows(empty(device, scales, ScalarType::Byte), "scales"), shape};
}

void Matrix::set_global_scale(const Tensor& scale, bool divides) {
  if (view.format != BLOCKSCALE_NVFP4) refuse("global_scale was given, but ", types_of(view.format).name, " has none");
  if (scale.numel() != 1 || scale.scalar_type() != ScalarType::Float) {
    refuse("global_scale is ", describe(scale), ", but must be one float32");
  }
  check_device(scale, "global_scale", device_of(codes.tensor));
  global_scale = dense(scale, ScalarType::Float);
  view.global_scale = static_cast<float*>(global_scale->data_ptr());
  view.global_scale_divides = divides ? 1 : 0;
}

ColumnMatrix::ColumnMatrix(const Tensor& code_tensor, const Tensor& scale_tensor, int64_t format, bool tiled)
    : codes(code_tensor, "codes"), scales(dense(scale_tensor, scale_tensor.scalar_type())) {
  const blockscale_device device = device_of(code_tensor);
  check_like(code_tensor, "codes", device, ScalarType::Byte, shape_of(code_tensor));
  check_like(scale_tensor, "scales", device, ScalarType::Byte, scale_shape(codes, tiled));
  view = {.size = sizeof view,
          .format = static_cast<blockscale_format>(format),
          .scale_layout = tiled ? BLOCKSCALE_SCALES_TILED_128X4 : BLOCKSCALE_SCALES_LINEAR,
          .rows = codes.count,
          .cols = codes.cols,
          .codes = codes.data,
          .codes_stride_bytes = codes.stride,
          .scales = scales.data_ptr()};
}

Shape ColumnMatrix::scale_shape(const Rows& rows, bool tiled) {
  const int64_t blocks = (rows.count + 31) / 32;
  return tiled ? Shape{512 * ((rows.cols + 127) / 128) * ((blocks + 3) / 4)} : Shape{blocks, rows.cols};
}

}  // namespace blockscale::shim
