#include "base/json.h"

#include <rapidjson/error/en.h>
#include <rapidjson/memorystream.h>
#include <rapidjson/prettywriter.h>
#include <rapidjson/reader.h>
#include <rapidjson/stringbuffer.h>

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/limits.h"

namespace blockscale {
namespace {

// Receives RapidJSON's events, and so has its names.
// NOLINTBEGIN(readability-identifier-naming)
class TreeBuilder {
 public:
  explicit TreeBuilder(std::string_view source) : source_(source) {}
  Json take() { return std::move(values_.back()); }

  bool Null() { return add({}); }
  bool Bool(bool value) { return add(value); }
  bool Int(int value) { return add(value); }
  bool Uint(unsigned value) { return add(value); }
  bool Int64(int64_t value) { return add(value); }
  bool Uint64(uint64_t value) { return std::in_range<int64_t>(value) ? add(value) : add(static_cast<double>(value)); }
  bool Double(double value) { return add(value); }
  // Never called: our flags do not ask for numbers as text.
  static bool RawNumber(const char* /*text*/, rapidjson::SizeType /*size*/, bool /*copy*/) { return false; }
  bool String(const char* text, rapidjson::SizeType size, bool /*copy*/) { return add(std::string(text, size)); }
  bool Key(const char* text, rapidjson::SizeType size, bool /*copy*/) {
    keys_.emplace_back(text, size);
    return true;
  }
  bool StartArray() { return descend(); }
  bool StartObject() { return descend(); }

  bool EndArray(rapidjson::SizeType count) {
    Json::Array items(std::make_move_iterator(values_.end() - count), std::make_move_iterator(values_.end()));
    return ascend(count, std::move(items));
  }

  bool EndObject(rapidjson::SizeType count) {
    refuse_repeated_key(count);
    Json::Object members;
    members.reserve(count);
    for (size_t left = count; left > 0; --left) {
      members.emplace_back(std::move(keys_[keys_.size() - left]), std::move(values_[values_.size() - left]));
    }
    keys_.resize(keys_.size() - count);
    return ascend(count, std::move(members));
  }

 private:
  bool add(Json value) {
    values_.push_back(std::move(value));
    return true;
  }

  bool descend() {
    if (++depth_ > kMaxJsonDepth)
      fail(Status::kBadFile, "{}: JSON nested past the limit of {}", source_, kMaxJsonDepth);
    return true;
  }

  bool ascend(size_t count, Json container) {
    --depth_;
    values_.resize(values_.size() - count);
    return add(std::move(container));
  }

  void refuse_repeated_key(rapidjson::SizeType count) {
    sorted_keys_.assign(keys_.end() - count, keys_.end());
    std::ranges::sort(sorted_keys_);
    const auto repeated = std::ranges::adjacent_find(sorted_keys_);
    if (repeated != sorted_keys_.end()) fail(Status::kBadFile, "{}: '{}' appears twice", source_, *repeated);
  }

