#include "checkpoint/files/safetensors.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>
#include <utility>

#include "base/limits.h"
#include "base/math.h"
#include "base/text_writer.h"
#include "checkpoint/files/file_sniffing.h"

namespace blockscale {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kLengthBytes = 8;
constexpr std::string_view kMetadata = "__metadata__";

std::span<const uint8_t> header_of(const MappedFile& file) {
  const std::span<const uint8_t> bytes = file.bytes();
  const std::string path = file.path().string();
  uint64_t length = 0;
  if (bytes.size() >= kLengthBytes) std::memcpy(&length, bytes.data(), kLengthBytes);
  if (length > 0 && length <= kMaxHeaderBytes && length <= bytes.size() - kLengthBytes) {
    return bytes.subspan(kLengthBytes, length);
  }
  // A true length is followed by a brace, whatever its own bytes happen to spell.
  if (bytes.size() <= kLengthBytes || bytes[kLengthBytes] != '{') refuse_lookalike(file, "a safetensors file");
  if (bytes.size() < kLengthBytes) fail(Status::kBadFile, "{}: is truncated: it has only {} bytes", path, bytes.size());
  if (length == 0) fail(Status::kBadFile, "{}: starts with zeros, not a header; did a download stop early?", path);
  if (length > kMaxHeaderBytes) {
    fail(Status::kBadFile, "{}: claims a header of {} bytes, past the limit of {}; is it a safetensors file?", path,
         length, kMaxHeaderBytes);
  }
  fail(Status::kBadFile, "{}: is truncated: its header needs {} bytes, but the file has {}", path,
       kLengthBytes + length, bytes.size());
}

Shape read_sizes(const Json& entry, std::string_view key, const Tensor& tensor) {
  const Json::Array* items = entry[key].array();
  if (items == nullptr) fail_tensor(tensor, "has no list '{}'", key);
  Shape sizes;
  sizes.reserve(items->size());
  for (const Json& item : *items) {
    if (item.integer() == nullptr || *item.integer() < 0) {
      fail_tensor(tensor, "has {:.40} in its {}, but needs whole numbers from 0 to 2^63 - 1", item.dump(), key);
    }
    sizes.push_back(*item.integer());
  }
  return sizes;
}

Tensor read_entry(const std::string& name, const Json& entry, const MappedFile& file, std::span<const uint8_t> data) {
  Tensor tensor;
  tensor.name = name;
  tensor.file = &file;
  if (entry["dtype"].string() == nullptr) fail_tensor(tensor, "has no dtype");
  tensor.dtype = *entry["dtype"].string();
  tensor.shape = read_sizes(entry, "shape", tensor);

  const Shape range = read_sizes(entry, "data_offsets", tensor);
  if (range.size() != 2 || range[0] > range[1]) {
    fail_tensor(tensor, "has data_offsets {}, but needs [begin, end]", to_string(range));
  }
  const int64_t bytes = range[1] - range[0];
  if (dtype_bits(tensor.dtype) == 0) {
    tensor.opaque_bytes = bytes;
  } else {
    const std::optional<int64_t> needed = size_bytes(tensor);
    if (!needed)
      fail_tensor(tensor, "is {}, which is no whole number of bytes that fits in 64 bits", tensor.describe());
    if (*needed != bytes) fail_tensor(tensor, "has {} bytes, but {} needs {}", bytes, tensor.describe(), *needed);
  }
  if (range[1] > std::ssize(data)) {
    fail_tensor(tensor, "ends at byte {} of the data, but there are only {}; the file is truncated", range[1],
                data.size());
  }
  tensor.bytes = data.subspan(range[0], bytes);
  return tensor;
}

void check_tiling(std::span<const Tensor> tensors, const MappedFile& file, std::span<const uint8_t> data) {
  std::vector<const Tensor*> by_offset;
  for (const Tensor& tensor : tensors) {
    if (!tensor.bytes.empty()) by_offset.push_back(&tensor);
  }
  std::ranges::sort(by_offset, {}, [](const Tensor* tensor) { return tensor->bytes.data(); });
  const uint8_t* covered = data.data();
  for (size_t i = 0; i < by_offset.size(); ++i) {
    const Tensor& tensor = *by_offset[i];
    const int64_t gap = tensor.bytes.data() - covered;
    if (gap < 0) fail_tensor(tensor, "overlaps '{}'", by_offset[i - 1]->name);
    if (gap > 0) fail_tensor(tensor, "comes after {} bytes that belong to no tensor", gap);
    covered += tensor.bytes.size();
  }
  if (const int64_t left = data.data() + data.size() - covered; left != 0) {
    fail(Status::kBadFile, "{}: ends in {} bytes that belong to no tensor", file.path().string(), left);
  }
}

}  // namespace

