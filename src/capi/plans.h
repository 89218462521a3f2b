// What the C API's handles hold.
#pragma once

#include <variant>

#include "capi/boundary.h"
#include "kernels/registry.h"
#include "ops/gemm.h"
#include "ops/moe.h"

struct blockscale_plan {
  std::variant<blockscale::GemmPlan, blockscale::MoePlan> of;
};

struct blockscale_weights {
  blockscale::PackedWeights packed;
};

namespace blockscale::capi {

inline const Plan& any_plan(const blockscale_plan* plan) {
  return std::visit([](const Plan& base) -> const Plan& { return base; }, required(plan, "plan").of);
}

template <class Kind>
const Kind& plan_as(const blockscale_plan* plan, std::string_view maker) {
  const Kind* typed = std::get_if<Kind>(&required(plan, "plan").of);
  if (typed == nullptr) {
    fail(Status::kInvalidArgument, "plan is for {}, but this call needs one from {}",
         name_of(any_plan(plan).problem().op), maker);
  }
  return *typed;
}

inline const GemmPlan& gemm_plan(const blockscale_plan* plan) {
  return plan_as<GemmPlan>(plan, "blockscale_gemm_plan");
}
inline const MoePlan& moe_plan(const blockscale_plan* plan) { return plan_as<MoePlan>(plan, "blockscale_moe_plan"); }

inline DType ids_dtype_of(blockscale_dtype given) { return given != 0 ? static_cast<DType>(given) : DType::kI32; }

}  // namespace blockscale::capi
