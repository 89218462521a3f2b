#include "capi/boundary.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstring>
#include <new>

#include "base/limits.h"
#include "formats/dtype.h"
#include "formats/layer.h"
#include "formats/recipe.h"

namespace blockscale::capi {
namespace {

// The C API's enums are cast to ours.
template <class Enum>
constexpr bool same(Enum ours, int theirs) {
  return static_cast<int>(ours) == theirs;
}
static_assert(same(Status::kInvalidArgument, BLOCKSCALE_INVALID_ARGUMENT) &&
              same(Status::kInternal, BLOCKSCALE_INTERNAL_ERROR));
static_assert(same(DType::kBf16, BLOCKSCALE_BF16) && same(DType::kI64, BLOCKSCALE_I64));
static_assert(same(Format::kNvfp4, BLOCKSCALE_NVFP4) && same(Format::kFp8, BLOCKSCALE_FP8));
static_assert(same(ScaleLayout::kTiled128x4, BLOCKSCALE_SCALES_TILED_128X4));
static_assert(same(Recipe::kMxFloor, BLOCKSCALE_MX_FLOOR) &&
              same(Recipe::kTransformerEngine, BLOCKSCALE_NVFP4_TRANSFORMER_ENGINE));
static_assert(same(RouterKind::kSoftmaxTopK, BLOCKSCALE_SOFTMAX_TOPK) &&
              same(RouterKind::kGroupedSigmoid, BLOCKSCALE_GROUPED_SIGMOID));

// Of fixed size, so that reporting a lack of memory needs none.
thread_local std::array<char, 4096> last_error{};

blockscale_status report(Status status, const char* sentence) {
  std::snprintf(last_error.data(), last_error.size(), "%s", sentence);
  return static_cast<blockscale_status>(status);
}

}  // namespace

blockscale_status report_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return report(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return report(Status::kOutOfMemory, "the host is out of memory");
  } catch (const std::exception& error) {
    return report(Status::kInternal, error.what());
  } catch (...) {
    return report(Status::kInternal, "an unknown exception was thrown");
  }
}

void copy_sized(void* ours, size_t our_size, const void* theirs, std::string_view name) {
  constexpr size_t kLargestSize = 4096;  // Anything larger is an uninitialised field.
  const size_t size = required(static_cast<const size_t*>(theirs), name);
  if (size == 0 || size % sizeof size != 0 || size > kLargestSize) {
    fail(Status::kInvalidArgument, "{}.size is {}; set it to the struct's sizeof, which is {} in this release", name,
         size, our_size);
  }
  const auto* bytes = static_cast<const char*>(theirs);
  if (size > our_size && std::any_of(bytes + our_size, bytes + size, [](char byte) { return byte != 0; })) {
    fail(Status::kUnsupported, "{} sets a field past its first {} bytes, which blockscale {} does not know", name,
         our_size, BLOCKSCALE_VERSION);
  }
  std::memcpy(ours, theirs, std::min(size, our_size));
}

void check_reserved(int32_t value, std::string_view owner) {
  if (value != 0) fail(Status::kInvalidArgument, "{}.reserved is {}, but must be 0", owner, value);
}

ScaledOutput scaled_output_of(const blockscale_matrix* theirs, blockscale_recipe recipe, size_t product) {
  const auto matrix = oriented<OutputMatrix>(theirs, false, "scaled_output");
  return {product, matrix, recipe != 0 ? static_cast<Recipe>(recipe) : usual_recipe(matrix.format)};
}

