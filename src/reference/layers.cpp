#include "reference/layers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "base/error.h"
#include "base/parallel.h"
#include "formats/ieee_scope.h"
#include "formats/scaling.h"

namespace blockscale::reference {
namespace {

constexpr int64_t kRowsPerTask = 16;

class RowDecoder {
 public:
  RowDecoder(const ScaledMatrix& matrix, WeightRounding rounding)
      : matrix_(matrix), rounding_(matrix.format == Format::kNvfp4 ? rounding : WeightRounding::kNone) {
    const Element element = element_of(matrix.format);
    for (uint32_t code = 0; code < 2 * element.sign_bit(); ++code) elements_[code] = decode(code, element);
  }

  void operator()(int64_t row, double* values) const {
    const Format format = matrix_.format;
    const uint8_t* codes = matrix_.row_codes(row);
    const int64_t size = block_size(format);
    const float largest = rounding_ != WeightRounding::kNone ? largest_scale(row) : 0;
    for (int64_t block = 0; block < matrix_.blocks(); ++block) {
      const float scale = scale_of(matrix_, row, block);
      for (int64_t col = block * size; col < (block + 1) * size; ++col) {
        const float element = elements_[code_at(codes, col, format)];
        values[col] = largest > 0
                          ? rounded_units(rounding_, element, scale, largest) * rounding_unit(rounding_, largest)
                          : double{element} * scale;
      }
    }
    const auto [global, divides] = matrix_.global_scale;
    for (double& value : std::span(values, matrix_.cols)) value = divides ? value / global : value * global;
  }

 private:
  float largest_scale(int64_t row) const {
    float largest = 0;
    for (int64_t block = 0; block < matrix_.blocks(); ++block)
      largest = std::max(largest, scale_of(matrix_, row, block));
    return largest;
  }

  const ScaledMatrix& matrix_;
  WeightRounding rounding_;
  std::array<float, 256> elements_{};
};

// Calls visit(row, values) for every row, on several threads. Each holds one decoded row at a time.
template <class Visit>
void for_each_row(const ScaledMatrix& matrix, WeightRounding rounding, Visit visit) {
  const RowDecoder decode_row(matrix, rounding);
  parallel_for(ceil_div(matrix.rows, kRowsPerTask), [&](int64_t task, int) {
    const IeeeScope ieee;
    Values values(matrix.cols);
    for (int64_t row = task * kRowsPerTask; row < std::min(matrix.rows, (task + 1) * kRowsPerTask); ++row) {
      decode_row(row, values.data());
      visit(row, values);
    }
  });
}

// Rows are whole blocks, so their length divides among the lanes. One running sum would wait on every addition.
double dot(const Values& a, const double* b) {
  std::array<double, 8> lanes{};
  for (size_t i = 0; i < a.size(); i += lanes.size()) {
    for (size_t lane = 0; lane < lanes.size(); ++lane) lanes[lane] += a[i + lane] * b[i + lane];
  }
  double sum = 0;
  for (const double lane : lanes) sum += lane;
  return sum;
}

int64_t row_count(std::span<const double> input, int64_t cols) {
  if (cols <= 0 || std::ssize(input) % cols != 0) {
    fail(Status::kInvalidArgument, "the reference's input has {} values, which are not rows of {}", input.size(), cols);
  }
  return std::ssize(input) / cols;
}

// Each block as the 8-bit integers and the scale that stand for it. The integers are chosen in FP32, as specified.
Values through_int8(std::span<const double> input, size_t cols, size_t block_size) {
  const IeeeScope ieee;
  Values output(input.begin(), input.end());
  for (size_t first = 0; first < output.size();) {
    const std::span block(&output[first], std::min(block_size, cols - first % cols));
    first += block.size();
    float largest = 0;
    for (const double value : block) largest = std::max(largest, std::abs(static_cast<float>(value)));
    if (std::isinf(largest) || std::ranges::any_of(block, [](double value) { return std::isnan(value); })) {
      std::ranges::fill(block, std::numeric_limits<double>::quiet_NaN());
    } else if (largest < kInt8LeastMagnitude) {
      std::ranges::fill(block, 0);
    } else {
      for (double& value : block) value = std::rint(static_cast<float>(value) * (127 / largest)) * (largest / 127.0);
    }
  }
  return output;
}

// Each row as the elements and scales that stand for it. A `fixed_amax` takes the place of any finite one.
Values through_format(std::span<const double> input, size_t cols, InputQuant input_quant, float static_scale,
                      float fixed_amax = 0) {
  const IeeeScope ieee;
  const Format format = format_of(input_quant);
  const size_t block_cols = input_quant == InputQuant::kFp8 ? cols : block_size(format);
  const auto amax_of = [](std::span<const double> values, auto bits_of) {
    int32_t bits = 0;
    for (const double value : values) bits = std::max(bits, bits_of(static_cast<float>(value)));
    return float_from_bits(bits);
  };
  Values output(input.begin(), input.end());
  float global = input_quant == InputQuant::kNvfp4Static ? static_scale : 1;
  for (size_t first = 0; first < output.size(); first += block_cols) {
    if (input_quant == InputQuant::kNvfp4 && first % cols == 0) {
      global = nvfp4_row_scale(amax_of(input.subspan(first, cols), finite_magnitude_bits));
    }
    const std::span block(&output[first], block_cols);
    const float amax = amax_of(block, magnitude_bits);
    const BlockScale scale =
        block_scale(format, usual_recipe(format), fixed_amax != 0 && is_finite(amax) ? fixed_amax : amax, global);
    for (double& value : block) {
      const uint32_t code = encode(scale.apply(static_cast<float>(value)), element_of(format));
      value = double{decode(code, element_of(format))} * decode_scale(scale.byte, format) * global;
    }
  }
  return output;
}

double apply_function(const ExpertActivation& activation, double g) {
  switch (activation.function) {
    case ActivationFunction::kSilu: return g / (1 + std::exp(-activation.alpha * g));
    case ActivationFunction::kGeluTanh:
      return g / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g)));
    case ActivationFunction::kGelu: return g / 2 * std::erfc(-g / std::numbers::sqrt2);
    case ActivationFunction::kRelu2: return std::max(g, 0.0) * std::max(g, 0.0);
    case ActivationFunction::kSitu:
      return activation.situ_beta * std::tanh(g / activation.situ_beta) / (1 + std::exp(-g));
  }
  fail(Status::kInternal, "the reference has no activation function {}", static_cast<int>(activation.function));
}

