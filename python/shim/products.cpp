// The ops on packed weights. PyTorch takes long over each argument, so one key stands for all that describes a layer.
// It is a hash of that description, and so a compiled graph means the same in another process.
#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <tuple>
#include <type_traits>

#include "blockscale/backward.h"
#include "routing.h"

namespace blockscale::shim {
namespace {

// Layers are small, own no device memory and are shared by all modules of one shape, so they are kept for good.
template <class Desc>
class Layer {
 public:
  // The package's struct may be shorter than this header's.
  Layer(const Desc& description, int64_t layout_tag) : tag(layout_tag) {
    std::memcpy(&desc, &description, std::min(description.size, sizeof desc));
  }

  static void declare(int64_t key, const Desc& description, int64_t layout_tag) {
    const std::scoped_lock lock(mutex());
    known().try_emplace(key, description, layout_tag);
  }

  static Layer& find(int64_t key) {
    const std::scoped_lock lock(mutex());
    const auto found = known().find(key);
    if (found == known().end()) refuse("key is ", key, ", which is of no such module in this process");
    if (found->second.tag == 0) refuse("the module has no weights yet; call set_weights or load_state_dict");
    return found->second;
  }

  const blockscale_plan* plan(int64_t top_k = 0) {
    const std::scoped_lock lock(mutex());
    blockscale_plan*& made = plans_[top_k];
    if (made != nullptr) return made;
    if constexpr (std::is_same_v<Desc, blockscale_moe_desc>) {
      Desc own = desc;
      own.top_k = top_k;
      check(blockscale_moe_plan(&own, &made));
    } else {
      check(blockscale_gemm_plan(&desc, &made));
    }
    return made;
  }

  ScalarType type() const {
    if (desc.dtype == BLOCKSCALE_BF16) return ScalarType::BFloat16;
    return desc.dtype == BLOCKSCALE_F16 ? ScalarType::Half : ScalarType::Float;
  }

  Desc desc{};
  int64_t tag;

 private:
  static std::mutex& mutex() {
    static std::mutex one;
    return one;
  }
  static std::map<int64_t, Layer>& known() {
    static auto& layers = *new std::map<int64_t, Layer>;
    return layers;
  }