  std::string_view source_;
  std::vector<Json> values_;  // Those of the containers that are still open.
  std::vector<std::string> keys_;
  std::vector<std::string_view> sorted_keys_;
  int64_t depth_ = 0;
};
// NOLINTEND(readability-identifier-naming)

// What people write by hand and JSON lacks, where RapidJSON would say only "Invalid value" or the like.
std::optional<std::string_view> habit_at(std::string_view before, std::string_view rest) {
  before = before.substr(0, before.find_last_not_of(" \t\r\n") + 1);
  if (before.ends_with(',') && (rest.starts_with('}') || rest.starts_with(']'))) return "Remove the last comma";
  if (rest.starts_with("//") || rest.starts_with("/*") || rest.starts_with('#')) return "JSON has no comments";
  if (rest.starts_with("```")) return "Remove the Markdown fence";
  if (rest.starts_with('\'')) return "Strings need double quotes";
  if (rest.starts_with("True") || rest.starts_with("False")) return "Write true and false in lower case";
  return std::nullopt;
}

// A path may hold any bytes, but JSON only UTF-8.
std::string valid_utf8(std::string_view text) {
  std::string valid;
  while (!text.empty()) {
    rapidjson::MemoryStream stream(text.data(), text.size());
    unsigned code_point = 0;
    const bool decoded = rapidjson::UTF8<>::Decode(stream, &code_point);
    valid += decoded ? text.substr(0, stream.Tell()) : "\uFFFD";
    text.remove_prefix(decoded ? stream.Tell() : 1);
  }
  return valid;
}

template <class Writer>
void write(const Json& json, Json::Style style, Writer& writer) {  // NOLINT(misc-no-recursion): depth is limited.
  if (const auto* members = json.object()) {
    writer.StartObject();
    for (const auto& [key, value] : *members) {
      const std::string name = valid_utf8(key);
      writer.Key(name.data(), static_cast<rapidjson::SizeType>(name.size()));
      write(value, style, writer);
    }
    writer.EndObject();
  } else if (const auto* items = json.array()) {
    writer.StartArray();
    for (const Json& item : *items) write(item, style, writer);
    writer.EndArray();
  } else if (const auto* text = json.string()) {
    const std::string valid = valid_utf8(*text);
    writer.String(valid.data(), static_cast<rapidjson::SizeType>(valid.size()));
  } else if (const auto* flag = json.boolean()) {
    writer.Bool(*flag);
  } else if (const auto* integer = json.integer()) {
    writer.Int64(*integer);
  } else if (const auto number = json.number(); number && (style != Json::Style::kReport || std::isfinite(*number))) {
    writer.Double(*number);
  } else {
    writer.Null();
  }
}

template <template <class, class, class, class, unsigned> class Writer>
using WriterOf = Writer<rapidjson::StringBuffer, rapidjson::UTF8<>, rapidjson::UTF8<>, rapidjson::CrtAllocator,
                        rapidjson::kWriteNanAndInfFlag>;

}  // namespace

Json Json::parse(std::string_view text, std::string_view source) {
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());

  constexpr unsigned kFlags = rapidjson::kParseNanAndInfFlag | rapidjson::kParseIterativeFlag |
                              rapidjson::kParseFullPrecisionFlag | rapidjson::kParseValidateEncodingFlag;
  rapidjson::MemoryStream stream(text.data(), text.size());
  TreeBuilder builder(source);
  rapidjson::ParseResult result = rapidjson::Reader().Parse<kFlags>(stream, builder);
  // RapidJSON takes a zero byte for the end.
  if (!result.IsError() && stream.Tell() < text.size()) {
    result.Set(rapidjson::kParseErrorDocumentRootNotSingular, stream.Tell());
  }
  if (result.IsError()) {
    const std::string_view before = text.substr(0, result.Offset());
    std::string_view reason = rapidjson::GetParseError_En(result.Code());
    reason.remove_suffix(1);
    fail(Status::kBadFile, "{}: bad JSON at line {}, column {}: {}", source, 1 + std::ranges::count(before, '\n'),
         before.size() - before.rfind('\n'), habit_at(before, text.substr(before.size())).value_or(reason));
  }
  return builder.take();
}

bool is_utf8(std::string_view text) { return valid_utf8(text) == text; }

std::optional<double> Json::number() const {
  if (const auto* whole = integer()) return static_cast<double>(*whole);
  if (const auto* real = std::get_if<double>(&value_)) return *real;
  return std::nullopt;
}

const Json& Json::operator[](std::string_view key) const {
  static const Json kNull;
  if (const Object* members = object()) {
    for (const auto& [name, value] : *members) {
      if (name == key) return value;
    }
  }
  return kNull;
}

void Json::set(std::string_view key, Json value) {
  auto& members = std::get<Object>(value_);
  const auto member = std::ranges::find(members, key, &Object::value_type::first);
  if (member == members.end()) {
    members.emplace_back(key, std::move(value));
  } else {
    member->second = std::move(value);
  }
}

void Json::erase(std::string_view key) {
  std::erase_if(std::get<Object>(value_), [&](const auto& member) { return member.first == key; });
}

std::string Json::dump(Style style) const {
  rapidjson::StringBuffer buffer;
  if (style == Style::kCompact) {
    WriterOf<rapidjson::Writer> writer(buffer);
    write(*this, style, writer);
  } else {
    WriterOf<rapidjson::PrettyWriter> writer(buffer);
    writer.SetIndent(' ', 2);
    write(*this, style, writer);
    buffer.Put('\n');
  }
  return {buffer.GetString(), buffer.GetSize()};
}

}  // namespace blockscale
