// Every tensor of a model, whichever file it lies in.
#pragma once

#include <filesystem>
#include <span>
#include <string_view>
#include <vector>

#include "checkpoint/files/safetensors.h"

namespace blockscale {

inline constexpr std::string_view kSingleShardName = "model.safetensors";
inline constexpr std::string_view kIndexName = "model.safetensors.index.json";

class Shards {
 public:
  // A .safetensors file, or a folder with model.safetensors, or an index, or else any .safetensors files.
  // Or a GGUF file, which brings the other parts if it is split.
  explicit Shards(std::filesystem::path path);

  const std::filesystem::path& path() const { return path_; }
  bool is_folder() const { return is_folder_; }
  bool is_gguf() const { return is_gguf_; }
  std::filesystem::path folder() const { return is_folder_ ? path_ : path_.parent_path(); }
  std::span<const TensorFile> files() const { return files_; }

  // Sorted by name.
  std::span<const Tensor* const> tensors() const { return tensors_; }
  std::span<const Tensor* const> starting_with(std::string_view prefix) const;
  const Tensor* find(std::string_view name) const;
  const Tensor& at(std::string_view name) const;

 private:
  void open_indexed(const std::filesystem::path& index_path);
  void open_unindexed();
  void sort_tensors();

  std::filesystem::path path_;
  bool is_folder_ = false;
  bool is_gguf_ = false;
  std::vector<TensorFile> files_;
  std::vector<const Tensor*> tensors_;
};

// True for a dangling link too, which should be reported and not passed over.
bool is_listed(const std::filesystem::path& path);

}  // namespace blockscale
