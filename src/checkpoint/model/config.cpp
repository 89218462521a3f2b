#include "checkpoint/model/config.h"

#include <cmath>
#include <utility>

#include "checkpoint/files/json_file.h"
#include "checkpoint/model/gguf_config.h"

namespace blockscale {
namespace {

// A file that holds just "null" must not pass for no file.
Config from_file(Json document, std::string source) {
  return {document.is_null() ? Json(false) : std::move(document), std::move(source)};
}

}  // namespace

Config::Config(Json document, std::string source, Spellings spellings)
    : document_(std::move(document)), source_(std::move(source)), spellings_(std::move(spellings)) {
  if (exists() && document_.object() == nullptr) fail(Status::kBadFile, "{}: is not a JSON object", source_);
}

Config Config::of(const Shards& shards) {
  if (shards.is_gguf()) {
    Config config = gguf_config(shards.files().front());
    config.is_embedded_ = true;
    return config;
  }
  if (shards.files().size() == 1) {
    const TensorFile& file = shards.files().front();
    const std::string* embedded = file.metadata_text(kEmbeddedConfigKey);
    // A folder's own config.json is the one that its owner sees and edits.
    if (embedded != nullptr && !(shards.is_folder() && is_listed(shards.folder() / kConfigName))) {
      const std::string source = fmt::format("{}: {}", file.path().string(), kEmbeddedConfigKey);
      Config config = from_file(Json::parse(*embedded, source), source);
      config.is_embedded_ = true;
      return config;
    }
  }
  const std::filesystem::path path = shards.folder() / kConfigName;
  if (!is_listed(path)) return {Json(), path.string()};
  return from_file(read_json_file(path), path.string());
}

std::string_view Config::spelling(std::string_view key) const {
  const auto found = spellings_.find(key);
  return found == spellings_.end() ? key : found->second;
}

const Json& Config::find(std::string_view key) const {
  const Json& nested = document_["text_config"][key];
  return nested.is_null() ? document_[key] : nested;
}

std::optional<int64_t> Config::integer(std::string_view key) const {
  if (const int64_t* value = find(key).integer()) return *value;
  const std::optional<double> value = number(key);
  if (!value) return std::nullopt;
  if (*value != std::trunc(*value) || std::abs(*value) > 0x1p62) refuse(key, "must be a whole number");
  return static_cast<int64_t>(*value);
}

std::optional<double> Config::number(std::string_view key) const {
  const Json& value = find(key);
  if (!value.is_null() && !value.number()) refuse(key, "must be a number");
  return value.number();
}

std::optional<bool> Config::flag(std::string_view key) const {
  const Json& value = find(key);
  if (value.is_null()) return std::nullopt;
  if (value.boolean() == nullptr) refuse(key, "must be true or false");
  return *value.boolean();
}

std::optional<std::string> Config::text(std::string_view key) const {
  const Json& value = find(key);
  if (value.is_null()) return std::nullopt;
  if (value.string() == nullptr) refuse(key, "must be a string");
  return *value.string();
}

void Config::refuse(std::string_view key, std::string_view rest, Status status) const {
  const Json& value = find(key);
  fail(status, "{}: '{}' is {:.80}, but {}", source_, spelling(key), value.is_null() ? "missing" : value.dump(), rest);
}

}  // namespace blockscale
