// The ops on packed weights. Their arguments describe the plan in full, so a compiled graph holds no handle, and means
// the same in another process.
#include <array>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "tensors.h"

namespace blockscale::shim {
namespace {

constexpr int64_t kRowAlignment = 16;

// Plans are small and own no device memory, so they are kept for good. A description has no padding.
template <class Desc>
const blockscale_plan* plan_for(const Desc& desc, blockscale_status (*make)(const Desc*, blockscale_plan**)) {
  using Key = std::array<int64_t, sizeof(Desc) / sizeof(int64_t)>;
  static std::mutex mutex;
  static auto& plans = *new std::map<Key, blockscale_plan*>;
  Key key;
  std::memcpy(key.data(), &desc, sizeof desc);
  const std::scoped_lock lock(mutex);
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  blockscale_plan* plan = nullptr;
  check(make(&desc, &plan));
  return plans[key] = plan;
}

using Weights = std::unique_ptr<blockscale_weights, decltype(&blockscale_weights_destroy)>;

Weights attach(const blockscale_plan* plan, const Tensor& packed, int64_t tag) {
  if (tag == 0) refuse("the module has no weights yet; call set_weights or load_state_dict");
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

Rows input_rows(const Tensor& input, blockscale_device device, ScalarType type, int64_t cols) {
  check_device(input, "input", device);
  if (input.scalar_type() != type || input.dim() == 0 || input.size(-1) != cols) {
    refuse("input is ", describe(input), ", but the weights are packed for ", name_of(type), " [..., ", cols, "]");
  }
  return {input, "input", device == BLOCKSCALE_CPU ? 1 : kRowAlignment};
}

ScalarType index_type(const Tensor& tensor, const char* name) {
  const ScalarType type = tensor.scalar_type();
  if (type != ScalarType::Int && type != ScalarType::Long) {
    refuse(name, " is ", describe(tensor), ", but must be int32 or int64");
  }
  return type;
}

Tensor linear(const Tensor& input, const std::optional<Tensor>& group_sizes, const Tensor& packed, int64_t tag,
              int64_t format, ScalarType type, bool has_bias, int64_t activations, int64_t n, int64_t k,
              int64_t groups) {
  const blockscale_device device = device_of(packed);
  const Rows rows = input_rows(input, device, type, k);
  std::optional<Tensor> sizes;
  if (group_sizes) {
    check_device(*group_sizes, "group_sizes", device);
    index_type(*group_sizes, "group_sizes");
    if (shape_of(*group_sizes) != Shape{groups}) {
      refuse("group_sizes is ", describe(*group_sizes), ", but there are ", groups, " groups");
    }
    sizes = dense(*group_sizes, ScalarType::Int);
  }
  const blockscale_gemm_desc desc{.size = sizeof desc,
                                  .device = device,
                                  .format = static_cast<blockscale_format>(format),
                                  .dtype = float_dtype(type, "dtype"),
                                  .has_bias = has_bias ? 1 : 0,
                                  .n = n,
                                  .k = k,
                                  .groups = groups,
                                  .activations = static_cast<blockscale_activations>(activations)};
  const blockscale_plan* plan = plan_for(desc, blockscale_gemm_plan);
  const Weights weights = attach(plan, packed, tag);
  Tensor output = empty(device, with_cols(input, n), type);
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

Tensor moe(const Tensor& input, const Tensor& topk_ids, const Tensor& topk_weights, const Tensor& packed, int64_t tag,
           int64_t format, ScalarType type, bool has_bias, int64_t activations, int64_t experts, int64_t hidden,
           int64_t intermediate, int64_t shared_intermediate, double alpha, double limit, double up_offset) {
  const blockscale_device device = device_of(packed);
  const Rows rows = input_rows(input, device, type, hidden);
  check_routing(input, topk_ids, topk_weights, device);
  const ScalarType ids_type = index_type(topk_ids, "topk_ids");
  const Tensor ids = dense(topk_ids, ids_type);
  const Tensor factors = dense(topk_weights, ScalarType::Float);
  const blockscale_moe_desc desc{.size = sizeof desc,
                                 .device = device,
                                 .format = static_cast<blockscale_format>(format),
                                 .dtype = float_dtype(type, "dtype"),
                                 .has_bias = has_bias ? 1 : 0,
                                 .experts = experts,
                                 .top_k = ids.size(-1),
                                 .hidden = hidden,
                                 .intermediate = intermediate,
                                 .shared_intermediate = shared_intermediate,
                                 .swiglu_alpha = alpha,
                                 .swiglu_limit = limit,
                                 .swiglu_up_offset = up_offset,
                                 .activations = static_cast<blockscale_activations>(activations)};
  const blockscale_plan* plan = plan_for(desc, blockscale_moe_plan);
  const Weights weights = attach(plan, packed, tag);
  Tensor output = empty(device, shape_of(input), type);
  const Workspace workspace = workspace_for(plan, device, rows.count);
  const blockscale_moe_args args{.size = sizeof args,
                                 .weights = weights.get(),
                                 .tokens = rows.count,
                                 .input = rows.data,
                                 .input_stride = rows.stride,
                                 .output = output.data_ptr(),
                                 .topk_ids = ids.data_ptr(),
                                 .topk_weights = static_cast<const float*>(factors.data_ptr()),
                                 .workspace = workspace.data,
                                 .workspace_bytes = workspace.bytes,
                                 .stream = stream_of(device),
                                 .ids_dtype = ids_type == ScalarType::Int ? BLOCKSCALE_I32 : BLOCKSCALE_I64};
  check(blockscale_moe_run(plan, &args));
  return output;
}

constexpr std::array kOps{
    Op{"linear",
       "(Tensor input, Tensor? group_sizes, Tensor packed, int tag, int format, ScalarType dtype, bool has_bias, "
       "int activations, int n, int k, int groups) -> Tensor",
       TORCH_BOX(&linear)},
    Op{"moe",
       "(Tensor input, Tensor topk_ids, Tensor topk_weights, Tensor packed, int tag, int format, ScalarType dtype, "
       "bool has_bias, int activations, int experts, int hidden, int intermediate, int shared_intermediate, "
       "float alpha, float limit, float up_offset) -> Tensor",
       TORCH_BOX(&moe)},
};

}  // namespace

BLOCKSCALE_REGISTER_OPS(kOps)

}  // namespace blockscale::shim
