// Plans, packed weights, and the two operations that use them.
#include "capi/plans.h"

#include "arch/cuda.h"
#include "base/checked.h"
#include "base/limits.h"
#include "kernels/registry.h"
#include "ops/unpack.h"

using namespace blockscale;
using namespace blockscale::capi;

namespace {

static_assert(BLOCKSCALE_CUDA(kCpuOrdinal) == BLOCKSCALE_CPU);

template <class Ours, class Theirs>
std::optional<Ours> unless_zero(Theirs value) {
  return value != 0 ? std::optional(static_cast<Ours>(value)) : std::nullopt;
}

float static_scale_of(blockscale_activations activations, double scale, std::string_view name) {
  if (activations != BLOCKSCALE_ACTIVATIONS_NVFP4_STATIC && scale != 0)
    fail(Status::kInvalidArgument, "{} is {}, but only the activations nvfp4-static take one", name, scale);
  return static_cast<float>(scale);
}

std::string_view name_or_none(const char* kernel) { return kernel != nullptr ? kernel : ""; }

// The floats of a mapped checkpoint need not be aligned.
void fetch(void* to, const void* from, int64_t bytes, const Device& device, const std::string& name) {
  copy_bytes(is_on_gpu(from, device, name) ? device : cpu_device(), to, from, bytes);
}

// Tiled scales and float scales are small, and the host prepares them for packing.
void fetch_odd_scales(Linear& linear, const ScaleTile& tile, const Device& device, const std::string& name) {
  ScaledMatrix& weight = linear.weight;
  if (weight.scales == nullptr || (weight.scale_layout == ScaleLayout::kLinear && !has_float_scales(weight.format)))
    return;
  check_weight_shape(weight);
  if (weight.rows == 0 || weight.cols == 0 || !is_on_gpu(weight.scales, device, name)) return;
  int64_t bytes = scale_bytes(weight.scale_layout, weight.rows, weight.blocks());
  if (has_float_scales(weight.format)) {
    const int64_t rows = ceil_div(weight.rows, tile.rows);
    const int64_t row_bytes = ceil_div(weight.cols, tile.cols) * int64_t{sizeof(float)};
    bytes =
        (rows - 1) * Operand(name, weight.scales, 1, rows, row_bytes, weight.scales_stride_bytes).stride() + row_bytes;
  }
  auto fetched = std::make_shared<Buffer>(cpu_device(), bytes);
  copy_bytes(device, fetched->data(), weight.scales, bytes);
  weight.scales = fetched->as<uint8_t>();
  linear.kept_scales = std::move(fetched);
}

void repeat_scales(Linear& linear, const ScaleTile& tile, const std::string& name) {
  ScaledMatrix& weight = linear.weight;
  check_weight_shape(weight);
  if (weight.rows == 0 || weight.cols == 0) return;
  const Operand tiles(name, weight.scales, 1, ceil_div(weight.rows, tile.rows),
                      ceil_div(weight.cols, tile.cols) * int64_t{sizeof(float)}, weight.scales_stride_bytes);
  auto repeated = std::make_shared<std::vector<float>>(weight.rows * weight.blocks());
  for (int64_t row = 0; row < weight.rows; ++row) {
    const uint8_t* const own = weight.scales + row / tile.rows * tiles.stride();
    repeat_for_blocks(
        tile, weight.cols, [&](int64_t i) { return scale_in_row(weight.format, own, i); },
        &(*repeated)[row * weight.blocks()]);
  }
  weight.scales = reinterpret_cast<const uint8_t*>(repeated->data());
  weight.scales_stride_bytes = weight.row_scale_bytes();
  linear.kept_scales = std::move(repeated);
}

Linear linear_of(const blockscale_linear& source, const Device& device, const std::string& name) {
  const blockscale_matrix matrix = read_sized(source.weight, name + ".weight");
  Linear linear{matrix_of(matrix)};
  const ScaleTile tile = tile_of(matrix, name + ".weight");
  fetch_odd_scales(linear, tile, device, name + ".scales");
  if (tile != ScaleTile{}) repeat_scales(linear, tile, name + ".scales");
  if (matrix.global_scale != nullptr) {
    fetch(&linear.weight.global_scale.value, matrix.global_scale, sizeof(float), device, name + ".global_scale");
  }
  if (source.bias != nullptr && matrix.rows != 0) {
    check_range(matrix.rows, 0, kMaxSharedExperts * kMaxDimension, name + ".rows");
    linear.bias.resize(matrix.rows);
    fetch(linear.bias.data(), source.bias, matrix.rows * int64_t{sizeof(float)}, device, name + ".bias");
  }
  return linear;
}

Expert expert_of(const blockscale_expert& source, const Device& device, const std::string& name) {
  const auto part = [&](const blockscale_linear* linear, const std::string& part_name) {
    return linear_of(read_sized(linear, part_name), device, part_name);
  };
  return {source.gate != nullptr ? part(source.gate, name + ".gate") : Linear{}, part(source.up, name + ".up"),
          part(source.down, name + ".down")};
}

template <class Theirs, class Ours>
std::vector<Ours> read_sources(const Theirs* array, int64_t count, std::string_view array_name, const Device& device,
                               Ours (*convert)(const Theirs&, const Device&, const std::string&)) {
  check_range(count, 1, kMaxExperts + 1, "count");
  const cuda::DeviceScope scope(device.ordinal);
  std::vector<Ours> sources;
  for (int64_t index = 0; index < count; ++index) {
    const std::string name = fmt::format("{}[{}]", array_name, index);
    sources.push_back(convert(read_element(array, index, array_name, name), device, name));
  }
  return sources;
}

}  // namespace

