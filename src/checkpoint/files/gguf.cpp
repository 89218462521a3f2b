#include "checkpoint/files/gguf.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <string>
#include <utility>

#include "base/limits.h"
#include "base/math.h"
#include "checkpoint/files/file_sniffing.h"
#include "checkpoint/files/shards.h"

namespace blockscale {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "GGUF";
constexpr int64_t kMostKeys = 1 << 16;
constexpr int64_t kMostTensors = 1 << 20;
constexpr int64_t kMostDimensions = 4;

enum class ValueType : uint8_t { kU8, kI8, kU16, kI16, kU32, kI32, kF32, kBool, kString, kArray, kU64, kI64, kF64 };

struct TensorType {
  uint32_t id;
  std::string_view name;
  int64_t record_values;
  int64_t record_bytes;
};

constexpr auto kTensorTypes = std::to_array<TensorType>({
    {0, "F32", 1, 4},         {1, "F16", 1, 2},         {2, "Q4_0", 32, 18},     {3, "Q4_1", 32, 20},
    {6, "Q5_0", 32, 22},      {7, "Q5_1", 32, 24},      {8, "Q8_0", 32, 34},     {10, "Q2_K", 256, 84},
    {11, "Q3_K", 256, 110},   {12, "Q4_K", 256, 144},   {13, "Q5_K", 256, 176},  {14, "Q6_K", 256, 210},
    {15, "Q8_K", 256, 292},   {16, "IQ2_XXS", 256, 66}, {17, "IQ2_XS", 256, 74}, {18, "IQ3_XXS", 256, 98},
    {19, "IQ1_S", 256, 50},   {20, "IQ4_NL", 32, 18},   {21, "IQ3_S", 256, 110}, {22, "IQ2_S", 256, 82},
    {23, "IQ4_XS", 256, 136}, {24, "I8", 1, 1},         {25, "I16", 1, 2},       {26, "I32", 1, 4},
    {27, "I64", 1, 8},        {28, "F64", 1, 8},        {29, "IQ1_M", 256, 56},  {30, "BF16", 1, 2},
    {34, "TQ1_0", 256, 54},   {35, "TQ2_0", 256, 66},   {39, "MXFP4", 32, 17},   {40, "NVFP4", 64, 36},
    {41, "Q1_0", 128, 18},
});

// Nothing is allocated for a count or a length until the bytes that it claims are known to be there.
class HeaderReader {
 public:
  explicit HeaderReader(const MappedFile& file) : bytes_(file.bytes()), path_(file.path().string()) {}

  const std::string& path() const { return path_; }
  int64_t position() const { return static_cast<int64_t>(position_); }

  std::span<const uint8_t> take(uint64_t size) {
    if (size > kMaxHeaderBytes - position_) {
      fail(Status::kBadFile, "{}: claims a header past the limit of {} bytes", path_, kMaxHeaderBytes);
    }
    if (size > bytes_.size() - position_) {
      fail(Status::kBadFile, "{}: is truncated: it ends inside its header, after {} bytes", path_, bytes_.size());
    }
    if (position_ + size > prefetched_) {
      const auto ahead = bytes_.subspan(position_, std::min(bytes_.size() - position_, size_t{1} << 20));
      MappedFile::prefetch(ahead);
      prefetched_ = position_ + ahead.size();
    }
    position_ += size;
    return bytes_.subspan(position_ - size, size);
  }

  template <class Number>
  Number number() {
    Number value;
    std::memcpy(&value, take(sizeof(value)).data(), sizeof(value));
    return value;
  }

  template <class Number>
  int64_t count(int64_t highest, std::string_view what) {
    const auto value = number<Number>();
    if (std::cmp_greater(value, highest)) {
      fail(Status::kBadFile, "{}: claims {} {}, past the limit of {}", path_, value, what, highest);
    }
    return static_cast<int64_t>(value);
  }

  std::string_view text() { return as_text(take(number<uint64_t>())); }

  std::string name() {
    const std::string_view name = text();
    if (!is_utf8(name)) fail(Status::kBadFile, "{}: the name that ends at byte {} is not UTF-8", path_, position_);
    return std::string(name);
  }

  ValueType type() {
    const auto id = number<uint32_t>();
    if (id > static_cast<uint32_t>(ValueType::kF64)) {
      fail(Status::kBadFile, "{}: has a value of the unknown type {} at byte {}", path_, id, position_);
    }
    return static_cast<ValueType>(id);
  }

