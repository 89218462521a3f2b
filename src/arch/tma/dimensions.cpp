// The global tensor, as a tensor map counts it.
#include <algorithm>
#include <numeric>

#include "arch/tma/steps.h"
#include "base/checked.h"

namespace blockscale::tma {
namespace {

constexpr int64_t kMaxExtent = int64_t{1} << 32;
constexpr int64_t kStrideLimit = int64_t{1} << 40;

// In elements of the internal type.
Dimension innermost(const Request& request, Axis axis, int64_t elements) {
  const int64_t bits = bits_of(request.tensor.type);
  const int64_t internal_bits = bits_of(request.internal_type);
  const int64_t all_bits = checked_product({elements, bits}, "the tensor");
  require(all_bits % std::max<int64_t>(internal_bits, 8) == 0, "whole elements",
          "{} contiguous values of {} are not a whole number of {}", elements, name_of(request.tensor.type),
          name_of(internal_bits < 8 ? Type::kU8 : request.internal_type));
  require(!is_padded(request) || elements % kPaddedRow == 0, "padded FP4",
          "the contiguous extent is {}, but e2m1_padded needs a multiple of {}", elements, kPaddedRow);
  const int64_t common = std::gcd(bits, internal_bits);
  return {
      .axis = axis, .extent = all_bits / internal_bits, .multiplier = bits / common, .divisor = internal_bits / common};
}

// The dimensions in the order of their strides, which are still as the caller gave them.
std::vector<Dimension> nested_dimensions(const Request& request) {
  const Tensor& tensor = request.tensor;
  if (is_scale(request.operand)) {
    require(!tensor.column_major, "scale layout", "tiled scales have no column-major form");
    const auto tiles = [](Axis axis, int64_t extent, int64_t stride_bytes, int64_t side) {
      return Dimension{.axis = axis, .extent = (extent - 1) / side + 1, .stride_bytes = stride_bytes, .divisor = side};
    };
    return {innermost(request, Axis::kScaleTile, kScaleTileBytes),
            tiles(Axis::kCol, tensor.cols, kScaleTileBytes, scale_tile_cols(tensor.type)),
            tiles(Axis::kRow, tensor.rows, tensor.stride_bytes, kScaleTileRows)};
  }
  if (tensor.column_major) {
    return {innermost(request, Axis::kRow, tensor.rows), {Axis::kCol, tensor.cols, tensor.stride_bytes}};
  }
  return {innermost(request, Axis::kCol, tensor.cols), {Axis::kRow, tensor.rows, tensor.stride_bytes}};
}

void check_extent(Axis axis, int64_t extent, int64_t most) {
  require(extent >= 1 && extent <= most, "extent", "the {} extent is {}, but a map's must be 1 to 2^32", name_of(axis),
          extent);
}

// Batches may lie between the rows as well as after them, so overlap is judged in the order of the strides.
void check_overlap(std::vector<Dimension> dimensions, int64_t covered_bytes) {
  std::ranges::sort(dimensions, {}, &Dimension::stride_bytes);
  for (const Dimension& dimension : dimensions) {
    if (dimension.stride_bytes == 0 || dimension.extent == 1) continue;
    require(dimension.stride_bytes >= covered_bytes, "stride overlap",
            "the {} stride is {} bytes, but must cover the {} bytes below it", name_of(dimension.axis),
            dimension.stride_bytes, covered_bytes);
    covered_bytes = checked_product({dimension.stride_bytes, dimension.extent}, "the tensor");
  }
}

}  // namespace

std::vector<Dimension> dimensions_of(const Request& request) {
  const Tensor& tensor = request.tensor;
  check_extent(Axis::kRow, tensor.rows, INT64_MAX);
  check_extent(Axis::kCol, tensor.cols, INT64_MAX);
  std::vector<Dimension> dimensions = nested_dimensions(request);
  if (tensor.batches != 0) dimensions.push_back({Axis::kBatch, tensor.batches, tensor.batch_stride_bytes});
  for (const Dimension& dimension : dimensions) check_extent(dimension.axis, dimension.extent, kMaxExtent);

  const int64_t alignment = global_alignment(request);
  const int64_t innermost_bytes = dimensions[0].extent * bits_of(request.internal_type) / 8;
  for (size_t index = 1; index < dimensions.size(); ++index) {
    const Dimension& below = dimensions[index - 1];
    int64_t& stride = dimensions[index].stride_bytes;
    if (stride == 0) {
      stride = index == 1 ? innermost_bytes : checked_product({below.stride_bytes, below.extent}, "the tensor");
    }
    const std::string_view axis = name_of(dimensions[index].axis);
    require(stride > 0 && stride < kStrideLimit, "stride range",
            "the {} stride is {} bytes, but must be positive and below 2^40", axis, stride);
    require(stride % alignment == 0, "stride alignment", "the {} stride is {} bytes; pad it to a multiple of {}", axis,
            stride, alignment);
  }
  check_overlap(dimensions, innermost_bytes);
  return dimensions;
}

}  // namespace blockscale::tma
