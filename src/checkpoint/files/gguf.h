// One GGUF file: typed metadata, a table of tensors, then their aligned bytes.
#pragma once

#include <filesystem>
#include <vector>

#include "checkpoint/files/tensor_file.h"

namespace blockscale {

// Reads and checks the header, and nothing else. Shapes are slowest first, as in safetensors, and count values. A
// quantized type keeps ggml's name, such as "MXFP4". Metadata arrays, such as the vocabulary, come out empty.
class GgufFile : public TensorFile {
 public:
  explicit GgufFile(const std::filesystem::path& path);
};

// By its name or by its first bytes.
bool is_gguf(const std::filesystem::path& path);

// Every part of a split model in order, given any one of them; or else just that file.
std::vector<TensorFile> open_gguf_parts(const std::filesystem::path& path);

}  // namespace blockscale
