// JSON values: read from configs and headers, and built up for output.
#pragma once

#include <concepts>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace blockscale {

// Json::Object{{"name", "gate"}, {"shape", Json::Array{2, 3}}}. Members keep their order.
class Json {
 public:
  using Array = std::vector<Json>;
  using Object = std::vector<std::pair<std::string, Json>>;

  // NOLINTBEGIN(google-explicit-constructor,misc-explicit-constructor): literals should read as JSON does.
  Json() = default;
  Json(std::nullptr_t) {}
  Json(bool value) : value_(value) {}
  Json(std::integral auto value) : value_(static_cast<int64_t>(value)) {}
  Json(double value) : value_(value) {}
  Json(const char* value) : value_(std::string(value)) {}
  Json(std::string_view value) : value_(std::string(value)) {}
  Json(std::string value) : value_(std::move(value)) {}
  Json(Array value) : value_(std::move(value)) {}
  Json(Object value) : value_(std::move(value)) {}
  // NOLINTEND(google-explicit-constructor,misc-explicit-constructor)

  // Takes what Python writes, a bare Infinity or NaN included, and a UTF-8 byte order mark. Refuses a repeated key.
  // `source` starts each error message.
  static Json parse(std::string_view text, std::string_view source);

  bool is_null() const { return std::holds_alternative<std::monostate>(value_); }
  // Each is null if the value has another type.
  const bool* boolean() const { return std::get_if<bool>(&value_); }
  const int64_t* integer() const { return std::get_if<int64_t>(&value_); }
  const std::string* string() const { return std::get_if<std::string>(&value_); }
  const Array* array() const { return std::get_if<Array>(&value_); }
  const Object* object() const { return std::get_if<Object>(&value_); }
  std::optional<double> number() const;

  // Null if there is no such member, or this is not an object. The search is linear.
  const Json& operator[](std::string_view key) const;
  // These two are for objects.
  void set(std::string_view key, Json value);
  void erase(std::string_view key);

  enum class Style : uint8_t {
    kCompact,
    kReport,  // Indented, and strict: a number that is not finite becomes null.
    kConfig,  // Indented, with Infinity and NaN as Python writes them.
  };
  std::string dump(Style style = Style::kCompact) const;

  bool operator==(const Json&) const = default;

 private:
  std::variant<std::monostate, bool, int64_t, double, std::string, Array, Object> value_;
};

bool is_utf8(std::string_view text);

}  // namespace blockscale
