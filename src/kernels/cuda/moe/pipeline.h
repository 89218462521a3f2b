// GEMM and the MoE layer around a back end's products: the workspace, the planning before and the sum after.
#pragma once

#include "kernels/cuda/moe/work.h"
#include "kernels/kernel.h"

namespace blockscale::cuda {

// What a back end gives the pipeline: one kernel for products with packed weights.
struct GemmBackend {
  const Packing* packing;
  int32_t max_tile_slots;
  // Launches the work's products as chained kernels, which let the next one start only after their own wait.
  LaunchCode (*launch)(const GemmChain&, const Problem&, const Device&, void* stream);
  LaunchCode (*prepare)();
  bool takes_codes = false;  // Otherwise it gets quantized activations as the 16-bit values they stand for.
  // What a dense GEMM needs for itself, and never less for more rows. Null means nothing.
  int64_t (*scratch_bytes)(const Problem&) = nullptr;
  bool makes_block_codes = false;  // Its epilogue takes OutputKind::kBlockCodes after a sigmoid gate.

  const Packing& packing_for(bool has_odd_rows) const { return has_odd_rows ? *packing->with_odd_rows : *packing; }
};

// What any back end that multiplies 16-bit values can take, if it launches one product at a time.
inline constexpr EnumSet<InputQuant> kAsGivenOrRounded{InputQuant::kAsGiven, InputQuant::kNvfp4,
                                                       InputQuant::kMxfp4,   InputQuant::kMxfp8,
                                                       InputQuant::kFp8,     InputQuant::kNvfp4Static};

// A rough cost model, for kernels that have not been timed on their GPU.
struct TaskModel {
  int rows;                // A task takes this many rows of the weights,
  int slots;               // and at most this many slots.
  int least_slots;         // It pays for this many slots, however few it has.
  double slot_cost = 1;    // The time of its MMAs, relative to 16-bit mma.sync.
  double weight_cost = 1;  // The time to read and decode its weights, relative to the portable kernels'.
  int busy_ctas = 1;       // An SM needs this many tasks at once to run at its full rate.
  int cluster_ctas = 1;    // This many take adjacent rows of the weights, whether they exist or not.
  bool makes_block_codes = false;
};

WorkCounts count_work(const TaskModel& task, const Problem& problem, const Device& device);

// For a kernel that serves only dense GEMMs.
inline const char* refuse_groups(const Problem& problem, const Device& /*device*/) {
  return problem.op == Op::kGemm ? nullptr : "takes no groups";
}

// Strides are in elements.
GemmParams product_of(const Packing& packing, const GroupShape& shape, const std::byte* weights, const void* input,
                      int64_t input_stride, void* output, int64_t output_stride);

// Runs the products, and before each of them quantizes its input, at the start of the workspace.
LaunchCode multiply(const GemmBackend& backend, const GemmChain& work, const Problem& problem, const Device& device,
                    std::byte* workspace, void* stream);

int64_t workspace_bytes(const GemmBackend& backend, const Problem& problem);
LaunchCode prepare(const GemmBackend& backend, const Problem& problem);
LaunchCode run_gemm(const GemmBackend& backend, const Problem& problem, const Device& device, const GemmCall& call);
LaunchCode run_moe(const GemmBackend& backend, const Problem& problem, const Device& device, const MoeCall& call);

// Completes a back end's registry entry. `kernel` has its name, needs and estimate, and whatever else is its own.
template <const GemmBackend& kBackend, bool kRunsLayers = true>
constexpr Kernel describe(Kernel kernel) {
  kernel.needs.alignment_bytes = 16;
  kernel.packing = kBackend.packing;
  kernel.takes_patches = true;
  kernel.workspace_bytes = [](const Problem& problem, const Device&) { return workspace_bytes(kBackend, problem); };
  kernel.prepare = [](const Problem& problem) { return prepare(kBackend, problem); };
  kernel.gemm = [](const Problem& problem, const Device& device, const GemmCall& call) {
    return run_gemm(kBackend, problem, device, call);
  };
  if constexpr (kRunsLayers) {
    kernel.needs.functions = kEveryFunction;
    kernel.products = &kBackend;
    kernel.moe = [](const Problem& problem, const Device& device, const MoeCall& call) {
      return run_moe(kBackend, problem, device, call);
    };
  }
  return kernel;
}

}  // namespace blockscale::cuda
