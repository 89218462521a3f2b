#include "checkpoint/tools/scale_search.h"

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "base/parallel.h"
#include "checkpoint/model/weight.h"
#include "formats/ieee_scope.h"
#include "ops/operand.h"

namespace blockscale {
namespace {

// One block's values, in units of the scale that it came with: whatever their size, their squares then fit a float.
template <Format kFormat>
class Block {
 public:
  static constexpr int kSize = block_size(kFormat);
  static constexpr Element kElement = element_of(kFormat);

  Block(const QuantizeArgs& args, int64_t index, double unit) {
    const double per_unit = 1 / unit;
    with_float_dtype(args.dtype, [&](auto type) {
      for (int i = 0; i < kSize; ++i) {
        values_[i] = static_cast<float>(load_float(args.input, type, index * kSize + i) * per_unit);
      }
    });
  }

  // For a scale of `ratio` units.
  float error_at(float ratio) const {
    std::array<float, kSize> squares;
    const float per_ratio = 1 / ratio;
    for (int i = 0; i < kSize; ++i) {
      const float miss = ratio * decode(encode(values_[i] * per_ratio, kElement), kElement) - values_[i];
      squares[i] = miss * miss;
    }
    for (int half = kSize / 2; half > 0; half /= 2) {
      for (int i = 0; i < half; ++i) squares[i] += squares[i + half];
    }
    return squares[0];
  }

  void write_codes(float ratio, uint8_t* codes) const {
    const float per_ratio = 1 / ratio;
    const auto code = [&](int64_t i) { return encode(values_[i] * per_ratio, kElement); };
    for (int64_t i = 0; i < code_bytes(kFormat, kSize); ++i) {
      codes[i] = is_fp4(kFormat) ? code(2 * i) | code(2 * i + 1) << 4 : code(i);
    }
  }

  double signal() const {
    double sum = 0;
    for (const double value : values_) sum += value * value;
    return sum;
  }

 private:
  std::array<float, kSize> values_;
};

template <Format kFormat>
SearchErrors search_block(const QuantizeArgs& args, int64_t index, double global) {
  // A smaller scale clips the largest value to serve the rest. E4M3 has eight steps to a binade, and five or six up
  // put the largest value on 4, where E2M1's steps are finer than at 6.
  constexpr bool kFineScales = scale_type_of(kFormat) == ScaleType::kE4m3;
  constexpr int kStepsDown = kFineScales ? 2 : 1;
  constexpr int kStepsUp = kFineScales ? 6 : 1;
  constexpr int kLowest = kFineScales ? 1 : 0;
  constexpr int kHighest = kFineScales ? e4m3().max_code : kE8m0Nan - 1;

  const int given = args.output.scales[index];
  const double scale = decode_scale(given, kFormat);
  const double unit = scale * global;
  const Block<kFormat> block(args, index, unit);
  const float given_error = block.error_at(1);

  float best_error = given_error;
  float best_ratio = 1;
  for (int byte = std::max(given - kStepsDown, kLowest); byte <= std::min(given + kStepsUp, kHighest); ++byte) {
    const auto ratio = static_cast<float>(decode_scale(byte, kFormat) / scale);
    if (byte == given || ratio * unit * largest(element_of(kFormat)) > std::numeric_limits<float>::max()) continue;
    if (const float error = block.error_at(ratio); error < best_error) {
      best_error = error;
      best_ratio = ratio;
      args.output.scales[index] = byte;
    }
  }
  if (best_error < given_error)
    block.write_codes(best_ratio, args.output.codes + index * code_bytes(kFormat, block_size(kFormat)));
  const double signal = block.signal() * unit * unit;
  return {{given_error * unit * unit, signal}, {best_error * unit * unit, signal}};
}

}  // namespace

SearchErrors search_scales(const QuantizeArgs& done) {
  constexpr int64_t kBlocksPerTask = 1024;
  const double global =
      GlobalScale{done.output.global_scale.read().value, global_scale_divides(done.recipe)}.multiplier();
  const int64_t blocks = done.output.rows * done.output.cols / block_size(done.output.format);
  std::vector<SearchErrors> by_task(ceil_div(blocks, kBlocksPerTask));
  parallel_for(std::ssize(by_task), [&](int64_t task, int /*thread*/) {
    const IeeeScope ieee;
    SearchErrors sums;
    with_format(done.output.format, [&](auto format) {
      for (int64_t index = task * kBlocksPerTask; index < std::min(blocks, (task + 1) * kBlocksPerTask); ++index) {
        sums += search_block<format()>(done, index, global);
      }
    });
    by_task[task] = sums;
  });
  SearchErrors total;
  for (const SearchErrors& sums : by_task) total += sums;
  return total;
}

void quantize_searching(const QuantizeArgs& args) {
  ScaledMatrix output = view_as<ScaledMatrix>(args.output);
  check_matrix_shape(output);
  const auto is_contiguous = [](int64_t stride, int64_t length) { return stride == 0 || stride == length; };
  if (output.scale_layout != ScaleLayout::kLinear || !is_contiguous(args.input_stride, output.cols) ||
      !is_contiguous(output.codes_stride_bytes, code_bytes(output.format, output.cols)) ||
      !is_contiguous(output.scales_stride_bytes, output.blocks())) {
    fail(Status::kUnsupported, "a search of scales takes only contiguous rows and linear scales");
  }
  quantize(cpu_device(), args);
  output.scales_stride_bytes = output.blocks();
  if (const std::optional<int64_t> row = first_row_with_nan_scale(output)) {
    fail(Status::kInvalidArgument, "input holds a NaN or an infinity in row {}", *row);
  }
  search_scales(args);
}

}  // namespace blockscale