double apply_clamped(const ExpertActivation& activation, double g) {
  const double limit = activation.limit;
  return activation.clamps_after ? std::min(apply_function(activation, g), limit)
                                 : apply_function(activation, std::min(g, limit));
}

double activate(const ExpertActivation& activation, double gate, double up) {
  const double limit = activation.limit;
  const double beta = activation.situ_linear_beta;
  up = std::clamp(up, -limit, limit);
  return apply_clamped(activation, gate) * ((beta != 0 ? beta * std::tanh(up / beta) : up) + activation.up_offset);
}

struct Use {
  int64_t token;
  double input_weight;
  double weight;
};

void add_expert(const Expert& expert, const ExpertActivation& activation, std::span<const Use> uses,
                std::span<const double> input, Quantizing quantizing, DType dtype, Values& output) {
  if (uses.empty()) return;
  const InputQuant input_quant = quantizing.input;
  const int64_t width = expert.up.weight.cols;
  Values gathered;
  for (const Use& use : uses) {
    const auto token = input.subspan(use.token * width, width);
    gathered.insert(gathered.end(), token.begin(), token.end());
  }
  // A token is quantized once for all its experts, and so before any weight. Experts that weigh it have no biases.
  Values hidden = linear(expert.up, gathered, quantizing);
  const Values gate = activation.gated ? linear(expert.gate, gathered, quantizing) : Values{};
  for (size_t i = 0; i < hidden.size(); ++i) {
    const double weight = uses[i / expert.up.weight.rows].input_weight;
    hidden[i] = activation.gated ? activate(activation, weight * gate[i], weight * hidden[i])
                                 : apply_clamped(activation, weight * hidden[i]);
  }
  if (is_block_scaled(input_quant) || quantizing.weights == WeightRounding::kInt8) {
    for (double& value : hidden) value = round_to(dtype, static_cast<float>(value));
  }
  if (is_block_scaled(input_quant)) {
    hidden = through_format(hidden, expert.down.weight.cols, input_quant, quantizing.static_scales.hidden,
                            hidden_amax(input_quant, activation));
    quantizing.input = InputQuant::kAsGiven;
  }
  const Values down = linear(expert.down, hidden, quantizing);
  for (int64_t i = 0; i < std::ssize(uses); ++i) {
    for (int64_t col = 0; col < width; ++col) {
      output[uses[i].token * width + col] += uses[i].weight * down[i * width + col];
    }
  }
}

}  // namespace

Values dequantize(const ScaledMatrix& matrix, WeightRounding rounding) {
  Values output(matrix.rows * matrix.cols);
  for_each_row(matrix, rounding, [&](int64_t row, const Values& values) {
    std::ranges::copy(values, output.data() + row * matrix.cols);
  });
  return output;
}