  std::map<int64_t, blockscale_plan*> plans_;
};

using GemmLayer = Layer<blockscale_gemm_desc>;
using MoeLayer = Layer<blockscale_moe_desc>;

using Weights = std::unique_ptr<blockscale_weights, decltype(&blockscale_weights_destroy)>;

Weights attach(const blockscale_plan* plan, const Tensor& packed, blockscale_device device, int64_t tag) {
  check_device(packed, "packed", device);
  int64_t bytes = 0;
  check(blockscale_plan_packed_bytes(plan, &bytes));
  if (packed.scalar_type() != ScalarType::Byte || !packed.is_contiguous() || packed.numel() < bytes) {
    refuse("packed is ", describe(packed), ", but must be ", bytes, " contiguous bytes");
  }
  blockscale_weights* weights = nullptr;
  check(blockscale_weights_attach(plan, packed.data_ptr(), tag, &weights));
  return {weights, blockscale_weights_destroy};
}

Workspace workspace_for(const blockscale_plan* plan, blockscale_device device, int64_t rows) {
  int64_t bytes = 0;
  check(blockscale_plan_workspace_bytes(plan, rows, &bytes));
  return {device, bytes};
}

Workspace backward_workspace(const blockscale_plan* plan, const Weights& weights, blockscale_device device,
                             int64_t rows) {
  int64_t bytes = 0;
  check(blockscale_backward_workspace_bytes(plan, weights.get(), rows, &bytes));
  return {device, bytes};
}

Rows input_rows(const Tensor& input, blockscale_device device, ScalarType type, int64_t cols,
                const char* name = "input") {
  check_device(input, name, device);
  if (input.scalar_type() != type || input.dim() == 0 || input.size(-1) != cols) {
    refuse(name, " is ", describe(input), ", but the weights are packed for ", name_of(type), " [..., ", cols, "]");
  }
  return {input, name, device == BLOCKSCALE_CPU ? 1 : kRowAlignment};
}

Tensor linear(const Tensor& input, const std::optional<Tensor>& group_sizes, const Tensor& packed, int64_t key) {
  GemmLayer& layer = GemmLayer::find(key);
  const blockscale_device device = layer.desc.device;
  const Rows rows = input_rows(input, device, layer.type(), layer.desc.k);
  std::optional<Tensor> sizes;
  if (group_sizes) sizes = checked_group_sizes(*group_sizes, device, layer.desc.groups);
  const blockscale_plan* plan = layer.plan();
  const Weights weights = attach(plan, packed, device, layer.tag);
  Tensor output = empty(device, with_cols(input, layer.desc.n), layer.type());
  const Workspace workspace = workspace_for(plan, device, rows.count);
  const blockscale_gemm_args args{.size = sizeof args,
                                  .weights = weights.get(),
                                  .m = rows.count,
                                  .input = rows.data,
                                  .input_stride = rows.stride,
                                  .output = output.data_ptr(),
                                  .group_sizes = sizes ? static_cast<const int32_t*>(sizes->data_ptr()) : nullptr,
                                  .workspace = workspace.data,
                                  .workspace_bytes = workspace.bytes,
                                  .stream = stream_of(device)};
  check(blockscale_gemm_run(plan, &args));
  return output;
}

// The rows of `grad` are padded to whole multiples of their alignment.
Tensor linear_backward(const Tensor& grad, const std::optional<Tensor>& group_sizes, const Tensor& packed,
                       int64_t key) {
  GemmLayer& layer = GemmLayer::find(key);
  const blockscale_device device = layer.desc.device;
  constexpr int64_t kAlignedCols = kRowAlignment / 2;
  const Rows rows =
      input_rows(grad, device, layer.type(), (layer.desc.n + kAlignedCols - 1) / kAlignedCols * kAlignedCols, "grad");
  std::optional<Tensor> sizes;
  if (group_sizes) sizes = checked_group_sizes(*group_sizes, device, layer.desc.groups);
  const blockscale_plan* plan = layer.plan();
  const Weights weights = attach(plan, packed, device, layer.tag);
  Tensor grad_input = empty(device, with_cols(grad, layer.desc.k), layer.type());
  const Workspace workspace = backward_workspace(plan, weights, device, rows.count);
  const blockscale_gemm_backward_args args{
      .size = sizeof args,
      .weights = weights.get(),
      .m = rows.count,
      .grad_output = rows.data,
      .grad_output_stride = rows.stride,
      .grad_input = grad_input.data_ptr(),
      .group_sizes = sizes ? static_cast<const int32_t*>(sizes->data_ptr()) : nullptr,
      .workspace = workspace.data,
      .workspace_bytes = workspace.bytes,
      .stream = stream_of(device)};
  check(blockscale_gemm_backward(plan, &args));
  return grad_input;
}

void check_routing(const Tensor& input, const Tensor& ids, const Tensor& factors, blockscale_device device) {
  check_device(ids, "topk_ids", device);
  check_device(factors, "topk_weights", device);
  float_dtype(factors.scalar_type(), "topk_weights");
  const auto tokens = input.sizes();
  const auto slots = ids.sizes();
  if (slots.size() != tokens.size() || !std::equal(tokens.begin(), tokens.end() - 1, slots.begin())) {
    refuse("topk_ids is ", describe(ids), ", but must have a row for each of input, which is ", describe(input));
  }
  if (!factors.sizes().equals(slots)) {
    refuse("topk_weights is ", describe(factors), ", but topk_ids is ", describe(ids));
  }
}

// A linear layer of one output gives a last dimension of 1.
Tensor checked_shared_weights(const Tensor& weights, const Tensor& input, blockscale_device device) {
  check_device(weights, "shared_weights", device);
  float_dtype(weights.scalar_type(), "shared_weights");
  const Shape column = with_cols(input, 1);
  if (shape_of(weights) != column && shape_of(weights) != Shape(column.begin(), column.end() - 1)) {
    refuse("shared_weights is ", describe(weights), ", but must have a value for each row of input, which is ",
           describe(input));
  }
  return dense(weights, ScalarType::Float);
}

// `args` has the routing.
Tensor run_layer(MoeLayer& layer, const Tensor& input, const Rows& rows, const Tensor& packed, int64_t top_k,
                 const std::optional<Tensor>& shared_weights, blockscale_moe_args args) {
  const blockscale_device device = layer.desc.device;
  std::optional<Tensor> shared_factors;
  if (shared_weights) shared_factors = checked_shared_weights(*shared_weights, input, device);
  const blockscale_plan* plan = layer.plan(top_k);
  const Weights weights = attach(plan, packed, device, layer.tag);
  Tensor output = empty(device, shape_of(input), layer.type());
  const Workspace workspace = workspace_for(plan, device, rows.count);
  args.size = sizeof args;
  args.weights = weights.get();
  args.tokens = rows.count;
  args.input = rows.data;
  args.input_stride = rows.stride;
  args.output = output.data_ptr();
  args.workspace = workspace.data;
  args.workspace_bytes = workspace.bytes;
  args.stream = stream_of(device);
  if (shared_factors) args.shared_weights = static_cast<const float*>(shared_factors->data_ptr());
  check(blockscale_moe_run(plan, &args));
  return output;
}

Tensor moe(const Tensor& input, const Tensor& topk_ids, const Tensor& topk_weights, const Tensor& packed, int64_t key,
           const std::optional<Tensor>& shared_weights) {
  MoeLayer& layer = MoeLayer::find(key);
  const Rows rows = input_rows(input, layer.desc.device, layer.type(), layer.desc.hidden);
  check_routing(input, topk_ids, topk_weights, layer.desc.device);
  const ScalarType ids_type = index_type(topk_ids, "topk_ids");
  const Tensor ids = dense(topk_ids, ids_type);
  const Tensor factors = dense(topk_weights, ScalarType::Float);
  return run_layer(layer, input, rows, packed, ids.size(-1), shared_weights,
                   {.topk_ids = ids.data_ptr(),
                    .topk_weights = static_cast<const float*>(factors.data_ptr()),
                    .ids_dtype = ids_type == ScalarType::Int ? BLOCKSCALE_I32 : BLOCKSCALE_I64});
}

// The gradients of the input, and in float32 of the routing weights and the shared ones. Without those, the last is
// empty.
std::tuple<Tensor, Tensor, Tensor> moe_backward(const Tensor& grad, const Tensor& input, const Tensor& topk_ids,
                                                const Tensor& topk_weights, const Tensor& packed,
                                                const std::optional<Tensor>& shared_weights, int64_t key) {
  MoeLayer& layer = MoeLayer::find(key);
  const blockscale_device device = layer.desc.device;
  const Rows rows = input_rows(input, device, layer.type(), layer.desc.hidden);
  const Rows grad_rows = input_rows(grad, device, layer.type(), layer.desc.hidden, "grad");
  if (!grad.sizes().equals(input.sizes())) refuse("grad is ", describe(grad), ", but input is ", describe(input));
  check_routing(input, topk_ids, topk_weights, device);
  const ScalarType ids_type = index_type(topk_ids, "topk_ids");
  const Tensor ids = dense(topk_ids, ids_type);
  const Tensor factors = dense(topk_weights, ScalarType::Float);
  std::optional<Tensor> shared;
  if (shared_weights) shared = checked_shared_weights(*shared_weights, input, device);
  const blockscale_plan* plan = layer.plan(ids.size(-1));
  const Weights weights = attach(plan, packed, device, layer.tag);
  const Tensor to_input = empty(device, shape_of(input), layer.type());
  const Tensor to_factors = empty(device, shape_of(factors), ScalarType::Float);
  const Tensor to_shared = empty(device, {shared ? rows.count : 0}, ScalarType::Float);
  const Workspace workspace = backward_workspace(plan, weights, device, rows.count);
  const blockscale_moe_backward_args args{
      .size = sizeof args,
      .weights = weights.get(),
      .tokens = rows.count,
      .input = rows.data,
      .input_stride = rows.stride,
      .topk_ids = ids.data_ptr(),
      .topk_weights = static_cast<const float*>(factors.data_ptr()),
      .shared_weights = shared ? static_cast<const float*>(shared->data_ptr()) : nullptr,
      .ids_dtype = ids_type == ScalarType::Int ? BLOCKSCALE_I32 : BLOCKSCALE_I64,
      .grad_output = grad_rows.data,
      .grad_output_stride = grad_rows.stride,
      .grad_input = to_input.data_ptr(),
      .grad_topk_weights = static_cast<float*>(to_factors.data_ptr()),
      .grad_shared_weights = shared ? static_cast<float*>(to_shared.data_ptr()) : nullptr,
      .workspace = workspace.data,
      .workspace_bytes = workspace.bytes,
      .stream = stream_of(device)};
  check(blockscale_moe_backward(plan, &args));
  return {to_input, to_factors, to_shared};
}

// Gives the layer's output, and then what `route` does.
std::tuple<Tensor, Tensor, Tensor> moe_from_logits(const Tensor& input, const Tensor& packed, int64_t key,
                                                   const std::optional<Tensor>& shared_weights, const Tensor& logits,
                                                   int64_t top_k, int64_t router, bool renormalize,
                                                   const std::optional<Tensor>& choice_bias, int64_t groups,
                                                   int64_t groups_kept, double scaling, int64_t score,
                                                   int64_t group_score) {
  MoeLayer& layer = MoeLayer::find(key);
  const Rows rows = input_rows(input, layer.desc.device, layer.type(), layer.desc.hidden);
  check_device(logits, "logits", layer.desc.device);
  if (shape_of(logits) != with_cols(input, layer.desc.experts)) {
    refuse("logits is ", describe(logits), ", but must have ", layer.desc.experts,
           " values for each row of input, which is ", describe(input));
  }
  const Routing routing(logits, top_k, router, renormalize, choice_bias, groups, groups_kept, scaling, score,
                        group_score);
  return {run_layer(layer, input, rows, packed, top_k, shared_weights, {.route = &routing.args}), routing.weights,
          routing.ids};
}

constexpr std::array kOps{
    Op{"linear", "(Tensor input, Tensor? group_sizes, Tensor packed, int key) -> Tensor", TORCH_BOX(&linear)},
    Op{"moe",
       "(Tensor input, Tensor topk_ids, Tensor topk_weights, Tensor packed, int key, Tensor? shared_weights=None) -> "
       "Tensor",
       TORCH_BOX(&moe)},
    Op{"moe_from_logits",
       "(Tensor input, Tensor packed, int key, Tensor? shared_weights, " BLOCKSCALE_ROUTER_SIGNATURE
       ") -> (Tensor, Tensor, Tensor)",
       TORCH_BOX(&moe_from_logits)},
    Op{"gpu_linear_backward", "(Tensor grad, Tensor? group_sizes, Tensor packed, int key) -> Tensor",
       TORCH_BOX(&linear_backward)},
    Op{"gpu_moe_backward",
       "(Tensor grad, Tensor input, Tensor topk_ids, Tensor topk_weights, Tensor packed, Tensor? shared_weights, int "
       "key) "
       "-> (Tensor, Tensor, Tensor)",
       TORCH_BOX(&moe_backward)},
};

}  // namespace

BLOCKSCALE_REGISTER_OPS(kOps)

// The package calls these. A tag of 0 means that the module has no weights.
extern "C" {

BLOCKSCALE_API void blockscale_torch_declare_gemm(int64_t key, const blockscale_gemm_desc* desc, int64_t tag) noexcept {
  GemmLayer::declare(key, *desc, tag);
}

BLOCKSCALE_API void blockscale_torch_declare_moe(int64_t key, const blockscale_moe_desc* desc, int64_t tag) noexcept {
  MoeLayer::declare(key, *desc, tag);
}

BLOCKSCALE_API const char* blockscale_torch_last_refusal() noexcept { return last_refusal.c_str(); }
}

}  // namespace blockscale::shim
