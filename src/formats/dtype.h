// The plain number types of activations, logits and expert ids.
#pragma once

#include <cstdint>
#include <string_view>
#include <type_traits>

#include "formats/elements.h"

namespace blockscale {

// The values are the C API's.
enum class DType : int32_t { kBf16 = 1, kF16, kF32, kI32, kI64 };

constexpr int64_t dtype_bytes(DType dtype) {
  if (dtype == DType::kI64) return 8;
  return dtype == DType::kBf16 || dtype == DType::kF16 ? 2 : 4;
}

constexpr bool is_float(DType dtype) { return dtype == DType::kBf16 || dtype == DType::kF16 || dtype == DType::kF32; }

constexpr std::string_view name_of(DType dtype) {
  switch (dtype) {
    case DType::kBf16: return "bf16";
    case DType::kF16: return "f16";
    case DType::kF32: return "f32";
    case DType::kI32: return "i32";
    case DType::kI64: return "i64";
  }
  return "unknown";
}

// Calls visit(std::integral_constant<DType, dtype>{}), to turn a run-time float type into a template argument.
template <class Visit>
constexpr auto with_float_dtype(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kBf16: return visit(std::integral_constant<DType, DType::kBf16>{});
    case DType::kF16: return visit(std::integral_constant<DType, DType::kF16>{});
    default: return visit(std::integral_constant<DType, DType::kF32>{});
  }
}

constexpr float round_to(DType dtype, float value) {
  if (dtype == DType::kF32) return value;
  return dtype == DType::kBf16 ? bf16_to_float(float_to_bf16(value)) : f16_to_float(float_to_f16(value));
}

// These three need `data` aligned to its type.
BLOCKSCALE_HOST_DEVICE inline float load_float(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kF32) return static_cast<const float*>(data)[index];
  const uint16_t bits = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::kBf16 ? bf16_to_float(bits) : f16_to_float(bits);
}

BLOCKSCALE_HOST_DEVICE inline void store_float(void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::kF32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = dtype == DType::kBf16 ? float_to_bf16(value) : float_to_f16(value);
  }
}

BLOCKSCALE_HOST_DEVICE inline int64_t load_integer(const void* data, DType dtype, int64_t index) {
  return dtype == DType::kI64 ? static_cast<const int64_t*>(data)[index] : static_cast<const int32_t*>(data)[index];
}

}  // namespace blockscale