  Json value(ValueType type) {
    switch (type) {
      case ValueType::kU8: return number<uint8_t>();
      case ValueType::kI8: return number<int8_t>();
      case ValueType::kU16: return number<uint16_t>();
      case ValueType::kI16: return number<int16_t>();
      case ValueType::kU32: return number<uint32_t>();
      case ValueType::kI32: return number<int32_t>();
      case ValueType::kU64: return number<uint64_t>();
      case ValueType::kI64: return number<int64_t>();
      case ValueType::kF32: return double{number<float>()};
      case ValueType::kF64: return number<double>();
      case ValueType::kBool: return number<uint8_t>() != 0;
      case ValueType::kString: {
        const std::string_view string = text();
        return is_utf8(string) ? Json(string) : Json();
      }
      case ValueType::kArray: skip_array(1); break;
    }
    return Json::Array{};
  }

 private:
  void skip_array(int64_t depth) {  // NOLINT(misc-no-recursion): depth is limited.
    if (depth > kMaxJsonDepth) fail(Status::kBadFile, "{}: arrays nested past the limit of {}", path_, kMaxJsonDepth);
    const ValueType item = type();
    const int64_t items = count<uint64_t>(kMaxHeaderBytes, "items in an array");
    constexpr std::array kItemBytes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};
    if (item == ValueType::kString) {
      for (int64_t i = 0; i < items; ++i) text();
    } else if (item == ValueType::kArray) {
      for (int64_t i = 0; i < items; ++i) skip_array(depth + 1);
    } else {
      take(items * kItemBytes.at(static_cast<size_t>(item)));
    }
  }

  std::span<const uint8_t> bytes_;
  std::string path_;
  size_t position_ = 0;
  size_t prefetched_ = 0;
};

void check_version(HeaderReader& header) {
  const auto version = header.number<uint32_t>();
  if (version == 2 || version == 3) return;
  if (version == 2U << 24 || version == 3U << 24) {
    fail(Status::kUnsupported, "{}: is big-endian GGUF, which is not supported", header.path());
  }
  fail(Status::kUnsupported, "{}: is GGUF version {}, but only 2 and 3 can be read", header.path(), version);
}

Json read_metadata(HeaderReader& header, int64_t keys) {
  Json::Object members;
  for (int64_t i = 0; i < keys; ++i) {
    std::string key = header.name();
    members.emplace_back(std::move(key), header.value(header.type()));
  }
  std::ranges::sort(members, {}, &Json::Object::value_type::first);
  const auto twin = std::ranges::adjacent_find(members, {}, &Json::Object::value_type::first);
  if (twin != members.end()) fail(Status::kBadFile, "{}: '{}' appears twice", header.path(), twin->first);
  return members;
}

int64_t alignment_of(const Json& metadata, const std::string& path) {
  const Json& value = metadata["general.alignment"];
  if (value.is_null()) return 32;
  const int64_t* bytes = value.integer();
  if (bytes == nullptr || *bytes > kMaxHeaderBytes || *bytes < 1 ||
      !std::has_single_bit(static_cast<uint64_t>(*bytes))) {
    fail(Status::kBadFile, "{}: 'general.alignment' is {:.40}, but must be a power of two", path, value.dump());
  }
  return *bytes;
}

// A tensor whose bytes are still an offset into the data and a size.
struct Entry {
  Tensor tensor;
  int64_t offset = 0;
  int64_t bytes = 0;
};

Entry read_entry(HeaderReader& header, const MappedFile& file) {
  constexpr int64_t kLargest = int64_t{1} << 56;
  Entry entry;
  Tensor& tensor = entry.tensor;
  tensor.name = header.name();
  tensor.file = &file;
  tensor.shape.resize(header.count<uint32_t>(kMostDimensions, "dimensions"));
  for (int64_t& side : tensor.shape) side = header.count<uint64_t>(kLargest, "values along a dimension");
  std::ranges::reverse(tensor.shape);
  const auto id = header.number<uint32_t>();
  entry.offset = header.count<uint64_t>(kLargest, "bytes before a tensor");

  // An unknown type has an unknown size too. It gets no bytes, and does no harm unless it is needed.
  const auto* type = std::ranges::find(kTensorTypes, id, &TensorType::id);
  tensor.dtype = type == kTensorTypes.end() ? fmt::format("GGML_TYPE_{}", id) : std::string(type->name);
  int64_t values = 1;
  for (const int64_t side : tensor.shape) {
    if (__builtin_mul_overflow(values, std::max<int64_t>(side, 1), &values) || values > kLargest) {
      fail_tensor(tensor, "is {}, which is too large for any file", tensor.describe());
    }
  }
  if (type == kTensorTypes.end()) return entry;
  if ((tensor.shape.empty() ? 1 : tensor.shape.back()) % type->record_values != 0) {
    fail_tensor(tensor, "is {}, but that type needs rows of a multiple of {}", tensor.describe(), type->record_values);
  }
  if (std::ranges::count(tensor.shape, 0) == 0) entry.bytes = values / type->record_values * type->record_bytes;
  return entry;
}

