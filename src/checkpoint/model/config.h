// A model's config.json, with typed look-ups.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "base/json.h"
#include "checkpoint/files/shards.h"

namespace blockscale {

inline constexpr std::string_view kConfigName = "config.json";
// A single file that we write carries its config under this key of its metadata.
inline constexpr std::string_view kEmbeddedConfigKey = "blockscale.config";

class Config {
 public:
  // What the file calls a key, where that is something else.
  using Spellings = std::map<std::string, std::string, std::less<>>;

  Config(Json document, std::string source, Spellings spellings = {});
  // The config that a single file carries, or else config.json in the folder, or else none.
  static Config of(const Shards& shards);

  bool exists() const { return !document_.is_null(); }
  bool is_embedded() const { return is_embedded_; }
  const Json& document() const { return document_; }
  const std::string& source() const { return source_; }
  std::string_view spelling(std::string_view key) const;

  // These look in "text_config" first. Each gives nothing if the key is absent or null, and fails on another type.
  const Json& find(std::string_view key) const;
  std::optional<int64_t> integer(std::string_view key) const;
  std::optional<double> number(std::string_view key) const;
  std::optional<bool> flag(std::string_view key) const;
  std::optional<std::string> text(std::string_view key) const;

  // Fails with "SOURCE: 'KEY' is VALUE, but " and then the rest.
  [[noreturn]] void refuse(std::string_view key, std::string_view rest, Status status = Status::kBadFile) const;

 private:
  Json document_;
  std::string source_;
  Spellings spellings_;
  bool is_embedded_ = false;
};

}  // namespace blockscale
