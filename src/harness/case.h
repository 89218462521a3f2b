// One problem that the harness can seed, run, check and time.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "harness/batch.h"
#include "harness/presets.h"

namespace blockscale {

enum class Operation : uint8_t {
  kGemm,
  kGroupedGemm,
  kBlockScaledGemm,
  kMoe,
  kRoute,
  kQuantize,
  kDequantize,
  kRmsNorm
};

enum class NormPass : uint8_t { kTrain, kEval, kBackward };

inline constexpr std::array kOperations{Operation::kGemm,       Operation::kGroupedGemm, Operation::kBlockScaledGemm,
                                        Operation::kMoe,        Operation::kRoute,       Operation::kQuantize,
                                        Operation::kDequantize, Operation::kRmsNorm};

inline constexpr std::array kNormPasses{NormPass::kTrain, NormPass::kEval, NormPass::kBackward};

std::string_view name_of(Operation operation);
std::string_view name_of(NormPass pass);
bool is_gemm(Operation operation);

struct ProductSize {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;

  bool operator==(const ProductSize&) const = default;
};

// One point of a sweep.
struct Case {
  Operation operation = Operation::kGemm;
  Problem problem;   // What selection sees.
  ProductSize size;  // As the flags give it, so m is one group's. The largest, if the products differ.

  int64_t groups = 1;                     // Of a GEMM.
  std::vector<ProductSize> ragged_sizes;  // Each product's, if they differ.
  std::optional<Format> a_format;         // If both operands are block-scaled.
  bool a_columnwise = false;              // These two say that such an operand is stored as its transpose.
  bool b_columnwise = false;
  float alpha = 1;
  float beta = 0;

  Preset model;  // Of a layer or a router.
  Skew skew = Skew::kUniform;
  NormPass pass = NormPass::kTrain;

  // Sets `problem` from the other fields and from its own format, type and input_quant. Fails if they are out of range.
  void derive_problem();

  // A GEMM's sizes, one for each group.
  std::vector<ProductSize> products() const;
  // "nvfp4", "mxfp8*mxfp4", or empty for an operation that has none.
  std::string formats() const;
  // The type of what is multiplied, routed or quantized.
  std::string_view input_type() const;
  // The operation, and what its cases share: "moe: bf16 activations, uniform routing".
  std::string heading() const;
  // What tells it from the others of its heading, but for the dimension `without`: 'm', 'n', 'k', or 0 for none.
  std::string label(char without = 'm') const;

  bool operator==(const Case&) const = default;
};

// The name of a layer whose shape comes from no preset.
inline constexpr std::string_view kCustomName = "custom";

}  // namespace blockscale
