#include "checkpoint/model/dialects.h"

#include <utility>

namespace blockscale {

std::string_view scheme_name(Dialect dialect, Format format) {
  for (const Scheme& scheme : kSchemes) {
    if (scheme.dialect == dialect && scheme.formats.contains(format)) return scheme.name;
  }
  fail(Status::kInvalidArgument, "dialect is '{}', which cannot hold {}", name_of(dialect), name_of(format));
}

const Spelling& spelling_for(Dialect dialect, Format format) {
  if (dialect == Dialect::kGptOss) return kSpellings[2];
  return kSpellings[dialect == Dialect::kCompressedTensors && is_fp4(format) ? 0 : 1];
}

Recipe recipe_for(Dialect dialect, Format format, DType weights) {
  if (dialect != Dialect::kCompressedTensors) return format == Format::kNvfp4 ? Recipe::kModelOpt : Recipe::kMxRceil;
  if (format != Format::kNvfp4) return Recipe::kMxEven175;
  return weights == DType::kBf16 ? Recipe::kCompressedTensorsBf16 : Recipe::kCompressedTensors;
}

Shape global_scale_shape(Dialect dialect) { return dialect == Dialect::kCompressedTensors ? Shape{1} : Shape{}; }

Json without_quantization(Json config) {
  if (config[kExpertTypeKey] == Json("fp4")) config.erase(kExpertTypeKey);
  Json text = config["text_config"];
  for (const std::string_view key : kQuantizationKeys) {
    config.erase(key);
    if (text.object() != nullptr) text.erase(key);
  }
  if (text.object() != nullptr) config.set("text_config", std::move(text));
  return config;
}

}  // namespace blockscale
