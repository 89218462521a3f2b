#include "fuzz/targets.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <stdexcept>

#include "checkpoint/tools/comparison.h"
#include "checkpoint/tools/dequantize_model.h"
#include "checkpoint/tools/quantize_model.h"
#include "support/scratch.h"

namespace blockscale::fuzz {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kLargestShardBytes = 1 << 16;

void require(bool holds, const char* promise) {
  if (!holds) throw std::logic_error(promise);
}

template <class Step>
bool is_accepted(const Step& step) {
  try {
    step();
    return true;
  } catch (const Error& error) {
    if (error.status() == Status::kInternal) throw;
    return false;
  }
}

// Takes `text` up to the next `separator` off its front.
std::string_view take_until(std::string_view& text, std::string_view separator) {
  const std::string_view taken = text.substr(0, text.find(separator));
  text.remove_prefix(std::min(text.size(), taken.size() + separator.size()));
  return taken;
}

template <class Number>
Number take_number(std::string_view& words, int base) {
  const std::string_view word = take_until(words, " ");
  Number number = 0;
  std::from_chars(word.data(), word.data() + word.size(), number, base);
  return number;
}

std::string with_true_length(std::string_view file) {
  std::string bytes(file);
  if (file.starts_with(kMeasuredHeader)) {
    const uint64_t length = std::min(file.find('\n'), file.size() - 1) + 1 - kMeasuredHeader.size();
    std::memcpy(bytes.data(), &length, sizeof(length));
  }
  return bytes;
}

// Touches both ends of each row, as packing will.
void check_linear(const Linear& linear, const Layer& layer, int64_t rows, int64_t cols) {
  const ScaledMatrix& matrix = linear.weight;
  const bool has_format = matrix.format == layer.desc.format || matrix.format == layer.desc.shared_format;
  require(has_format && matrix.rows == rows && matrix.cols == cols, "a matrix fits its layer");
  require(std::ssize(linear.bias) == (layer.desc.has_bias ? rows : 0), "a bias fits its matrix");
  require(!first_row_with_nan_scale(matrix), "no scale is NaN");
  for (int64_t row = 0; row < rows; ++row) {
    [[maybe_unused]] const volatile uint32_t ends =
        code_at(matrix.row_codes(row), 0, matrix.format) + code_at(matrix.row_codes(row), cols - 1, matrix.format);
  }
}

void check_layer(const Layer& layer) {
  const MoeShape& shape = layer.desc.shape;
  require(std::ssize(layer.experts) == shape.experts + (shape.shared_intermediate > 0 ? 1 : 0), "no expert is missing");
  require(shape.top_k >= 1 && shape.top_k <= shape.experts, "there are top-k experts");
  require(!layer.router || std::ssize(layer.router->weight) == shape.experts * shape.hidden,
          "the router fits its layer");
  for (int64_t index = 0; index < std::ssize(layer.experts); ++index) {
    const int64_t width = index < shape.experts ? shape.intermediate : shape.shared_intermediate;
    if (layer.desc.activation.gated) check_linear(layer.experts[index].gate, layer, width, shape.hidden);
    check_linear(layer.experts[index].up, layer, width, shape.hidden);
    check_linear(layer.experts[index].down, layer, shape.hidden, width);
  }
}

void no_progress(int64_t /*done*/, int64_t /*total*/) {}

// What `verify --against` does.
bool passes_audit(const Checkpoint& checkpoint, const Checkpoint& original) {
  Findings findings;
  const Audit result = audit(checkpoint, findings, no_progress);
  return is_accepted([&] { compare(checkpoint, original, result, findings, no_progress); }) &&
         findings.faults.all().empty();
}

// What `quantize` or `dequantize` does, whichever suits the checkpoint.
bool converts(const Checkpoint& source, const fs::path& output, size_t choice) {
  const bool is_plain = source.quantized_weight_names().empty();
  NewModel model;
  const bool is_written = is_accepted([&] {
    const QuantizeRequest how{std::array{Format::kNvfp4, Format::kMxfp4, Format::kMxfp8E4m3}[choice % 3],
                              choice % 2 == 0 ? Dialect::kModelOpt : Dialect::kCompressedTensors};
    model = is_plain ? quantize_model(source, how).model : dequantize_model(source, DType::kBf16).model;
    write_model(source, model, {output});
  });
  require(fs::exists(output) == is_written, "output appears whole or not at all");
  if (!is_written) return false;

  const Checkpoint written(output);
  size_t tensors = 0;
  for (const Piece& piece : model.pieces) piece.list([&](const TensorSpec& /*tensor*/) { ++tensors; });
  require(written.shards().tensors().size() == tensors, "every tensor that was written is read back");
  return is_plain ? passes_audit(written, source) : passes_audit(source, written);
}

// Does what every command does. `choice` picks among their options.
bool use_checkpoint(const fs::path& path, const Scratch& scratch, size_t choice) {
  std::optional<Checkpoint> checkpoint;
  if (!is_accepted([&] { checkpoint.emplace(path); })) return false;
  bool is_sound = converts(*checkpoint, scratch / "out.safetensors", choice);
  const bool is_plain = checkpoint->quantized_weight_names().empty();
  for (const LayerName& name : checkpoint->layers()) {
    const bool loads = is_accepted([&] { check_layer(checkpoint->load_layer(name.number)); });
    if (!loads) is_accepted([&] { check_layer(checkpoint->load_layer(name.number, /*with_router=*/false)); });
    is_sound &= loads || is_plain;
  }
  if (!is_sound) passes_audit(*checkpoint, *checkpoint);
  return is_sound;
}

}  // namespace