std::optional<int64_t> size_bytes(const TensorSpec& tensor) {
  int64_t bits = dtype_bits(tensor.dtype);
  if (bits == 0) return tensor.opaque_bytes;
  // Zeros are left to the end, so that the other sides of an empty tensor can be multiplied safely too.
  for (const int64_t side : tensor.shape) {
    if (__builtin_mul_overflow(bits, std::max<int64_t>(side, 1), &bits)) return std::nullopt;
  }
  if (std::ranges::count(tensor.shape, 0) > 0) return 0;
  return bits % 8 == 0 ? std::optional(bits / 8) : std::nullopt;
}

SafetensorsFile::SafetensorsFile(const std::filesystem::path& path) : TensorFile(path) {
  const std::span<const uint8_t> text = header_of(*file_);
  const std::span<const uint8_t> data = file_->bytes().subspan(kLengthBytes + text.size());
  MappedFile::prefetch(text);
  const Json header = Json::parse(as_text(text), path.string() + ": header");
  MappedFile::release(text);
  if (header.object() == nullptr) fail(Status::kBadFile, "{}: the header is not a JSON object", path.string());

  tensors_.reserve(header.object()->size());
  for (const auto& [name, entry] : *header.object()) {
    if (name != kMetadata) {
      tensors_.push_back(read_entry(name, entry, *file_, data));
    } else if (entry.object() != nullptr) {
      Json::Object members = *entry.object();
      std::ranges::sort(members, {}, &Json::Object::value_type::first);
      metadata_ = std::move(members);
    }
  }
  check_tiling(tensors_, *file_, data);
  std::ranges::sort(tensors_, {}, &Tensor::name);
}

SafetensorsWriter::SafetensorsWriter(const std::filesystem::path& path, const ListTensors& list, const Json& metadata)
    : file_(path) {
  // Wide types go first, which leaves every tensor aligned to its type.
  std::map<int, int64_t, std::greater<>> starts_by_bits;  // At first, the sizes.
  list([&](const TensorSpec& tensor) {
    const std::optional<int64_t> bytes = size_bytes(tensor);
    if (!bytes) {
      fail(Status::kUnsupported, "cannot write '{}': the size of {} {} is unknown", tensor.name, tensor.dtype,
           to_string(tensor.shape));
    }
    int64_t& next = starts_by_bits[dtype_bits(tensor.dtype)];
    unwritten_.push_back({next, next + *bytes});
    next += *bytes;
  });
  int64_t end = 0;
  for (auto& [bits, start] : starts_by_bits) end += std::exchange(start, end);

  TextWriter header(file_, kLengthBytes);
  header.add("{");
  std::string_view separator;
  const auto add_member = [&](std::string_view name, const std::string& value) {
    header.add(fmt::format("{}{}:{}", std::exchange(separator, ","), Json(name).dump(), value));
  };
  if (!metadata.is_null()) add_member(kMetadata, metadata.dump());
  auto range = unwritten_.begin();
  list([&](const TensorSpec& tensor) {
    const int64_t start = starts_by_bits[dtype_bits(tensor.dtype)];
    *range = {start + range->begin, start + range->end};
    add_member(tensor.name,
               fmt::format(R"({{"dtype":{},"shape":[{}],"data_offsets":[{},{}]}})", Json(tensor.dtype).dump(),
                           fmt::join(tensor.shape, ","), range->begin, range->end));
    ++range;
  });
  header.add("}");
  header.add(std::string(round_up(header.end(), 8) - header.end(), ' '));
  header.flush();

  constexpr uint64_t kLargestHeaderThatOthersRead = 100'000'000;
  const uint64_t length = header.end() - kLengthBytes;
  if (length > kLargestHeaderThatOthersRead) {
    fail(Status::kUnsupported, "cannot write {}: its header would have {} bytes, and the safetensors library reads {}",
         path.string(), length, kLargestHeaderThatOthersRead);
  }
  file_.write_at(0, std::bit_cast<std::array<uint8_t, kLengthBytes>>(length));
  for (Unwritten& unwritten : unwritten_) unwritten = {unwritten.begin + header.end(), unwritten.end + header.end()};
}

void SafetensorsWriter::append(size_t index, const void* data, int64_t bytes) {
  Unwritten& range = unwritten_.at(index);
  if (bytes > range.end - range.begin) fail(Status::kInternal, "tensor {} was given more bytes than its shape", index);
  file_.write_at(range.begin, {static_cast<const uint8_t*>(data), static_cast<size_t>(bytes)});
  range.begin += bytes;
}

void SafetensorsWriter::commit() {
  for (const Unwritten& range : unwritten_) {
    if (range.begin != range.end)
      fail(Status::kInternal, "{} bytes of a tensor are unwritten", range.end - range.begin);
  }
  file_.commit();
}

}  // namespace blockscale