RouteArgs route_args_of(const blockscale_route_args& call) {
  const int64_t groups = call.groups != 0 ? call.groups : 1;
  const bool has_preset = call.router != 0 || call.score == 0;
  const Router preset = has_preset ? preset_router(static_cast<RouterKind>(call.router)) : Router{};
  const Router router{.score = call.score != 0 ? static_cast<ScoreFunction>(call.score) : preset.score,
                      .renormalize = preset.renormalize || call.renormalize != 0,
                      .groups = groups,
                      .groups_kept = call.groups_kept != 0 ? call.groups_kept : groups,
                      .scaling = call.scaling != 0 ? static_cast<float>(call.scaling) : 1,
                      .group_score = static_cast<GroupScore>(call.group_score)};
  return {.router = router,
          .tokens = call.tokens,
          .experts = call.experts,
          .top_k = call.top_k,
          .logits = call.logits,
          .logits_dtype = static_cast<DType>(call.logits_dtype),
          .logits_stride = call.logits_stride,
          .choice_bias = call.choice_bias,
          .topk_ids = call.topk_ids,
          .topk_weights = call.topk_weights,
          .stream = call.stream};
}

ExpertActivation activation_of(const blockscale_moe_desc& layer) {
  ExpertActivation activation{.up_offset = static_cast<float>(layer.swiglu_up_offset),
                              .function = static_cast<ActivationFunction>(layer.activation_function),
                              .gated = layer.ungated == 0,
                              .clamps_after = layer.clamp_after != 0,
                              .weighs_input = layer.weights_on_input != 0,
                              .situ_beta = static_cast<float>(layer.situ_beta),
                              .situ_linear_beta = static_cast<float>(layer.situ_linear_beta)};
  if (layer.swiglu_alpha != 0) activation.alpha = static_cast<float>(layer.swiglu_alpha);
  if (layer.swiglu_limit != 0) activation.limit = static_cast<float>(layer.swiglu_limit);
  return activation;
}

Device device_of(blockscale_device device) {
  if (device < 0) {
    fail(Status::kInvalidArgument, "device is {}, but must be BLOCKSCALE_CPU or BLOCKSCALE_CUDA(ordinal)", device);
  }
  return device == BLOCKSCALE_CPU ? cpu_device() : cuda_device(device - BLOCKSCALE_CUDA(0));
}

OutputMatrix view_of(const blockscale_matrix& matrix) {
  return {.format = static_cast<Format>(matrix.format),
          .rows = matrix.rows,
          .cols = matrix.cols,
          .codes = static_cast<uint8_t*>(matrix.codes),
          .codes_stride_bytes = matrix.codes_stride_bytes,
          .scales = static_cast<uint8_t*>(matrix.scales),
          .scales_stride_bytes = matrix.scales_stride_bytes,
          .scale_layout = static_cast<ScaleLayout>(matrix.scale_layout),
          .global_scale = {matrix.global_scale, matrix.global_scale_divides != 0}};
}

ScaledMatrix matrix_of(const blockscale_matrix& matrix) {
  return view_as<ScaledMatrix>(view_of(matrix), {.divides = matrix.global_scale_divides != 0});
}

ScaleTile tile_of(const blockscale_matrix& matrix, std::string_view name) {
  ScaleTile tile;
  if (matrix.tile_rows == 0 && matrix.tile_cols == 0) return tile;
  if (!has_float_scales(static_cast<Format>(matrix.format))) {
    fail(Status::kInvalidArgument, "{} has a tile_rows or a tile_cols, which only FP8 with float scales has", name);
  }
  // No tile need be larger than the largest matrix.
  if (matrix.tile_rows != 0) tile.rows = std::min(matrix.tile_rows, kMaxSharedExperts * kMaxDimension);
  if (matrix.tile_cols != 0) tile.cols = std::min(matrix.tile_cols, kMaxSharedExperts * kMaxDimension);
  if (tile.rows < 0 || tile.cols < 0 || tile.cols % block_size(Format::kFp8) != 0) {
    fail(Status::kInvalidArgument,
         "{} has tiles of {} x {}, but both must be positive, and the columns a multiple of {}", name, matrix.tile_rows,
         matrix.tile_cols, block_size(Format::kFp8));
  }
  return tile;
}

LinearOutput output_of(const blockscale_matrix& matrix) {
  if (tile_of(matrix, "output") != ScaleTile{}) fail(Status::kUnsupported, "output must have the default tile, 1 x 32");
  return LinearOutput(view_of(matrix));
}

}  // namespace blockscale::capi

const char* blockscale_last_error() { return blockscale::capi::last_error.data(); }
