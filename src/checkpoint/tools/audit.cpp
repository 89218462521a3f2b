#include "checkpoint/tools/audit.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <map>
#include <unordered_set>

#include "checkpoint/files/gguf_records.h"
#include "checkpoint/tools/exclusion_check.h"

namespace blockscale {
namespace {

constexpr double kLargestF16 = largest(e5m10());

// Blocks of one kind: how many, and where the first is.
struct Tally {
  int64_t count = 0;
  int64_t index = 0;
  int64_t row = 0;

  void add(int64_t in_matrix, int64_t in_row) {
    if (count++ > 0) return;
    index = in_matrix;
    row = in_row;
  }
  std::string describe(const Weight& weight) const {
    return fmt::format("in {} block{}, first in row {}{}", count, count == 1 ? "" : "s", row,
                       weight.stack.empty() ? "" : fmt::format(" of expert {}", index));
  }
};

// NaN if the block holds one.
float largest_element(const ScaledMatrix& matrix, int64_t row, int64_t block) {
  const Element element = element_of(matrix.format);
  const int64_t size = block_size(matrix.format);
  uint32_t highest = 0;
  for (int64_t col = block * size; col < (block + 1) * size; ++col) {
    highest = std::max(highest, code_at(matrix.row_codes(row), col, matrix.format) & (element.sign_bit() - 1));
  }
  return decode(highest, element);
}

bool holds_special_code(const ScaledMatrix& matrix, int64_t row) {
  if (is_fp4(matrix.format)) return false;
  const uint8_t* codes = matrix.row_codes(row);
  uint8_t highest = 0;
  for (int64_t col = 0; col < matrix.cols; ++col) highest = std::max<uint8_t>(highest, codes[col] & 0x7F);
  return highest > element_of(matrix.format).max_code;
}

class BlockCensus {
 public:
  explicit BlockCensus(const Weight& weight) : weight_(weight) {
    if (weight.cols == 0) return;  // It may claim billions of rows, and take no room.
    const int64_t step = rows_per_chunk(weight.cols);
    for (int64_t index = 0; index < weight.count(); ++index) {
      for (int64_t row = 0; row < weight.rows; row += step) {
        const RowRange rows{row, 1, std::min(step, weight.rows - row)};
        std::vector<std::vector<uint8_t>> storage;
        count(weight.read(index, rows, storage), index, row);
        MappedFile::release(weight.element_rows(index).slice(rows).extent());
      }
    }
    MappedFile::release(weight.scales->bytes);
  }

  // Fails on a fault.
  void judge(Findings& findings) const {
    const Tensor& scales = *weight_.scales;
    const Tensor& codes = *weight_.elements;
    if (negative_.count > 0) fail_tensor(scales, "holds a negative scale {}", negative_.describe(weight_));
    if (not_finite_.count > 0) fail_tensor(codes, "decodes to NaN or infinity {}", not_finite_.describe(weight_));
    if (erased_.count > 0) {
      const std::string sentence =
          fmt::format("holds a zero scale over codes that are not zero {}", erased_.describe(weight_));
      // E8M0's byte 0 is 2^-127, which a few vanishing weights can really need.
      if (scale_type_of(*weight_.format) != ScaleType::kE8m0 || !has_scale_) fail_tensor(scales, "{}", sentence);
      findings.warnings.add(fmt::format("{} {}", where(scales), sentence));
    } else if (!has_scale_ && !scales.bytes.empty()) {
      findings.warnings.add(fmt::format("{} is all zeros", where(codes)));
    }
    if (huge_.count > 0) {
      findings.warnings.add(fmt::format("{} decodes to values too large for F16 {}{}", where(codes),
                                        huge_.describe(weight_),
                                        weight_.global_scale != nullptr ? "; is its global scale inverted?" : ""));
    }
  }

