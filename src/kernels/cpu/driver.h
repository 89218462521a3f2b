// The operations, written once over an instruction set's MultiplySlab, and the registry entry that binds the two.
#pragma once

#include "kernels/cpu/runs.h"
#include "kernels/kernel.h"

namespace blockscale::cpu {

int64_t gemm_workspace_bytes(const Problem& problem);
void run_gemm(MultiplySlab multiply, const Problem& problem, const GemmCall& call);

int64_t moe_workspace_bytes(const Problem& problem);
void run_moe(MultiplySlab multiply, const Problem& problem, const MoeCall& call);

// One core's rough rates, in weights per microsecond: decoding them, and multiplying them by one row.
struct CoreRates {
  double decode;
  double multiply;
};

inline double estimate_us(const CoreRates& rates, const Problem& problem, const Device& device) {
  const bool moe = problem.op == Op::kMoe;
  const int64_t rows = problem.m * (moe ? problem.slots_per_token() : 1);
  const auto weights = static_cast<double>(problem.n * problem.k * (moe ? 3 : 1));
  const auto decodes = static_cast<double>(max_runs(rows, problem.all_groups()));
  return weights * (decodes / rates.decode + static_cast<double>(rows) / rates.multiply) / device.cores;
}

template <MultiplySlab kMultiply, const CoreRates& kRates>
constexpr Kernel describe(std::string_view name, EnumSet<Feature> features) {
  using enum Format;
  return {
      .name = name,
      .needs = {.formats = {kNvfp4, kMxfp4, kMxfp8E4m3, kMxfp8E5m2},
                .dtypes = {DType::kBf16, DType::kF16, DType::kF32},
                .features = features},
      .packing = &kSlabPacking,
      .workspace_bytes =
          [](const Problem& problem, const Device&) {
            return problem.op == Op::kMoe ? moe_workspace_bytes(problem) : gemm_workspace_bytes(problem);
          },
      .estimate_us = [](const Problem& problem, const Device& device) { return estimate_us(kRates, problem, device); },
      .gemm =
          [](const Problem& problem, const Device&, const GemmCall& call) {
            run_gemm(kMultiply, problem, call);
            return 0;
          },
      .moe =
          [](const Problem& problem, const Device&, const MoeCall& call) {
            run_moe(kMultiply, problem, call);
            return 0;
          },
  };
}

}  // namespace blockscale::cpu
