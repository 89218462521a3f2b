// What a kernel is asked to do. ops/ has checked everything here: sizes are not zero, and strides are explicit.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/enum_set.h"
#include "formats/input_quant.h"
#include "formats/layer.h"
#include "formats/recipe.h"
#include "kernels/linear_combination.h"
#include "kernels/packing.h"

namespace blockscale {

enum class Op : uint8_t {
  kGemm,
  kGroupedGemm,
  kMoe,
  kRoute,
  kQuantize,
  kDequantize,
  kMatmul,
  kNorm,
  kPlainNorm,
  kNormBackward,
  kGemmBackward,
  kMoeBackward,
  kGather,
  kCombine,
  kActivation
};

// What a matmul's group sizes cut: the rows of the output, or its sums.
enum class Split : uint8_t { kNone, kRows, kSums };

constexpr bool has_packed_weights(Op op) { return op == Op::kGemm || op == Op::kGroupedGemm || op == Op::kMoe; }

// Everything that selection and the workspace's size may depend on.
struct Problem {
  Op op = Op::kGemm;
  Format format = Format::kNvfp4;
  DType dtype = DType::kBf16;  // The type of the activations, the logits, or whatever is not quantized.
  int64_t m = 0;               // Rows, or tokens.
  int64_t n = 0;               // MoE: the intermediate width.
  int64_t k = 0;               // MoE: the hidden width.
  int64_t groups = 1;          // MoE: the routed experts.
  int64_t top_k = 0;
  // A wide shared expert is cut into this many of the routed width. They follow the routed ones in the packed
  // weights, and every token uses each. A layer may have nothing else, so that `groups` and `top_k` are 0.
  int64_t shared_experts = 0;
  bool has_bias = false;
  InputQuant input_quant = InputQuant::kAsGiven;
  Recipe recipe = Recipe::kMxRceil;                         // Only a norm has one.
  EnumSet<Format> a_formats;                                // The formats of A in a matmul's products; `format` is B's.
  ActivationFunction function = ActivationFunction::kSilu;  // These two describe a layer's experts.
  bool gated = true;
  Split split = Split::kNone;  // These two describe a matmul.
  bool may_fold = false;
  StaticScales static_scales;

  constexpr int64_t all_groups() const { return groups + shared_experts; }
  constexpr int64_t slots_per_token() const { return top_k + shared_experts; }
  // How many matrices of n x k weights make one group.
  constexpr int64_t expert_matrices() const { return op == Op::kMoe ? matrices_per_expert(gated) : 1; }
  constexpr GroupShape gemm_shape() const { return {format, dtype, n, k, has_bias, false}; }
  constexpr GroupShape gate_up_shape() const { return {format, dtype, gated ? 2 * n : n, k, has_bias, gated}; }
  constexpr GroupShape down_shape() const { return {format, dtype, k, n, has_bias, false}; }

  bool operator==(const Problem&) const = default;
};

// Strides are in elements. The workspace is aligned to 256 bytes, and holds anything.
struct GemmCall {
  const void* input = nullptr;
  int64_t input_stride = 0;
  void* output = nullptr;
  int64_t output_stride = 0;
  const int32_t* group_sizes = nullptr;  // Null if dense. Unchecked: see blockscale_gemm_args.
  const std::byte* weights = nullptr;
  std::byte* workspace = nullptr;
  void* stream = nullptr;
  LinearCombination linear;
  bool has_odd_rows = false;  // The weights are in the twin of the kernel's packing.
};

// m tokens, `groups` experts.
struct RouteCall {
  Router router;
  const void* logits = nullptr;
  DType logits_dtype = DType::kF32;
  int64_t logits_stride = 0;
  const float* choice_bias = nullptr;
  int32_t* topk_ids = nullptr;
  float* topk_weights = nullptr;
  void* stream = nullptr;
};

struct MoeCall {
  const void* input = nullptr;
  int64_t input_stride = 0;
  void* output = nullptr;
  int64_t output_stride = 0;
  const void* topk_ids = nullptr;  // Unchecked: an id outside [0, groups) adds nothing.
  DType ids_dtype = DType::kI32;
  const float* topk_weights = nullptr;
  const float* shared_weights = nullptr;  // One for each token. Null means 1.
  RouteCall route;                        // If it has logits, the kernel routes, and writes the ids and weights.
  bool adds_to_output = false;
  KernelActivation activation;
  const std::byte* gate_up = nullptr;
  const std::byte* down = nullptr;
  bool has_odd_rows = false;
  std::byte* workspace = nullptr;
  void* stream = nullptr;
};

// The matrix is [m, k]. It may be empty if compute_global_scale is set, since the global scale must still be written.
struct QuantizeCall {
  const void* input = nullptr;
  int64_t input_stride = 0;
  OutputMatrix output;  // Its global scale is in the recipe's own sense.
  Recipe recipe = Recipe::kMxFloor;
  bool compute_global_scale = false;
  void* stream = nullptr;
};

struct DequantizeCall {
  InputMatrix input;
  void* output = nullptr;
  int64_t output_stride = 0;
  void* stream = nullptr;
};

}  // namespace blockscale