 private:
  void count(const ScaledMatrix& matrix, int64_t index, int64_t first_row) {
    if (has_float_scales(matrix.format)) return count_float_scaled(matrix, index, first_row);
    // Codes are decoded only under a scale that is out of the ordinary.
    std::array<double, 256> scales{};
    std::array<bool, 256> is_ordinary{};
    for (uint32_t byte = 0; byte < scales.size(); ++byte) {
      scales[byte] = decode_scale(byte, matrix.format) * matrix.global_scale.multiplier();
      is_ordinary[byte] =
          byte != 0 && scales[byte] > 0 && scales[byte] * largest(element_of(matrix.format)) <= kLargestF16;
    }
    const int64_t blocks = matrix.blocks();
    for (int64_t row = 0; row < matrix.rows; ++row) {
      const bool has_special_code = holds_special_code(matrix, row);
      const uint8_t* bytes = matrix.scales + row * matrix.scales_stride_bytes;
      has_scale_ = has_scale_ || std::any_of(bytes, bytes + blocks, [](uint8_t byte) { return byte != 0; });
      for (int64_t block = 0; block < blocks; ++block) {
        const uint8_t byte = bytes[block];
        if (is_ordinary[byte] && !has_special_code) continue;
        if (Tally* kind = kind_of(byte == 0, scales[byte], largest_element(matrix, row, block))) {
          kind->add(index, first_row + row);
        }
      }
    }
  }

  void count_float_scaled(const ScaledMatrix& matrix, int64_t index, int64_t first_row) {
    for (int64_t row = 0; row < matrix.rows; ++row) {
      const bool has_special_code = holds_special_code(matrix, row);
      for (int64_t block = 0; block < matrix.blocks(); ++block) {
        const double scale = scale_of(matrix, row, block);
        has_scale_ = has_scale_ || scale != 0;
        if (scale > 0 && scale * largest(e4m3()) <= kLargestF16 && !has_special_code) continue;
        if (Tally* kind = kind_of(scale == 0, scale, largest_element(matrix, row, block)))
          kind->add(index, first_row + row);
      }
    }
  }

  Tally* kind_of(bool is_least, double scale, float element) {
    if (scale < 0) return &negative_;
    if (std::isnan(element) || scale * element > std::numeric_limits<float>::max() || std::isinf(element)) {
      return &not_finite_;
    }
    if ((is_least || scale == 0) && element > 0) return &erased_;
    return scale * element > kLargestF16 ? &huge_ : nullptr;
  }

