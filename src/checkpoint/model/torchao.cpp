#include "checkpoint/model/torchao.h"

#include <algorithm>
#include <array>

namespace blockscale::torchao {
namespace {

constexpr std::array<std::string_view, 3> kMxElements{"float4_e2m1fn_x2", "float8_e4m3fn", "float8_e5m2"};

// Any shard may hold it.
Json find_description(const Shards& shards, const std::string& weight, const Tensor& codes) {
  for (const TensorFile& file : shards.files()) {
    if (const std::string* text = file.metadata_text(weight)) {
      return Json::parse(*text, fmt::format("{}: the metadata of '{}'", file.path().string(), weight));
    }
  }
  fail_tensor(codes, "is named as torchao's, but the file's metadata has no description of '{}'", weight);
}

bool is_ours(const Json& description) {
  const Json& attributes = description["_data"];
  if (description["_type"] == Json("NVFP4Tensor")) return attributes["block_size"] == Json(16);
  const std::string* element = attributes["elem_dtype"]["_data"].string();
  return description["_type"] == Json("MXTensor") && attributes["block_size"] == Json(32) && element != nullptr &&
         std::ranges::count(kMxElements, *element) > 0;
}

}  // namespace

std::string field_name(std::string_view weight, std::string_view field) {
  const size_t leaf = weight.rfind('.') + 1;
  return fmt::format("{}_{}_{}", weight.substr(0, leaf), weight.substr(leaf), field);
}

std::optional<std::string> weight_name(std::string_view tensor) {
  const size_t leaf = tensor.rfind('.') + 1;
  const std::string_view own = tensor.substr(leaf);
  if (!own.starts_with('_') || !(own.substr(1).ends_with("_qdata") || own == "_weight_scale")) return std::nullopt;
  return fmt::format("{}{}", tensor.substr(0, leaf), own.substr(1, own.rfind('_') - 1));
}

void check_description(const Shards& shards, const std::string& weight, const Tensor& codes) {
  const Json description = find_description(shards, weight, codes);
  if (!is_ours(description)) {
    fail(Status::kUnsupported, "{} is torchao's {:.40}, and none of NVFP4, MXFP4 and MXFP8 in their usual blocks",
         where(codes), description["_type"].dump());
  }
  if (const Json::Array* fields = description["_tensor_data_names"].array()) {
    for (const Json& field : *fields) {
      if (field.string() != nullptr) shards.at(field_name(weight, *field.string()));
    }
  }
}

}  // namespace blockscale::torchao
