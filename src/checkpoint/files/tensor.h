// A named array in a mapped file.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "base/mapped_file.h"
#include "formats/dtype.h"

namespace blockscale {

using Shape = std::vector<int64_t>;

struct TensorSpec {
  std::string name;
  std::string dtype;  // As safetensors spells it: "BF16", "F8_E4M3". One that we do not know is kept, and never read.
  Shape shape;
  std::optional<int64_t> opaque_bytes;  // The size, for such a type only, so that the tensor can be copied.
};

struct Tensor : TensorSpec {
  std::span<const uint8_t> bytes;  // Not aligned.
  const MappedFile* file = nullptr;

  // Empty unless it is BF16, F16, F32, I32 or I64.
  std::optional<DType> plain_dtype() const;
  bool holds_floats() const;
  // These two fail unless it is BF16, F16 or F32.
  DType float_dtype() const;
  std::vector<float> floats() const;
  // An element of a tensor that is I32 or I64.
  int64_t integer(int64_t index) const;
  // "BF16 [2, 3]"
  std::string describe() const;
};

// Visits a part of a mapped file a step at a time, with only that step resident.
template <class Visit>
void for_each_chunk_of(std::span<const uint8_t> bytes, size_t step_bytes, const Visit& visit) {
  for (size_t done = 0; done < bytes.size(); done += step_bytes) {
    const auto chunk = bytes.subspan(done, std::min(step_bytes, bytes.size() - done));
    MappedFile::prefetch(chunk);
    visit(chunk);
    MappedFile::release(chunk);
  }
}

template <class Visit>
void for_each_chunk_of(const Tensor& tensor, size_t step_bytes, const Visit& visit) {
  for_each_chunk_of(tensor.bytes, step_bytes, visit);
}

std::string_view dtype_name(DType dtype);
// 0 for a type that we do not know.
int dtype_bits(std::string_view dtype);
int64_t total_bytes(std::span<const Tensor* const> tensors);
// "[2, 3]"
std::string to_string(const Shape& shape);

// "FILE: 'NAME'"
inline std::string where(const Tensor& tensor) { return tensor.file->path().string() + ": '" + tensor.name + "'"; }

// Fails with where() and then the rest of the sentence.
template <class... Args>
[[noreturn]] void fail_tensor(const Tensor& tensor, fmt::format_string<Args...> rest, Args&&... args) {
  fail(Status::kBadFile, "{} {}", where(tensor), fmt::format(rest, std::forward<Args>(args)...));
}

}  // namespace blockscale
