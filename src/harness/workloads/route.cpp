// A model's router, from its logits to each token's experts and weights.
#include "ops/route.h"

#include <algorithm>

#include "harness/checks.h"
#include "harness/workloads/arena.h"
#include "reference/routers.h"

namespace blockscale {
namespace {

class RouteWorkload final : public Workload {
 public:
  RouteWorkload(const Case& point, const RunSettings& settings)
      : problem_(point.problem),
        router_(point.model.router),
        settings_(settings),
        slots_(problem_.m * problem_.top_k),
        arena_(settings),
        logits_(arena_.add(seeded_states(problem_.dtype, problem_.m, problem_.groups))),
        ids_(arena_.add(slots_ * int64_t{sizeof(int32_t)})),
        weights_(arena_.add(slots_ * int64_t{sizeof(float)})) {}

  Cost cost() const override {
    return {problem_.m * problem_.groups * dtype_bytes(problem_.dtype) +
            slots_ * int64_t{sizeof(int32_t) + sizeof(float)}};
  }

  Outcome measure(const Kernel& kernel) override {
    const TimedCall call = [&](int64_t copy, void* stream) {
      route(settings_.device,
            {.router = router_,
             .tokens = problem_.m,
             .experts = problem_.groups,
             .top_k = problem_.top_k,
             .logits = arena_.at(logits_, copy),
             .logits_dtype = problem_.dtype,
             .topk_ids = arena_.at<int32_t>(ids_, copy),
             .topk_weights = arena_.at<float>(weights_, copy),
             .stream = stream},
            kernel.name);
    };
    return arena_.measure({call, [&] { return error(); }, tolerance_of(DType::kF32)});
  }

 private:
  // A wrong expert counts as a weight of 0. Tokens are sampled, since among millions FP32 would break some near tie
  // the other way; the rest must at least have been written.
  double error() const {
    constexpr int64_t kCheckedTokens = 256;
    const int64_t top_k = problem_.top_k;
    const int32_t* const ids = arena_.result<int32_t>(ids_);
    const float* const weights = arena_.result<float>(weights_);
    for (int64_t slot = 0; slot < slots_; ++slot) {
      if (ids[slot] < 0 || ids[slot] >= problem_.groups || is_nan(weights[slot])) return NAN;
    }
    SquaredError sums;
    for (int64_t token = problem_.m - 1; token >= 0; token -= ceil_div(problem_.m, kCheckedTokens)) {
      const reference::Values logits =
          read_values(arena_.result(logits_), problem_.dtype, token * problem_.groups, problem_.groups);
      const reference::Routing wanted = reference::route(router_, problem_.groups, top_k, logits);
      reference::Values got = read_values(weights, DType::kF32, token * top_k, top_k);
      for (int64_t slot = 0; slot < top_k; ++slot) {
        if (ids[token * top_k + slot] != wanted.ids[slot]) got[slot] = 0;
      }
      sums += squared_error(got, wanted.weights);
    }
    return sums.relative();
  }

  const Problem& problem_;
  const Router& router_;
  const RunSettings& settings_;
  int64_t slots_;
  Arena arena_;
  Arena::Array logits_;
  Arena::Array ids_;
  Arena::Array weights_;
};

}  // namespace

std::unique_ptr<Workload> make_route_workload(const Case& point, const RunSettings& settings) {
  return std::make_unique<RouteWorkload>(point, settings);
}

}  // namespace blockscale
