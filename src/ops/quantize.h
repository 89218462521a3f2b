// Between plain floats and block-scaled matrices. blockscale.h documents the arguments.
#pragma once

#include <cstdint>
#include <string_view>

#include "arch/device.h"
#include "formats/dtype.h"
#include "formats/matrix.h"
#include "formats/recipe.h"

namespace blockscale {

// In both structs every pointer is to the device's memory, and a stride of 0 means contiguous.
struct QuantizeArgs {
  Format format = Format::kNvfp4;
  Recipe recipe = Recipe::kModelOpt;
  DType dtype = DType::kBf16;
  int64_t rows = 0;
  int64_t cols = 0;
  const void* input = nullptr;  // Aligned to its type.
  int64_t input_stride = 0;
  uint8_t* codes = nullptr;
  int64_t codes_stride_bytes = 0;
  uint8_t* scales = nullptr;
  int64_t scales_stride_bytes = 0;
  ScaleLayout scale_layout = ScaleLayout::kLinear;
  float* global_scale = nullptr;  // NVFP4 only; it divides if global_scale_divides(recipe). Null means 1.
  bool compute_global_scale = false;
  void* stream = nullptr;
};

struct DequantizeArgs {
  ScaledMatrix input;
  const float* global_scale = nullptr;  // If given, it replaces input.global_scale.value.
  DType dtype = DType::kBf16;
  void* output = nullptr;  // Aligned to its type.
  int64_t output_stride = 0;
  void* stream = nullptr;
};

// The checks of whatever quantizes. A global scale can be looked at only in host memory.
void check_recipe(Recipe recipe, Format format);
void check_global_scale_sense(Recipe recipe, const float* global_scale, bool divides);
void check_given_global_scale(float scale);

void quantize(const Device& device, const QuantizeArgs& args, std::string_view forced_kernel = {});
void dequantize(const Device& device, const DequantizeArgs& args, std::string_view forced_kernel = {});

}  // namespace blockscale