void blockscale_plan_destroy(blockscale_plan* plan) { delete plan; }
void blockscale_weights_destroy(blockscale_weights* weights) { delete weights; }

blockscale_status blockscale_plan_packed_bytes(const blockscale_plan* plan, int64_t* bytes) {
  return guard([&] { required(bytes, "bytes") = any_plan(plan).packed_bytes(); });
}

blockscale_status blockscale_plan_workspace_bytes(const blockscale_plan* plan, int64_t rows, int64_t* bytes) {
  return guard([&] { required(bytes, "bytes") = any_plan(plan).workspace_bytes(rows); });
}

// Kernel names are string literals, and so end in a zero.
blockscale_status blockscale_plan_kernel(const blockscale_plan* plan, const blockscale_weights* weights, int64_t rows,
                                         const char** name) {
  return guard([&] {
    required(name, "name") = any_plan(plan).kernel_for(required(weights, "weights").packed, rows).name.data();
  });
}

blockscale_status blockscale_weights_tag(const blockscale_weights* weights, int64_t* tag) {
  return guard([&] { required(tag, "tag") = required(weights, "weights").packed.tag(); });
}

blockscale_status blockscale_weights_attach(const blockscale_plan* plan, void* storage, int64_t tag,
                                            blockscale_weights** weights) {
  return create(weights, "weights", [&] { return any_plan(plan).attach(storage, tag); });
}

blockscale_status blockscale_weights_unpack(const blockscale_weights* weights, int64_t index,
                                            const blockscale_matrix* output, float* bias) {
  return guard([&] {
    const blockscale_matrix matrix = read_sized(output, "output");
    unpack(required(weights, "weights").packed, index, output_of(matrix), bias);
  });
}

blockscale_status blockscale_gemm_plan(const blockscale_gemm_desc* desc, blockscale_plan** plan) {
  return create(plan, "plan", [&] {
    const blockscale_gemm_desc gemm = read_sized(desc, "desc");
    return GemmPlan(device_of(gemm.device),
                    {.format = static_cast<Format>(gemm.format),
                     .dtype = static_cast<DType>(gemm.dtype),
                     .n = gemm.n,
                     .k = gemm.k,
                     .groups = gemm.groups,
                     .has_bias = gemm.has_bias != 0,
                     .input_quant = static_cast<InputQuant>(gemm.activations),
                     .batch_invariant = gemm.batch_invariant != 0,
                     .input_scale = static_scale_of(gemm.activations, gemm.input_scale, "input_scale")},
                    name_or_none(gemm.kernel));
  });
}

