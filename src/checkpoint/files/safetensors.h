// One safetensors file: an 8-byte length, a JSON header of that length, then the tensors' bytes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "base/atomic_file.h"
#include "checkpoint/files/tensor_file.h"

namespace blockscale {

// Reads and checks the header, and nothing else.
class SafetensorsFile : public TensorFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);
};

using VisitTensor = std::function<void(const TensorSpec&)>;
// Visits the same tensors each time that it is called, so that no list of them need be held.
using ListTensors = std::function<void(const VisitTensor&)>;

// Names and shapes come first, so that the data can be streamed. The file appears at commit().
class SafetensorsWriter {
 public:
  SafetensorsWriter(const std::filesystem::path& path, const ListTensors& list, const Json& metadata = {});
  SafetensorsWriter(const std::filesystem::path& path, std::span<const TensorSpec> tensors, const Json& metadata = {})
      : SafetensorsWriter(path, [&](const VisitTensor& visit) { std::ranges::for_each(tensors, visit); }, metadata) {}

  // Adds to the end of tensors[index]. Tensors may be filled in any order.
  void append(size_t index, const void* data, int64_t bytes);
  void commit();

 private:
  struct Unwritten {
    int64_t begin = 0;
    int64_t end = 0;
  };

  AtomicFile file_;
  std::vector<Unwritten> unwritten_;
};

// Empty if the size is unknown, or the shape is not a whole number of bytes that fits in 64 bits.
std::optional<int64_t> size_bytes(const TensorSpec& tensor);

}  // namespace blockscale