std::string filled(size_t bytes, uint32_t word) {
  std::string data(bytes, '\0');
  for (size_t done = 0; done < bytes; done += sizeof(word)) {
    std::memcpy(&data[done], &word, std::min(sizeof(word), bytes - done));
  }
  return data;
}

std::string shard_from_listing(std::string_view lines) {
  Json::Object header;
  std::string data;
  while (!lines.empty()) {
    std::string_view words = take_until(lines, "\n");
    TensorSpec tensor{.name = std::string(take_until(words, " ")), .dtype = std::string(take_until(words, " "))};
    const auto word = take_number<uint32_t>(words, 16);
    while (!words.empty()) tensor.shape.push_back(take_number<int64_t>(words, 10));
    const int64_t bytes = size_bytes(tensor).value_or(0);
    if (tensor.dtype.empty() || bytes > kLargestShardBytes - std::ssize(data)) continue;
    header.emplace_back(tensor.name, Json::Object{{"dtype", tensor.dtype},
                                                  {"shape", Json::Array(tensor.shape.begin(), tensor.shape.end())},
                                                  {"data_offsets", Json::Array{data.size(), data.size() + bytes}}});
    data += filled(bytes, word);
  }
  return std::string(kMeasuredHeader) + Json(std::move(header)).dump() + "\n" + data;
}

bool read_json(std::string_view text) {
  Json value;
  if (!is_accepted([&] { value = Json::parse(text, "text"); })) return false;
  const std::string compact = value.dump();
  require(is_utf8(compact), "what is written is UTF-8");
  require(Json::parse(compact, "compact").dump() == compact, "a value survives being written and read");
  require(Json::parse(value.dump(Json::Style::kConfig), "config").dump() == compact, "indenting changes no value");
  Json::parse(value.dump(Json::Style::kReport), "report");
  return true;
}

bool read_safetensors(std::string_view file) {
  const Scratch scratch;
  return use_checkpoint(scratch.write("in.safetensors", with_true_length(file)), scratch, file.size());
}

bool read_gguf(std::string_view file) {
  // A second magic number starts a second part.
  const Scratch scratch;
  const size_t second = file.find("GGUF", 1);
  if (second != std::string_view::npos) scratch.write("in-00002-of-00002.gguf", file.substr(second));
  return use_checkpoint(scratch.write("in-00001-of-00002.gguf", file.substr(0, second)), scratch, file.size());
}

bool read_model(std::string_view listing) {
  const Scratch scratch;
  const size_t choice = listing.size();
  fs::create_directory(scratch / "in");
  take_until(listing, "> ");
  while (!listing.empty()) {
    std::string_view contents = take_until(listing, "\n> ");
    const std::string name(take_until(contents, "\n"));
    if (name.find('/') != std::string::npos) continue;
    scratch.write("in/" + name,
                  name.ends_with(".safetensors") ? with_true_length(shard_from_listing(contents)) : contents);
  }
  return use_checkpoint(scratch / "in", scratch, choice);
}

}  // namespace blockscale::fuzz
