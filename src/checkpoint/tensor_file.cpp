#include "checkpoint/tensor_file.h"

#include <algorithm>

namespace blockscale {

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