Values linear(const Linear& linear, std::span<const double> input, Quantizing quantizing) {
  const int64_t n = linear.weight.rows;
  const int64_t k = linear.weight.cols;
  const int64_t m = row_count(input, k);
  Values output(m * n);
  if (m == 0) return output;
  Values quantized;
  if (quantizing.input != InputQuant::kAsGiven) {
    const int64_t int8_cols =
        quantizing.weights == WeightRounding::kInt8 ? kGpuInt8Block : block_size(linear.weight.format);
    quantized = is_block_scaled(quantizing.input)
                    ? through_format(input, k, quantizing.input, quantizing.static_scales.input)
                    : through_int8(input, k, int8_cols);
    input = quantized;
  }
  for_each_row(linear.weight, quantizing.weights, [&](int64_t row, const Values& weights) {
    const double bias = linear.bias.empty() ? 0 : linear.bias[row];
    for (int64_t i = 0; i < m; ++i) output[i * n + row] = dot(weights, &input[i * k]) + bias;
  });
  return output;
}

Values grouped_linear(std::span<const Linear> linears, std::span<const int32_t> group_sizes,
                      std::span<const double> input, Quantizing quantizing) {
  if (linears.empty() || linears.size() != group_sizes.size()) {
    fail(Status::kInvalidArgument, "the reference got {} weights for {} groups", linears.size(), group_sizes.size());
  }
  const int64_t n = linears[0].weight.rows;
  const int64_t k = linears[0].weight.cols;
  const int64_t m = row_count(input, k);
  Values output(m * n);
  int64_t first = 0;
  for (size_t group = 0; group < linears.size(); ++group) {
    const int64_t rows = std::clamp<int64_t>(group_sizes[group], 0, m - first);
    std::ranges::copy(linear(linears[group], input.subspan(first * k, rows * k), quantizing),
                      output.data() + first * n);
    first += rows;
  }
  return output;
}

Values moe(const MoeShape& shape, const ExpertActivation& activation, std::span<const Expert> experts,
           std::span<const double> input, std::span<const int64_t> topk_ids, std::span<const double> topk_weights,
           Quantizing quantizing, DType dtype, const SharedExpert& shared) {
  const int64_t tokens = row_count(input, shape.hidden);
  const bool has_shared = shape.shared_intermediate > 0;
  if (std::ssize(experts) != shape.experts + (has_shared ? 1 : 0)) {
    fail(Status::kInvalidArgument, "the reference got {} experts for a layer of {} routed and {:d} shared",
         experts.size(), shape.experts, has_shared);
  }
  if (std::ssize(topk_ids) != tokens * shape.top_k || topk_weights.size() != topk_ids.size()) {
    fail(Status::kInvalidArgument, "the reference got {} ids and {} weights for {} tokens with top-k {}",
         topk_ids.size(), topk_weights.size(), tokens, shape.top_k);
  }
  std::vector<std::vector<Use>> uses(experts.size());
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t slot = token * shape.top_k; slot < (token + 1) * shape.top_k; ++slot) {
      const int64_t id = topk_ids[slot];
      if (id < 0 || id >= shape.experts) continue;
      const double weight = topk_weights[slot];
      uses[id].push_back(activation.weighs_input ? Use{token, weight, 1} : Use{token, 1, weight});
    }
    if (has_shared) uses.back().push_back({token, 1, shared.weights.empty() ? 1 : shared.weights[token]});
  }
  Values output(input.size());
  for (int64_t id = 0; id < shape.experts; ++id)
    add_expert(experts[id], activation, uses[id], input, quantizing, dtype, output);
  if (has_shared) {
    ExpertActivation own = activation;
    own.limit = shared.limit.value_or(own.limit);
    const Expert& expert = experts.back();
    quantizing = {input_quant_for_shared(quantizing.input, expert.up.weight.format), shared.rounding,
                  quantizing.static_scales};
    add_expert(expert, own, uses.back(), input, quantizing, dtype, output);
  }
  return output;
}

double relative_error(std::span<const double> got, std::span<const double> want) {
  if (got.size() != want.size()) {
    fail(Status::kInvalidArgument, "cannot compare {} values with {}", got.size(), want.size());
  }
  double difference = 0;
  double norm = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    difference += (got[i] - want[i]) * (got[i] - want[i]);
    norm += want[i] * want[i];
  }
  if (difference == 0) return 0;
  const double error = std::sqrt(difference / norm);
  return std::isnan(error) ? std::numeric_limits<double>::infinity() : error;
}

}  // namespace blockscale::reference
