#include "checkpoint/model/weight.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/checked.h"
#include "base/limits.h"
#include "checkpoint/files/gguf_records.h"
#include "checkpoint/model/scale_layouts.h"
#include "checkpoint/model/torchao.h"
#include "ops/quantize.h"

namespace blockscale {
namespace {

// A lone layer's state dict has a "weight" with no dot before it.
bool has_ending(std::string_view name, std::string_view ending) {
  return name.ends_with(ending) || (ending.starts_with('.') && name == ending.substr(1));
}

const Tensor* find_with(const Shards& shards, const std::string& name, std::string_view suffix) {
  return shards.find(name + std::string(suffix));
}

// "P.scale" for "P.weight".
std::string scale_beside(const std::string& name) { return name.substr(0, name.rfind('.') + 1) + "scale"; }

// Null if no tensor says that the weight is quantized. Where tensors are missing, it is the likeliest.
const Spelling* find_spelling(const Shards& shards, const std::string& name) {
  const Spelling* by_codes = nullptr;
  const Spelling* by_scales = nullptr;
  for (const Spelling& spelling : kSpellings) {
    if (!has_ending(name, spelling.weight_ending)) continue;
    const Tensor* codes = find_with(shards, name, spelling.codes);
    const bool has_scales = find_with(shards, name, spelling.scales) != nullptr;
    if (codes != nullptr && has_scales) return &spelling;
    if (by_codes == nullptr && codes != nullptr && (!spelling.codes.empty() || !codes->holds_floats()))
      by_codes = &spelling;
    if (has_scales && (by_scales == nullptr || find_with(shards, name, spelling.global_scale) != nullptr)) {
      by_scales = &spelling;
    }
  }
  return by_codes != nullptr ? by_codes : by_scales;
}

// A model's config can only say which scales are the missing ones.
const Spelling* spelling_of(const Shards& shards, std::span<const Declaration> declarations, const std::string& name) {
  const Spelling* found = find_spelling(shards, name);
  const Tensor* codes = name.ends_with(".weight") ? shards.find(name) : nullptr;
  if (codes == nullptr || codes->holds_floats() || find_with(shards, name, found->scales) != nullptr) return found;
  const Dialect declared = declarations.empty() ? found->dialect : declarations.front().dialect;
  if (declared == Dialect::kDeepSeek || shards.find(scale_beside(name)) != nullptr) return &kDeepSeekSpelling;
  return declared == Dialect::kFp8 ? &*std::ranges::find(kSpellings, declared, &Spelling::dialect) : found;
}

void sort_neighbours(const Shards& shards, Weight& weight) {
  const bool in_module = has_ending(weight.name, ".weight");
  const std::string prefix =
      in_module ? weight.name.substr(0, weight.name.size() - std::strlen("weight")) : weight.name + "_";
  for (const Tensor* tensor : shards.starting_with(prefix)) {
    const std::string_view rest = std::string_view(tensor->name).substr(prefix.size());
    if (tensor == weight.elements || tensor == weight.scales || tensor == weight.global_scale ||
        tensor == weight.description || std::ranges::count(weight.activation_scales, tensor) > 0) {
      continue;
    }
    // Beside a bare "weight" lies the whole file, most of which has nothing to do with it.
    if (prefix.empty() &&
        (rest.find('.') != std::string_view::npos || !(rest.starts_with("weight_") || rest.ends_with("_scale"))))
      continue;
    if (std::ranges::count(kActivationScales, rest) > 0) {
      weight.activation_scales.push_back(tensor);
    } else if (rest != "bias" && std::ranges::count(kCacheScales, rest) == 0) {
      fail(Status::kUnsupported, "{} is not supported, and ignoring it would give '{}' the wrong values",
           where(*tensor), weight.name);
    }
  }
}

// Sets the stack, rows and columns from the last two of `sides`.
void set_shape(Weight& weight, const Shape& sides) {
  const Tensor& tensor = *weight.elements;
  if (sides.size() != 2 && sides.size() != 3) {
    fail_tensor(tensor, "is {}, but must be a matrix or a stack of them", tensor.describe());
  }
  weight.stack.assign(sides.begin(), sides.end() - 2);
  weight.rows = sides[sides.size() - (weight.transposed ? 1 : 2)];
  weight.cols = sides[sides.size() - (weight.transposed ? 2 : 1)];
}

void check_limits(const Weight& weight) {
  if (weight.count() <= kMaxExperts && weight.rows <= kMaxDimension && weight.cols <= kMaxDimension) return;
  const std::string tensor = where(*weight.elements);
  check_range(weight.count(), 0, kMaxExperts, tensor + ": the number of experts", Status::kBadFile);
  check_range(weight.cols, 0, kMaxDimension, tensor + ": K", Status::kBadFile);
  // A stack may hold gate and up together.
  check_range(weight.rows, 0, (weight.stack.empty() ? 1 : 2) * kMaxDimension, tensor + ": N", Status::kBadFile);
}

Format find_format(std::span<const Declaration> declarations, const Weight& weight) {
  const Tensor& codes = *weight.elements;
  const Tensor& scales = *weight.scales;
  const bool mx_scales = scales.dtype == "F8_E8M0" || scales.dtype == "U8";
  if (codes.dtype == "F8_E4M3" && mx_scales) return Format::kMxfp8E4m3;
  if (codes.dtype == "F8_E5M2" && mx_scales) return Format::kMxfp8E5m2;
  if (codes.dtype == "F8_E4M3" && scales.holds_floats() && weight.spelling != &kTorchaoSpelling) return Format::kFp8;
  if (codes.dtype == "U8" || codes.dtype == "F4" || (codes.dtype == "I8" && weight.spelling == &kDeepSeekSpelling)) {
    const bool has_nvfp4 = !weight.spelling->global_scale.empty();
    if (has_nvfp4 && (scales.dtype == "F8_E4M3" || (scales.dtype == "U8" && weight.global_scale != nullptr))) {
      return Format::kNvfp4;
    }
    if (mx_scales) return Format::kMxfp4;
  }
  // Under a config that promises FP4, packed codes with other scales are damage, as a cast of the whole model leaves.
  const bool is_promised = codes.dtype == "U8" && !declarations.empty() && !declarations.front().formats.empty();
  fail(is_promised ? Status::kBadFile : Status::kUnsupported,
       "{} is {} and '{}' is {}, which is none of NVFP4, MXFP4, MXFP8 and FP8 in E4M3", where(codes), codes.describe(),
       scales.name, scales.describe());
}

void measure(std::span<const Declaration> declarations, Weight& weight, Format format) {
  const Tensor& codes = *weight.elements;
  const Tensor& scales = *weight.scales;
  const int block = block_size(format);
  const int64_t per_element = is_fp4(format) && codes.dtype != "F4" ? 2 : 1;
  Shape sides = codes.shape;
  if (weight.spelling->codes_in_blocks) {
    if (sides.size() < 3 || sides.back() * per_element != block) {
      fail_tensor(codes, "is {}, but must be U8 [..., rows, blocks, 16]", codes.describe());
    }
    sides.pop_back();
    sides.back() *= block / per_element;
  } else if (sides.size() == 3 && scales.shape.size() == 3 && codes.dtype != "F4" &&
             weight.spelling != &kTorchaoSpelling && !has_float_scales(format)) {
    weight.transposed = scales.shape[2] == sides[2] && scales.shape[1] != sides[1];
  }
  set_shape(weight, sides);
  weight.cols *= per_element;
  check_limits(weight);
  if (weight.cols % block != 0) {
    // FP8 has no blocks of its own, so any K is sound.
    fail(has_float_scales(format) ? Status::kUnsupported : Status::kBadFile,
         "{} is {}, so K = {}, but {} needs a multiple of {}", where(codes), codes.describe(), weight.cols,
         name_of(format), block);
  }
  find_scale_layout(declarations, weight);
}

void check_global_scale(const Shards& shards, const Weight& weight, Format format) {
  if (!has_global_scale(format)) {
    if (weight.global_scale != nullptr)
      fail_tensor(*weight.global_scale, "is a global scale, but {} has none", name_of(format));
    return;
  }
  const Tensor& tensor = weight.global_scale != nullptr
                             ? *weight.global_scale
                             : shards.at(weight.name + std::string(weight.spelling->global_scale));
  const int64_t values = std::ssize(tensor.bytes) / dtype_bytes(tensor.float_dtype());
  if (values != 1 && (weight.stack.empty() || values != weight.count() || tensor.shape[0] != values)) {
    fail_tensor(tensor, "is {}, but must hold one value{}", tensor.describe(),
                weight.stack.empty() ? "" : ", or one for each expert");
  }
}

void check_declarations(std::span<const Declaration> declarations, const Weight& weight, Format format) {
  for (const Declaration& declared : declarations) {
    // Checkpoints of every dialect mix FP8 in, often without a word, and its tensors can mean only one thing.
    if (format == Format::kFp8) continue;
    if (declared.dialect == Dialect::kQuark && format != Format::kMxfp4) {
      fail(Status::kUnsupported, "{} is not MXFP4, the only quark scheme that can be read", where(*weight.elements));
    }
    if (!(weight.dialects().contains(declared.dialect) || declared.also_spells.contains(weight.spelling->dialect)) ||
        !(declared.formats.empty() || declared.formats.contains(format))) {
      fail_tensor(*weight.elements, "is {} in the {} dialect, but {}", name_of(format),
                  name_of(weight.spelling->dialect), declared.claim);
    }
  }
}

// `per_byte` is how many of the matrix's columns one byte stands for.
Strided byte_rows(const Weight& weight, const Tensor& tensor, int64_t index, int64_t per_byte) {
  const int64_t bytes = weight.cols / per_byte;
  if (weight.transposed) return Strided::in_stack(tensor.bytes.data(), index, bytes, weight.rows, 1).transposed();
  return Strided::in_stack(tensor.bytes.data(), index, weight.rows, bytes, 1);
}

Strided with_contiguous_rows(const Strided& rows, std::vector<std::vector<uint8_t>>& storage) {
  MappedFile::prefetch(rows.extent());
  if (rows.has_contiguous_rows()) return rows;
  std::vector<uint8_t>& copy = storage.emplace_back(rows.rows * rows.cols);
  rows.copy_to(copy.data());
  MappedFile::release(rows.extent());
  return Strided::in_stack(copy.data(), 0, rows.rows, rows.cols, 1);
}

// The file's nibbles may be in the other order.
Strided code_rows_of(const Weight& weight, const Strided& elements, std::vector<std::vector<uint8_t>>& storage) {
  if (!weight.high_nibble_first) return with_contiguous_rows(elements, storage);
  std::vector<uint8_t>& copy = storage.emplace_back(elements.rows * elements.cols);
  elements.copy_to(copy.data());
  for (uint8_t& byte : copy) byte = std::rotl(byte, 4);
  return Strided::in_stack(copy.data(), 0, elements.rows, elements.cols, 1);
}

Strided scale_rows_of(const Weight& weight, Format format, int64_t index, const RowRange& range,
                      std::vector<std::vector<uint8_t>>& storage) {
  if (!weight.tile && weight.scale_layout == ScaleLayout::kLinear) {
    return with_contiguous_rows(byte_rows(weight, *weight.scales, index, block_size(format)).slice(range), storage);
  }
  const int64_t row_bytes = blocks_in(format, weight.cols) * bytes_per_scale(format);
  std::vector<uint8_t>& linear = storage.emplace_back(range.count * row_bytes);
  for (int64_t row = 0; row < range.count; ++row) {
    read_scale_row(weight, index, range.first + row * range.step, linear.data() + row * row_bytes);
  }
  return Strided::in_stack(linear.data(), 0, range.count, row_bytes, 1);
}

// Without the global scale.
ScaledMatrix read_blocks(const Weight& weight, Format format, int64_t index, const RowRange& range,
                         std::vector<std::vector<uint8_t>>& storage) {
  const Strided elements = weight.element_rows(index).slice(range);
  if (weight.spelling == &kGgufSpelling) return unpack_gguf_records(format, elements, weight.cols, storage);
  const Strided codes = code_rows_of(weight, elements, storage);
  const Strided scales = scale_rows_of(weight, format, index, range, storage);
  return {format, range.count, weight.cols, codes.data, codes.row_stride_bytes, scales.data, scales.row_stride_bytes};
}

Weight describe_gguf_weight(const Shards& shards, const std::string& name) {
  const Tensor& tensor = shards.at(name);
  Weight weight{.name = name, .format = gguf_format(tensor), .elements = &tensor};
  if (!weight.format && !tensor.holds_floats()) {
    fail(Status::kUnsupported, "{} is {}, which is neither MXFP4 nor NVFP4", where(tensor), tensor.dtype);
  }
  set_shape(weight, tensor.shape);
  check_limits(weight);
  if (!weight.format) return weight;

  weight.spelling = &kGgufSpelling;
  weight.scales = &tensor;
  if (!has_ending(name, ".weight")) return weight;
  weight.global_scale = shards.find(scale_beside(name));
  sort_neighbours(shards, weight);
  if (weight.global_scale == nullptr) return weight;
  if (weight.format != Format::kNvfp4) {
    fail(Status::kUnsupported, "{} is a global scale, which is supported only for NVFP4", where(*weight.global_scale));
  }
  check_global_scale(shards, weight, Format::kNvfp4);
  return weight;
}

bool is_torchao_weight(const Shards& shards, const std::string& name) {
  return shards.find(torchao::field_name(name, kTorchaoSpelling.codes)) != nullptr ||
         shards.find(torchao::field_name(name, kTorchaoSpelling.scales)) != nullptr;
}

void refuse_plain_twin(const Shards& shards, const Weight& weight) {
  if (const Tensor* plain = shards.find(weight.name); plain != nullptr && plain != weight.elements) {
    fail_tensor(*plain, "lies beside '{}', so it is unclear which is the weight", weight.elements->name);
  }
}

Weight describe_torchao_weight(const Shards& shards, std::span<const Declaration> declarations,
                               const std::string& name) {
  const auto field = [&](std::string_view part) { return torchao::field_name(name, part); };
  Weight weight{.name = name, .spelling = &kTorchaoSpelling, .elements = &shards.at(field(kTorchaoSpelling.codes))};
  torchao::check_description(shards, name, *weight.elements);
  weight.scales = &shards.at(field(kTorchaoSpelling.scales));
  weight.global_scale = shards.find(field(kTorchaoSpelling.global_scale));
  if (const Tensor* scale = shards.find(field("act_per_tensor_scale"))) weight.activation_scales.push_back(scale);
  refuse_plain_twin(shards, weight);
  sort_neighbours(shards, weight);

  const Format format = find_format(declarations, weight);
  weight.format = format;
  measure(declarations, weight, format);
  if (weight.global_scale != nullptr) check_global_scale(shards, weight, format);
  check_declarations(declarations, weight, format);
  return weight;
}

}  // namespace

Shape Weight::shape() const {
  Shape sides = stack;
  sides.push_back(rows);
  sides.push_back(cols);
  return sides;
}

std::vector<const Tensor*> Weight::tensors() const {
  std::vector all{elements, scales == elements ? nullptr : scales, global_scale, description};
  std::erase(all, nullptr);
  return all;
}

EnumSet<Dialect> Weight::dialects() const {
  if (!format) return {};
  if (!is_fp4(*format) && spelling == &spelling_for(Dialect::kCompressedTensors, *format)) {
    return {Dialect::kModelOpt, Dialect::kCompressedTensors};
  }
  if (format == Format::kMxfp4 && spelling == &spelling_for(Dialect::kModelOpt, *format)) {
    return {Dialect::kModelOpt, Dialect::kQuark};
  }
  return {spelling->dialect};
}

Strided Weight::element_rows(int64_t index) const {
  if (format && spelling == &kGgufSpelling) {
    return Strided::in_stack(elements->bytes.data(), index, rows, gguf_row_bytes(*format, cols), 1);
  }
  if (format) return byte_rows(*this, *elements, index, is_fp4(*format) ? 2 : 1);
  const int64_t bytes = dtype_bytes(elements->float_dtype());
  if (transposed) return Strided::in_stack(elements->bytes.data(), index, cols, rows, bytes).transposed();
  return Strided::in_stack(elements->bytes.data(), index, rows, cols, bytes);
}

ScaledMatrix Weight::read(int64_t index, const RowRange& range, std::vector<std::vector<uint8_t>>& storage) const {
  if (!format) {
    fail(Status::kUnsupported, "{} is {}, not block-scaled; 'blockscale quantize' converts a model", where(*elements),
         elements->dtype);
  }
  ScaledMatrix matrix = read_blocks(*this, *format, index, range, storage);
  if (const std::optional<int64_t> row = first_row_with_nan_scale(matrix)) {
    fail_tensor(*scales, "holds a NaN in row {}{}", range.first + *row * range.step,
                stack.empty() ? "" : fmt::format(" of expert {}", index));
  }
  if (global_scale != nullptr) {
    const std::vector<float> values = global_scale->floats();
    const float value = values[values.size() == 1 ? 0 : index];
    if (!std::isfinite(value) || value <= 0) fail_tensor(*global_scale, "is {}, but must be finite and above 0", value);
    matrix.global_scale = {value, spelling->global_scale_divides};
  }
  return matrix;
}

void Weight::decode(int64_t index, const RowRange& range, DType dtype, std::vector<uint8_t>& values) const {
  values.resize(range.count * cols * dtype_bytes(dtype));
  const Strided source = element_rows(index).slice(range);
  if (format) {
    std::vector<std::vector<uint8_t>> storage;
    dequantize_weight(read(index, range, storage), dtype, values.data());
    if (scales != elements) MappedFile::release(scales->bytes);
  } else {
    MappedFile::prefetch(source.extent());
    std::vector<uint8_t> aligned(source.rows * source.row_bytes());
    source.copy_to(aligned.data());
    const DType stored = elements->float_dtype();
    for (int64_t i = 0; i < range.count * cols; ++i)
      store_float(values.data(), dtype, i, load_float(aligned.data(), stored, i));
  }
  MappedFile::release(source.extent());
}

std::optional<int64_t> first_row_with_nan_scale(const ScaledMatrix& matrix) {
  if (has_float_scales(matrix.format)) return std::nullopt;
  // E4M3 has a NaN of either sign.
  const uint8_t sign = scale_type_of(matrix.format) == ScaleType::kE4m3 ? 0x80 : 0;
  for (int64_t row = 0; row < matrix.rows; ++row) {
    const uint8_t* bytes = matrix.scales + row * matrix.scales_stride_bytes;
    uint8_t highest = 0;
    for (int64_t block = 0; block < matrix.blocks(); ++block) highest = std::max<uint8_t>(highest, bytes[block] | sign);
    if (highest == 0xFF) return row;
  }
  return std::nullopt;
}

std::optional<std::string> quantized_weight_name(const Tensor& tensor) {
  const std::string_view name = tensor.name;
  for (const Spelling& spelling : kSpellings) {
    for (const std::string_view suffix : {spelling.codes, spelling.scales}) {
      if (!name.ends_with(suffix)) continue;
      const std::string_view weight = name.substr(0, name.size() - suffix.size());
      const bool in_small_numbers =
          dtype_bits(tensor.dtype) > 0 && dtype_bits(tensor.dtype) <= 8 && tensor.shape.size() >= 2;
      if (has_ending(weight, spelling.weight_ending) && (!suffix.empty() || in_small_numbers))
        return std::string(weight);
    }
  }
  return torchao::weight_name(name);
}

bool holds_unknown_codes(const Shards& shards, const Tensor& tensor) {
  const std::string_view name = tensor.name;
  if (tensor.shape.size() < 2 || tensor.holds_floats() || quantized_weight_name(tensor)) return false;
  if (name.ends_with("_packed") || name.ends_with("qweight")) return true;
  if (dtype_bits(tensor.dtype) > 8 || name.find("scale", name.rfind('.') + 1) != std::string_view::npos) return false;
  // A mask is in bytes too, but has no scales.
  return std::ranges::any_of(shards.starting_with(name), [&](const Tensor* other) {
    return other->name.find("scale", name.size()) != std::string::npos;
  });
}

bool has_weight(const Shards& shards, const std::string& name) {
  return shards.find(name) != nullptr || find_spelling(shards, name) != nullptr || is_torchao_weight(shards, name);
}

Weight describe_weight(const Shards& shards, std::span<const Declaration> declarations, const std::string& name) {
  if (shards.is_gguf()) return describe_gguf_weight(shards, name);
  Weight weight{.name = name, .spelling = spelling_of(shards, declarations, name)};
  if (weight.spelling == nullptr) {
    if (is_torchao_weight(shards, name)) return describe_torchao_weight(shards, declarations, name);
    weight.elements = &shards.at(name);
    if (holds_unknown_codes(shards, *weight.elements)) {
      fail(Status::kUnsupported, "{} is {}, and is quantized in a layout that is not supported",
           where(*weight.elements), weight.elements->describe());
    }
    set_shape(weight, weight.elements->shape);
    check_limits(weight);
    return weight;
  }

  const Spelling& spelling = *weight.spelling;
  weight.elements = &shards.at(name + std::string(spelling.codes));
  const std::string scales_name =
      weight.spelling == &kDeepSeekSpelling ? scale_beside(name) : name + std::string(spelling.scales);
  weight.scales = shards.find(scales_name);
  if (!spelling.global_scale.empty()) weight.global_scale = find_with(shards, name, spelling.global_scale);
  if (name.ends_with(".weight")) weight.description = shards.find(name.substr(0, name.rfind('.') + 1) + "comfy_quant");
  refuse_plain_twin(shards, weight);
  sort_neighbours(shards, weight);
  weight.scales = &shards.at(scales_name);

  const Format format = find_format(declarations, weight);
  weight.format = format;
  measure(declarations, weight, format);
  check_global_scale(shards, weight, format);
  check_declarations(declarations, weight, format);
  return weight;
}

}  // namespace blockscale
