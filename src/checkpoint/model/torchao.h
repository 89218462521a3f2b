// torchao saves a quantized tensor as one plain tensor for each of its fields, and describes it in the file's metadata.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "checkpoint/files/shards.h"

namespace blockscale::torchao {

// A file with this key in its metadata also has one for each tensor that it lists.
inline constexpr std::string_view kListKey = "tensor_names";

// "P._weight_qdata" for the field "qdata" of "P.weight".
std::string field_name(std::string_view weight, std::string_view field);

// "P.weight" for the tensor of its codes or of its block scales. Empty for any other name.
std::optional<std::string> weight_name(std::string_view tensor);

// Fails unless the metadata describes a format of ours, and every field that it lists is there. The tensors alone do
// not tell FP4 from FP6, nor a global scale that was lost from one that never was.
void check_description(const Shards& shards, const std::string& weight, const Tensor& codes);

}  // namespace blockscale::torchao