void place(std::vector<Entry>& entries, std::span<const uint8_t> data, int64_t alignment) {
  std::ranges::sort(entries, {}, [](const Entry& entry) { return std::pair(entry.offset, entry.bytes); });
  const Entry* previous = nullptr;
  for (Entry& entry : entries) {
    if (entry.offset % alignment != 0) {
      fail_tensor(entry.tensor, "starts at byte {} of the data, which is no multiple of {}", entry.offset, alignment);
    }
    if (entry.offset + entry.bytes > std::ssize(data)) {
      fail_tensor(entry.tensor, "ends at byte {} of the data, but there are only {}; the file is truncated",
                  entry.offset + entry.bytes, data.size());
    }
    if (previous != nullptr && entry.offset < previous->offset + previous->bytes) {
      fail_tensor(entry.tensor, "overlaps '{}'", previous->tensor.name);
    }
    entry.tensor.bytes = data.subspan(entry.offset, entry.bytes);
    previous = &entry;
  }
}

int64_t split_key(const TensorFile& file, std::string_view key, int64_t absent) {
  const Json& value = file.metadata()[key];
  if (value.is_null()) return absent;
  if (value.integer() == nullptr || *value.integer() < 0 || *value.integer() > kMostTensors) {
    fail(Status::kBadFile, "{}: '{}' is {:.40}, but must be a count", file.path().string(), key, value.dump());
  }
  return *value.integer();
}

}  // namespace

GgufFile::GgufFile(const fs::path& path) : TensorFile(path) {
  const std::span<const uint8_t> bytes = file_->bytes();
  if (!as_text(bytes).starts_with(kMagic)) {
    refuse_lookalike(*file_, "a GGUF file");
    fail(Status::kBadFile, "{}: does not start with '{}'; is it a GGUF file?", path.string(), kMagic);
  }
  HeaderReader header(*file_);
  header.take(kMagic.size());
  check_version(header);
  const int64_t tensors = header.count<uint64_t>(kMostTensors, "tensors");
  metadata_ = read_metadata(header, header.count<uint64_t>(kMostKeys, "keys"));
  std::vector<Entry> entries;
  while (std::ssize(entries) < tensors) entries.push_back(read_entry(header, *file_));
  MappedFile::release(bytes.first(header.position()));

  const int64_t alignment = alignment_of(metadata_, header.path());
  place(entries, bytes.subspan(std::min(round_up(header.position(), alignment), std::ssize(bytes))), alignment);
  for (Entry& entry : entries) tensors_.push_back(std::move(entry.tensor));
  std::ranges::sort(tensors_, {}, &Tensor::name);
  const auto twin = std::ranges::adjacent_find(tensors_, {}, &Tensor::name);
  if (twin != tensors_.end()) fail_tensor(*twin, "appears twice");
}

bool is_gguf(const fs::path& path) {
  return path.extension() == ".gguf" || as_text(MappedFile(path).bytes()).starts_with(kMagic);
}

std::vector<TensorFile> open_gguf_parts(const fs::path& path) {
  std::vector<TensorFile> parts;
  GgufFile given(path);
  const int64_t count = split_key(given, "split.count", 1);
  if (count <= 1) {
    parts.push_back(std::move(given));
    return parts;
  }

  const auto ending = [&](int64_t index) { return fmt::format("-{:05}-of-{:05}.gguf", index + 1, count); };
  const std::string own_ending = ending(split_key(given, "split.no", 0));
  const std::string name = path.string();
  if (!name.ends_with(own_ending)) {
    fail(Status::kBadFile, "{}: is one of {} parts, and the others can be found only if its name ends in {}", name,
         count, own_ending);
  }
  int64_t tensors = 0;
  for (int64_t index = 0; index < count; ++index) {
    const std::string part_name = name.substr(0, name.size() - own_ending.size()) + ending(index);
    if (!is_listed(part_name)) fail(Status::kBadFile, "{}: this shard is missing", part_name);
    const TensorFile& part = parts.emplace_back(GgufFile(part_name));
    if (split_key(part, "split.no", -1) != index || split_key(part, "split.count", -1) != count) {
      fail(Status::kBadFile, "{}: its 'split.no' and 'split.count' do not say that it is part {} of {}", part_name,
           index + 1, count);
    }
    tensors += std::ssize(part.tensors());
  }
  if (const int64_t promised = split_key(given, "split.tensors.count", tensors); promised != tensors) {
    fail(Status::kBadFile, "{}: 'split.tensors.count' is {}, but the parts hold {}", name, promised, tensors);
  }
  return parts;
}

}  // namespace blockscale