  const Weight& weight_;
  Tally negative_;
  Tally not_finite_;
  Tally erased_;
  Tally huge_;
  bool has_scale_ = false;
};

// We do not use them, but an engine that quantizes activations does.
void check_activation_scales(const Weight& weight) {
  for (const Tensor* tensor : weight.activation_scales) {
    if (!tensor->holds_floats()) continue;
    for (const float value : tensor->floats()) {
      if (!std::isfinite(value) || value <= 0) fail_tensor(*tensor, "is {}, but must be finite and above 0", value);
    }
  }
}

void check_finite(const Tensor& tensor) {
  const DType dtype = tensor.float_dtype();
  std::vector<uint8_t> aligned;
  for_each_chunk_of(tensor, rows_per_chunk(1), [&](std::span<const uint8_t> chunk) {
    aligned.assign(chunk.begin(), chunk.end());
    const int64_t first = (chunk.data() - tensor.bytes.data()) / dtype_bytes(dtype);
    with_float_dtype(dtype, [&](auto type) {
      for (int64_t i = 0; i < std::ssize(chunk) / dtype_bytes(type); ++i) {
        const float value = load_float(aligned.data(), type, i);
        if (!is_finite(value)) fail_tensor(tensor, "holds {} at element {}", value, first + i);
      }
    });
  });
}

void check_q8(const Tensor& tensor) {
  std::vector<uint8_t> values;
  constexpr size_t kStep = kQ8RecordBytes * rows_per_chunk(kQ8RecordBytes * dtype_bytes(DType::kF32));
  for_each_chunk_of(tensor, kStep, [&](std::span<const uint8_t> records) {
    decode_q8(records, DType::kF32, values);
    for (int64_t i = 0; i < std::ssize(values) / dtype_bytes(DType::kF32); ++i) {
      if (!is_finite(load_float(values.data(), DType::kF32, i))) fail_tensor(tensor, "decodes to NaN or infinity");
    }
  });
}

// GGUF takes a missing global scale as 1, which is suspect only where other weights have theirs.
void check_global_scales_alike(const std::vector<Weight>& nvfp4_weights, Findings& findings) {
  if (std::ranges::none_of(nvfp4_weights, [](const Weight& weight) { return weight.global_scale != nullptr; })) return;
  for (const Weight& weight : nvfp4_weights) {
    if (weight.global_scale == nullptr) {
      findings.warnings.add(where(*weight.elements) + " has no global scale, though other weights have one");
    }
  }
}

// A model's excerpt is like this too, so it is no fault.
void check_layer_count(const Checkpoint& checkpoint, Findings& findings) {
  constexpr std::string_view kKey = "num_hidden_layers";
  const std::optional<int64_t> count = checkpoint.config().integer(kKey);
  std::set<int64_t> numbers;
  for (const LayerName& layer : checkpoint.layers()) numbers.insert(layer.number);
  if (count && !numbers.empty() && std::ssize(numbers) < *count) {
    findings.warnings.add(fmt::format("{}: '{}' is {}, but the tensors hold a feed-forward layer for only {}",
                                      checkpoint.config().source(), checkpoint.config().spelling(kKey), *count,
                                      numbers.size()));
  }
}

}  // namespace

Audit audit(const Checkpoint& checkpoint, Findings& findings, const OnProgress& on_progress) {
  Audit result;
  const auto attempt = [&](const std::string& name, const auto& step) {
    const size_t faults = findings.faults.all().size();
    const bool is_sound = findings.attempt(step, findings.unchecked);
    if (findings.faults.all().size() > faults) result.damaged.insert(name);
    return is_sound;
  };
  const int64_t bytes = total_bytes(checkpoint.shards().tensors());
  int64_t done_bytes = 0;
  std::unordered_set<const Tensor*> seen;
  const auto is_new = [&](const Tensor* tensor) {
    if (!seen.insert(tensor).second) return false;
    on_progress(done_bytes += std::ssize(tensor->bytes), bytes);
    return true;
  };

  const std::vector<std::string> names = checkpoint.quantized_weight_names();
  if (names.empty()) findings.faults.add(checkpoint.shards().path().string() + ": holds no block-scaled weight");
  std::vector<Weight> nvfp4_weights;
  for (const std::string& name : names) {
    const bool is_sound = attempt(name, [&] {
      const Weight weight = checkpoint.weight(name);
      std::ranges::for_each(weight.tensors(), is_new);
      std::ranges::for_each(weight.activation_scales, is_new);
      if (weight.format == Format::kNvfp4) nvfp4_weights.push_back(weight);
      const BlockCensus census(weight);
      ++result.weights;
      census.judge(findings);
      check_activation_scales(weight);
      check_not_excluded(checkpoint, weight);
    });
    if (is_sound) result.sound.push_back(name);
  }
  check_global_scales_alike(nvfp4_weights, findings);
  std::map<std::pair<std::string_view, bool>, int64_t> unknown_types;  // By type, and by whether they are matrices.
  for (const Tensor* tensor : checkpoint.shards().tensors()) {
    if (!is_new(tensor)) continue;
    if (tensor->holds_floats()) {
      attempt(tensor->name, [&] { check_finite(*tensor); });
    } else if (checkpoint.shards().is_gguf() && tensor->dtype == kQ8Type) {
      attempt(tensor->name, [&] { check_q8(*tensor); });
    } else if (dtype_bits(tensor->dtype) == 0 && !gguf_format(*tensor)) {
      ++unknown_types[{tensor->dtype, tensor->shape.size() >= 2}];
    }
  }
  for (const auto& [kind, count] : unknown_types) {
    Sentences& list = kind.second ? findings.unchecked : findings.warnings;
    list.add(fmt::format("not checked: {} tensor{} of type {}", count, count == 1 ? "" : "s", kind.first));
  }
  findings.attempt([&] { check_plain_layers_excluded(checkpoint, findings); });
  findings.attempt([&] { check_layer_count(checkpoint, findings); });
  return result;
}

}  // namespace blockscale
