#include "checkpoint/files/tensor.h"

#include <fmt/ranges.h>

#include <array>
#include <cstring>
#include <utility>

namespace blockscale {

std::optional<DType> Tensor::plain_dtype() const {
  for (const DType plain : {DType::kBf16, DType::kF16, DType::kF32, DType::kI32, DType::kI64}) {
    if (dtype == dtype_name(plain)) return plain;
  }
  return std::nullopt;
}

bool Tensor::holds_floats() const {
  const std::optional<DType> plain = plain_dtype();
  return plain && is_float(*plain);
}

DType Tensor::float_dtype() const {
  const std::optional<DType> plain = plain_dtype();
  if (!plain || !is_float(*plain)) fail_tensor(*this, "is {}, but must be BF16, F16 or F32", dtype);
  return *plain;
}

std::vector<float> Tensor::floats() const {
  const DType type = float_dtype();
  MappedFile::prefetch(bytes);
  std::vector<float> values(bytes.size() / dtype_bytes(type));
  for (size_t i = 0; i < values.size(); ++i) {
    if (type == DType::kF32) {
      std::memcpy(&values[i], &bytes[4 * i], 4);
    } else {
      const auto bits = static_cast<uint16_t>(bytes[2 * i] | bytes[2 * i + 1] << 8);
      values[i] = load_float(&bits, type, 0);
    }
  }
  return values;
}

int64_t Tensor::integer(int64_t index) const {
  const DType type = plain_dtype().value();
  int64_t aligned = 0;
  std::memcpy(&aligned, bytes.data() + index * dtype_bytes(type), dtype_bytes(type));
  return type == DType::kI64 ? aligned : static_cast<int32_t>(aligned);
}

std::string Tensor::describe() const { return dtype + " " + to_string(shape); }

std::string_view dtype_name(DType dtype) {
  switch (dtype) {
    case DType::kBf16: return "BF16";
    case DType::kF16: return "F16";
    case DType::kF32: return "F32";
    case DType::kI32: return "I32";
    case DType::kI64: return "I64";
  }
  return "unknown";
}

int dtype_bits(std::string_view dtype) {
  static constexpr auto kBits = std::to_array<std::pair<std::string_view, int>>({
      {"U8", 8},      {"F8_E4M3", 8},     {"F32", 32},        {"BF16", 16},   {"F16", 16}, {"F8_E5M2", 8},
      {"F8_E8M0", 8}, {"F4", 4},          {"BOOL", 8},        {"I8", 8},      {"U16", 16}, {"I16", 16},
      {"U32", 32},    {"I32", 32},        {"U64", 64},        {"I64", 64},    {"F64", 64}, {"C64", 64},
      {"F6_E2M3", 6}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F6_E3M2", 6},
  });
  for (const auto& [name, bits] : kBits) {
    if (name == dtype) return bits;
  }
  return 0;
}

int64_t total_bytes(std::span<const Tensor* const> tensors) {
  int64_t bytes = 0;
  for (const Tensor* tensor : tensors) bytes += std::ssize(tensor->bytes);
  return bytes;
}

std::string to_string(const Shape& shape) {
  constexpr size_t kShown = 8;
  return fmt::format("[{}{}]", fmt::join(std::span(shape).first(std::min(shape.size(), kShown)), ", "),
                     shape.size() > kShown ? ", ..." : "");
}

}  // namespace blockscale
