// The tensors of one mapped file, whatever its container.
#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "base/json.h"
#include "checkpoint/files/tensor.h"

namespace blockscale {

class TensorFile {
 public:
  const std::filesystem::path& path() const { return file_->path(); }
  const Json& metadata() const { return metadata_; }  // Null, or an object that is sorted by key.
  // Null if there is no such key, or its value is no string.
  const std::string* metadata_text(std::string_view key) const;
  std::span<const Tensor> tensors() const { return tensors_; }  // Sorted by name.
  const Tensor* find(std::string_view name) const;
  const Tensor& at(std::string_view name) const;

 protected:
  // A container's constructor reads the header into the members, and adds none of its own.
  explicit TensorFile(const std::filesystem::path& path) : file_(std::make_unique<MappedFile>(path)) {}

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes)
  std::unique_ptr<MappedFile> file_;
  Json metadata_;
  std::vector<Tensor> tensors_;
  // NOLINTEND(misc-non-private-member-variables-in-classes)
};

}  // namespace blockscale
