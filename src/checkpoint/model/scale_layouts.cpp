#include "checkpoint/model/scale_layouts.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "checkpoint/files/file_sniffing.h"

namespace blockscale {
namespace {

int64_t blocks_of(const Weight& weight) { return weight.cols / block_size(*weight.format); }

Shape linear_shape(const Weight& weight) {
  Shape shape = weight.shape();
  shape.back() = blocks_of(weight);
  if (weight.transposed) std::swap(shape[1], shape[2]);
  return shape;
}

Shape tiled_shape(const Weight& weight) {
  Shape shape = weight.stack;
  const int64_t rows = ceil_div(weight.rows, 128);
  const int64_t cols = ceil_div(blocks_of(weight), 4);
  // torchao gives each tile the shape 32 x 16, so that its two layouts never have the same shape.
  const bool is_torchao = weight.spelling == &kTorchaoSpelling;
  shape.insert(shape.end(), {(is_torchao ? 32 : 128) * rows, (is_torchao ? 16 : 4) * cols});
  return shape;
}

void check_scales_shape(const Weight& weight, const Shape& wanted) {
  if (weight.scales->shape == wanted) return;
  fail_tensor(*weight.scales, "is {}, but '{}' is {}, which as {} needs {}", weight.scales->describe(),
              weight.elements->name, weight.elements->describe(), name_of(*weight.format), to_string(wanted));
}

int64_t scale_count(const Weight& weight) {
  return 8 * std::ssize(weight.scales->bytes) / dtype_bits(weight.scales->dtype);
}

// How many scales a matrix has down its rows and along them.
std::optional<ScaleTile> grid_of(const Weight& weight) {
  if (scale_count(weight) == 1) return ScaleTile{1, 1};
  Shape sides = weight.scales->shape;
  if (!weight.stack.empty()) {
    if (sides.empty() || sides.front() != weight.count()) return std::nullopt;
    sides.erase(sides.begin());
  }
  if (sides.size() == 4 && sides[1] == 1 && sides[3] == 1) sides = {sides[0], sides[2]};  // ModelOpt's tiles.
  if (sides.size() > 2) return std::nullopt;
  sides.resize(2, 1);
  return ScaleTile{sides[0], sides[1]};
}

// The last tile may be cut short, so a count can fit several sides. The usual ones come first.
std::optional<int64_t> tile_side(int64_t length, int64_t count) {
  if (count == 1) return length;
  for (const int64_t side : {128, 32}) {
    if (ceil_div(length, side) == count) return side;
  }
  return count > 0 && length % count == 0 ? std::optional(length / count) : std::nullopt;
}

// A state dict has only the shapes, so a tile that they would not lead back to cannot be kept.
void check_declared_tiles(std::span<const Declaration> declarations, const Weight& weight, const ScaleTile& grid) {
  for (const Declaration& declaration : declarations) {
    for (const ScaleTile& tile : declaration.tiles) {
      if (ScaleTile{ceil_div(weight.rows, tile.rows), ceil_div(weight.cols, tile.cols)} != grid) continue;
      if (tile_side(weight.rows, grid.rows) == std::min(tile.rows, weight.rows) &&
          tile_side(weight.cols, grid.cols) == std::min(tile.cols, weight.cols)) {
        continue;
      }
      fail_tensor(*weight.scales,
                  "is for tiles of {} x {} by the config, but its shape also fits others; only sides of 1, 32 and 128 "
                  "can always be read",
                  tile.rows, tile.cols);
    }
  }
}

void find_tile(std::span<const Declaration> declarations, Weight& weight) {
  const std::optional<ScaleTile> grid = weight.rows > 0 && weight.cols > 0 ? grid_of(weight) : std::nullopt;
  if (grid) check_declared_tiles(declarations, weight, *grid);
  const std::optional<int64_t> rows = grid ? tile_side(weight.rows, grid->rows) : std::nullopt;
  const std::optional<int64_t> cols = grid ? tile_side(weight.cols, grid->cols) : std::nullopt;
  if (!rows || !cols) {
    fail_tensor(*weight.scales, "is {}, but must have one scale for all of '{}', which is {}, or for each row or tile",
                weight.scales->describe(), weight.elements->name, weight.elements->describe());
  }
  if (*cols % block_size(Format::kFp8) != 0) {
    fail(Status::kUnsupported, "{} has a scale for every {} columns, but only multiples of 32 are supported",
         where(*weight.scales), *cols);
  }
  weight.tile = ScaleTile{*rows, *cols};
}

void read_comfy_description(Weight& weight) {
  const std::string source = where(*weight.description);
  const Config layer(Json::parse(as_text(weight.description->bytes), source), source);
  const std::string_view ours = has_float_scales(*weight.format) ? "float8_e4m3fn" : name_of(*weight.format);
  if (layer.text("format") != ours || weight.format == Format::kMxfp4) {
    layer.refuse("format", fmt::format("the tensors are {}", name_of(*weight.format)), Status::kUnsupported);
  }
  check_comfy_layer(layer);
}

[[noreturn]] void refuse_as_unsettled(const Weight& weight, std::string_view key, std::string_view doubt) {
  fail(Status::kUnsupported,
       "{}: its metadata has '{}', which leaves open {} in '{}'; give swap_weight_nibbles and "
       "checkpoint_weight_scale_layout in the quantization_config of a config.json beside it",
       weight.elements->file->path().string(), key, doubt, weight.elements->name);
}

void find_byte_order(std::span<const Declaration> declarations, Weight& weight) {
  const auto declaring = [&](ByteOrder order) {
    const auto found = std::ranges::find(declarations, order, &Declaration::byte_order);
    return found != declarations.end() ? &*found : nullptr;
  };
  const bool has_nibbles = is_fp4(*weight.format);
  bool is_tiled = false;
  if (weight.description != nullptr) {
    weight.high_nibble_first = has_nibbles;
    is_tiled = true;
  } else if (const Declaration* given = declaring(ByteOrder::kGiven)) {
    weight.high_nibble_first = has_nibbles && given->high_nibble_first;
    is_tiled = given->scale_layout == ScaleLayout::kTiled128x4;
  } else if (declaring(ByteOrder::kModelOptFile) != nullptr) {
    is_tiled = weight.format == Format::kNvfp4 && weight.scales->shape == tiled_shape(weight);
    if (is_tiled && tiled_shape(weight) == linear_shape(weight)) {
      refuse_as_unsettled(weight, "quantization_config", "whether the scales are tiled");
    }
  } else if (declaring(ByteOrder::kDiffusionFile) != nullptr) {
    if (has_nibbles) refuse_as_unsettled(weight, "_quantization_metadata", "which nibble comes first");
    is_tiled = true;
  }
  if (is_tiled && !weight.stack.empty()) {
    fail(Status::kUnsupported, "{} is a stack with tiled scales, which is not supported", where(*weight.elements));
  }
  if (is_tiled) weight.scale_layout = ScaleLayout::kTiled128x4;
}

float float_scale(const Tensor& scales, int64_t at) {
  const DType dtype = scales.float_dtype();
  int64_t aligned = 0;
  std::memcpy(&aligned, scales.bytes.data() + at * dtype_bytes(dtype), dtype_bytes(dtype));
  const float scale = load_float(&aligned, dtype, 0);
  if (!std::isfinite(scale) || scale < 0)
    fail_tensor(scales, "holds {} at element {}, but a scale must be finite and not negative", scale, at);
  return scale;
}

}  // namespace

void find_scale_layout(std::span<const Declaration> declarations, Weight& weight) {
  const Format format = *weight.format;
  const bool is_linear = weight.scales->shape == linear_shape(weight);
  const Dialect dialect = weight.spelling->dialect;
  if (weight.description != nullptr) read_comfy_description(weight);
  if (has_float_scales(format) ||
      (!is_fp4(format) && !is_linear && (dialect == Dialect::kDeepSeek || dialect == Dialect::kFp8))) {
    return find_tile(declarations, weight);
  }
  if (dialect != Dialect::kTorchao) {
    find_byte_order(declarations, weight);
  } else if (!is_linear && weight.scales->shape == tiled_shape(weight)) {
    weight.scale_layout = ScaleLayout::kTiled128x4;
  }
  check_scales_shape(weight, weight.scale_layout == ScaleLayout::kLinear ? linear_shape(weight) : tiled_shape(weight));
}

void read_scale_row(const Weight& weight, int64_t index, int64_t row, uint8_t* scales) {
  const int64_t blocks = blocks_of(weight);
  if (!weight.tile) {
    for (int64_t block = 0; block < blocks; ++block) {
      scales[block] = weight.scales->bytes[tiled_scale_offset(index * weight.rows + row, block, blocks)];
    }
    return;
  }
  const ScaleTile& tile = *weight.tile;
  const int64_t matrix = scale_count(weight) == 1 ? 0 : index * tile.count(weight.rows, weight.cols);
  const int64_t first = matrix + row / tile.rows * ceil_div(weight.cols, tile.cols);
  if (has_float_scales(*weight.format)) {
    repeat_for_blocks(
        tile, weight.cols, [&](int64_t at) { return float_scale(*weight.scales, first + at); },
        reinterpret_cast<float*>(scales));
  } else {
    repeat_for_blocks(tile, weight.cols, [&](int64_t at) { return weight.scales->bytes[first + at]; }, scales);
  }
}

}  // namespace blockscale
