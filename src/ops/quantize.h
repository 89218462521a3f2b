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
  OutputMatrix output;  // Its global scale divides if global_scale_divides(recipe).
  Recipe recipe = Recipe::kModelOpt;
  DType dtype = DType::kBf16;
  const void* input = nullptr;  // It is aligned to its type.
  int64_t input_stride = 0;
  bool compute_global_scale = false;
  void* stream = nullptr;
};

struct DequantizeArgs {
  InputMatrix input;
  DType dtype = DType::kBf16;
  void* output = nullptr;  // It is aligned to its type.
  int64_t output_stride = 0;
  void* stream = nullptr;
};

// The checks of whatever quantizes. A global scale can be looked at only in host memory.
void check_recipe(Recipe recipe, Format format);
void check_global_scale_sense(Recipe recipe, const StoredGlobalScale<float>& global_scale);
void check_given_global_scale(float scale);

void quantize(const Device& device, const QuantizeArgs& args, std::string_view forced_kernel = {});
void dequantize(const Device& device, const DequantizeArgs& args, std::string_view forced_kernel = {});
// On the CPU, into contiguous rows. This one also takes the formats that only packed weights can have.
void dequantize_weight(const ScaledMatrix& matrix, DType dtype, void* output);

}  // namespace blockscale
