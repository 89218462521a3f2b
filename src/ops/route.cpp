#include "ops/route.h"

#include <algorithm>

#include "base/checked.h"
#include "base/limits.h"
#include "ops/launch.h"
#include "ops/operand.h"

namespace blockscale {
namespace {

void check_groups(const RouteArgs& args) {
  const Router& router = args.router;
  check_range(router.groups, 1, kMaxExperts, "groups");
  if (args.experts % router.groups != 0) {
    fail(Status::kInvalidArgument, "groups is {}, which does not divide the {} experts", router.groups, args.experts);
  }
  if (router.groups_kept < 1 || router.groups_kept > router.groups) {
    fail(Status::kInvalidArgument, "groups_kept is {}, but must be from 1 to the {} groups", router.groups_kept,
         router.groups);
  }
  if (const int64_t kept = args.experts / router.groups * router.groups_kept; args.top_k > kept) {
    fail(Status::kInvalidArgument, "top_k is {}, but the {} kept groups hold only {} experts", args.top_k,
         router.groups_kept, kept);
  }
}

void check_router(const RouteArgs& args) {
  const Router& router = args.router;
  if (!is_finite(router.scaling)) fail(Status::kInvalidArgument, "scaling is {}, but must be finite", router.scaling);
  if (std::ranges::count(kScoreFunctions, router.score) == 0) {
    fail(Status::kInvalidArgument, "score is {}, which is no score function", static_cast<int>(router.score));
  }
  if (std::ranges::count(kGroupScores, router.group_score) == 0) {
    fail(Status::kInvalidArgument, "group_score is {}, but must be 0 (the best two) or 1 (the best)",
         static_cast<int>(router.group_score));
  }
  check_groups(args);
}

}  // namespace

Router preset_router(RouterKind kind) {
  for (const RouterPreset& preset : kRouterPresets) {
    if (preset.kind == kind) return preset.router;
  }
  fail(Status::kInvalidArgument, "router is {}, which is no kind of router", static_cast<int>(kind));
}

RouteCall checked_routing(const RouteArgs& args) {
  check_range(args.tokens, 0, kMaxTokens, "tokens");
  check_range(args.experts, 1, kMaxExperts, "experts");
  check_range(args.top_k, 1, kMaxTopK, "top_k");
  if (args.top_k > args.experts) {
    fail(Status::kInvalidArgument, "top_k is {}, but there are only {} experts", args.top_k, args.experts);
  }
  check_float(args.logits_dtype, "logits_dtype");
  check_router(args);
  if (args.tokens == 0) return {};

  const Operand logits("logits", args.logits, dtype_bytes(args.logits_dtype), args.tokens, args.experts,
                       args.logits_stride);
  const Operand bias("choice_bias", args.choice_bias, sizeof(float), 1, args.choice_bias != nullptr ? args.experts : 0);
  const Operand ids("topk_ids", args.topk_ids, sizeof(int32_t), args.tokens, args.top_k);
  const Operand weights("topk_weights", args.topk_weights, sizeof(float), args.tokens, args.top_k);
  ids.check_apart_from({logits, bias, weights});
  weights.check_apart_from({logits, bias});
  return {.router = args.router,
          .logits = args.logits,
          .logits_dtype = args.logits_dtype,
          .logits_stride = logits.stride(),
          .choice_bias = args.choice_bias,
          .topk_ids = args.topk_ids,
          .topk_weights = args.topk_weights,
          .stream = args.stream};
}

void route(const Device& device, const RouteArgs& args, std::string_view forced_kernel) {
  const RouteCall call = checked_routing(args);
  if (args.tokens == 0) return;
  const Problem problem{
      .op = Op::kRoute, .dtype = args.logits_dtype, .m = args.tokens, .groups = args.experts, .top_k = args.top_k};
  select_and_launch(&Kernel::route, problem, device, call, forced_kernel);
}

}  // namespace blockscale