blockscale_status blockscale_gemm_pack(const blockscale_plan* plan, const blockscale_linear* linears, int64_t count,
                                       void* storage, blockscale_weights** weights) {
  return create(weights, "weights", [&] {
    const GemmPlan& gemm = gemm_plan(plan);
    return gemm.pack(read_sources(linears, count, "linears", gemm.device(), linear_of), storage);
  });
}

blockscale_status blockscale_gemm_run(const blockscale_plan* plan, const blockscale_gemm_args* args) {
  return guard([&] {
    const blockscale_gemm_args call = read_sized(args, "args");
    const LinearCombination linear{.alpha = call.alpha != nullptr ? *call.alpha : 1,
                                   .beta = static_cast<float>(call.beta),
                                   .c = call.c,
                                   .c_stride = call.c_stride,
                                   .dtype = static_cast<DType>(call.output_dtype)};
    std::optional<ScaledOutput> scaled;
    if (call.scaled_output != nullptr) scaled = scaled_output_of(call.scaled_output, call.recipe);
    gemm_plan(plan).run(required(call.weights, "weights").packed, {.m = call.m,
                                                                   .input = call.input,
                                                                   .input_stride = call.input_stride,
                                                                   .output = call.output,
                                                                   .output_stride = call.output_stride,
                                                                   .group_sizes = call.group_sizes,
                                                                   .workspace = {call.workspace, call.workspace_bytes},
                                                                   .stream = call.stream,
                                                                   .linear = linear,
                                                                   .scaled_output = scaled});
  });
}

blockscale_status blockscale_moe_plan(const blockscale_moe_desc* desc, blockscale_plan** plan) {
  return create(plan, "plan", [&] {
    const blockscale_moe_desc layer = read_sized(desc, "desc");
    check_reserved(layer.reserved, "desc");
    return MoePlan(device_of(layer.device),
                   {.format = static_cast<Format>(layer.format),
                    .dtype = static_cast<DType>(layer.dtype),
                    .shape = {layer.experts, layer.top_k, layer.hidden, layer.intermediate, layer.shared_intermediate},
                    .activation = activation_of(layer),
                    .has_bias = layer.has_bias != 0,
                    .input_quant = static_cast<InputQuant>(layer.activations),
                    .batch_invariant = layer.batch_invariant != 0,
                    .shared_format = unless_zero<Format>(layer.shared_format),
                    .shared_limit = unless_zero<float>(layer.shared_swiglu_limit),
                    .static_scales = {static_scale_of(layer.activations, layer.input_scale, "input_scale"),
                                      static_scale_of(layer.activations, layer.hidden_scale, "hidden_scale")}},
                   name_or_none(layer.kernel));
  });
}

blockscale_status blockscale_moe_pack(const blockscale_plan* plan, const blockscale_expert* experts, int64_t count,
                                      void* storage, blockscale_weights** weights) {
  return create(weights, "weights", [&] {
    const MoePlan& layer = moe_plan(plan);
    return layer.pack(read_sources(experts, count, "experts", layer.device(), expert_of), storage);
  });
}

blockscale_status blockscale_moe_run(const blockscale_plan* plan, const blockscale_moe_args* args) {
  return guard([&] {
    const blockscale_moe_args call = read_sized(args, "args");
    check_reserved(call.reserved, "args");
    std::optional<RouteArgs> routing;
    if (call.route != nullptr) {
      const blockscale_route_args theirs = read_sized(call.route, "args.route");
      if (theirs.device != BLOCKSCALE_CUDA(moe_plan(plan).device().ordinal))
        fail(Status::kInvalidArgument, "route.device is {}, which is not the plan's", theirs.device);
      routing = route_args_of(theirs);
    }
    moe_plan(plan).run(required(call.weights, "weights").packed, {.tokens = call.tokens,
                                                                  .input = call.input,
                                                                  .input_stride = call.input_stride,
                                                                  .output = call.output,
                                                                  .output_stride = call.output_stride,
                                                                  .topk_ids = call.topk_ids,
                                                                  .ids_dtype = ids_dtype_of(call.ids_dtype),
                                                                  .topk_weights = call.topk_weights,
                                                                  .workspace = {call.workspace, call.workspace_bytes},
                                                                  .stream = call.stream,
                                                                  .shared_weights = call.shared_weights,
                                                                  .route = routing ? &*routing : nullptr});
  });
}
