// A router's arguments, as two of the ops take them.
#pragma once

#include "tensors.h"

namespace blockscale::shim {

#define BLOCKSCALE_ROUTER_SIGNATURE                                                                      \
  "Tensor logits, int top_k, int router, bool renormalize, Tensor? choice_bias=None, int groups=1, int " \
  "groups_kept=1, "                                                                                      \
  "float scaling=1.0, int score=0, int group_score=0"

// Checks them, and makes room for the results. `args` points into this one's tensors.
struct Routing {
  Routing(const Tensor& logits, int64_t top_k, int64_t router, bool renormalize,
          const std::optional<Tensor>& choice_bias, int64_t groups, int64_t groups_kept, double scaling, int64_t score,
          int64_t group_score);

  Rows rows;
  std::optional<Tensor> bias;
  Tensor ids;
  Tensor weights;
  blockscale_route_args args{};
};

}  // namespace blockscale::shim
