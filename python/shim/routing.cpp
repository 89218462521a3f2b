#include "routing.h"

namespace blockscale::shim {

Routing::Routing(const Tensor& logits, int64_t top_k, int64_t router, bool renormalize,
                 const std::optional<Tensor>& choice_bias, int64_t groups, int64_t groups_kept, double scaling,
                 int64_t score, int64_t group_score)
    : rows(logits, "logits") {
  const blockscale_device device = device_of(logits);
  const blockscale_dtype dtype = float_dtype(logits.scalar_type(), "logits");
  if (top_k < 1 || top_k > rows.cols) refuse("top_k is ", top_k, ", but must be from 1 to the ", rows.cols, " experts");
  if (scaling == 0) refuse("scaling is 0, which would leave no weight");
  if (choice_bias) {
    check_device(*choice_bias, "choice_bias", device);
    float_dtype(choice_bias->scalar_type(), "choice_bias");
    if (shape_of(*choice_bias) != Shape{rows.cols}) {
      refuse("choice_bias is ", describe(*choice_bias), ", but there are ", rows.cols, " experts");
    }
    bias = dense(*choice_bias, ScalarType::Float);
  }
  const Shape shape = with_cols(logits, top_k);
  ids = empty(device, shape, ScalarType::Int);
  weights = empty(device, shape, ScalarType::Float);
  args = {.size = sizeof args,
          .device = device,
          .router = static_cast<blockscale_router>(router),
          .tokens = rows.count,
          .experts = rows.cols,
          .top_k = top_k,
          .logits = rows.data,
          .logits_stride = rows.stride,
          .logits_dtype = dtype,
          .renormalize = renormalize ? 1 : 0,
          .choice_bias = bias ? static_cast<const float*>(bias->data_ptr()) : nullptr,
          .groups = groups,
          .groups_kept = groups_kept,
          .scaling = scaling,
          .topk_ids = static_cast<int32_t*>(ids.data_ptr()),
          .topk_weights = static_cast<float*>(weights.data_ptr()),
          .stream = stream_of(device),
          .score = static_cast<blockscale_score_function>(score),
          .group_score = static_cast<blockscale_group_score>(group_score)};
}

}  // namespace blockscale::shim
