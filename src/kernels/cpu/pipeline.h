// The operations, written once over an instruction set's Routines.
#pragma once

#include "kernels/cpu/runs.h"
#include "kernels/kernel.h"

namespace blockscale::cpu {

int64_t gemm_workspace_bytes(int64_t chunk_bytes, const Problem& problem);
void run_gemm(const Routines& routines, const Problem& problem, const GemmCall& call);

int64_t moe_workspace_bytes(int64_t chunk_bytes, const Problem& problem);
void run_moe(const Routines& routines, const Problem& problem, const MoeCall& call);

int64_t matmul_workspace_bytes(const Problem& problem);
// The routines stage FP32.
void run_matmul(const Routines& routines, const Problem& problem, const MatmulCall& call);

// One core's rough rates, in weights per microsecond: decoding them, and multiplying them by one row.
struct CoreRates {
  double decode;
  double multiply;
};

inline double estimate_us(const CoreRates& rates, const Problem& problem, const Device& device) {
  const bool moe = problem.op == Op::kMoe;
  const int64_t rows = problem.m * (moe ? problem.slots_per_token() : 1);
  const auto weights = static_cast<double>(problem.n * problem.k * problem.expert_matrices());
  const auto decodes = static_cast<double>(max_runs(rows, problem.all_groups()));
  return weights * (decodes / rates.decode + static_cast<double>(rows) / rates.multiply) / device.cores;
}

}  // namespace blockscale::cpu
