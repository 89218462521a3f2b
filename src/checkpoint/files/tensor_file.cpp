#include "checkpoint/files/tensor_file.h"

#include <algorithm>

namespace blockscale {

const std::string* TensorFile::metadata_text(std::string_view key) const {
  const Json::Object* members = metadata_.object();
  if (members == nullptr) return nullptr;
  const auto found = std::ranges::lower_bound(*members, key, std::less{}, &Json::Object::value_type::first);
  return found != members->end() && found->first == key ? found->second.string() : nullptr;
}

const Tensor* TensorFile::find(std::string_view name) const {
  const auto found = std::ranges::lower_bound(tensors_, name, std::less{}, &Tensor::name);
  return found != tensors_.end() && found->name == name ? &*found : nullptr;
}

const Tensor& TensorFile::at(std::string_view name) const {
  const Tensor* tensor = find(name);
  if (tensor == nullptr) fail(Status::kBadFile, "{}: has no tensor '{}'", path().string(), name);
  return *tensor;
}

}  // namespace blockscale
