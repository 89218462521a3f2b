// From the flags that `bench` and `explain` share to the problems that they mean.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/batch.h"
#include "cli/models.h"

namespace blockscale::cli {

// As typed. What is empty was not given.
struct ProblemFlags {
  using Words = std::vector<std::string>;

  Words operations;
  Words formats;
  Words m, n, k, groups;
  Words models, top_k, routing;
  Words passes;
  std::optional<DType> dtype;
  Activations activations = Activations::kAsGiven;

  // cutlass_profiler's.
  std::string a, b, c, d;
  Words alpha, beta;
  Words problem_sizes;
  std::string problem_sizes_file;
};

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
  float alpha = 1;
  float beta = 0;

  Model model;  // Of a layer or a router.
  Skew skew = Skew::kUniform;
  NormPass pass = NormPass::kTrain;

  // A GEMM's, one for each group.
  std::vector<ProductSize> products() const;
  // "nvfp4", "mxfp8*mxfp4", or empty for an operation that has none.
  std::string formats() const;
  // The type of what is multiplied, routed or quantized.
  std::string_view activations() const;
  // The operation, and what its cases share: "moe: bf16 activations, uniform routing".
  std::string heading() const;
  // What tells it from the others of its heading, but for the dimension `without`: 'm', 'n', 'k', or 0 for none.
  std::string label(char without = 'm') const;
};

struct FormatPair {
  Format a = Format::kNvfp4;
  Format b = Format::kNvfp4;

  bool operator==(const FormatPair&) const = default;
};

// What stands in for flags that are not given.
struct SweepDefaults {
  std::vector<int64_t> tokens;
  std::vector<std::string> models;
  std::vector<NormPass> passes;
  std::vector<FormatPair> formats;  // Those that kernel names ask for. Both operands are then block-scaled.
};

inline SweepDefaults one_case_defaults() {
  return {.tokens = {16}, .models = {"gpt-oss-20b"}, .passes = {NormPass::kEval}};
}

// Every combination, with m running fastest. What makes no sense is a UsageError.
std::vector<Case> cases_of(const ProblemFlags& flags, const SweepDefaults& defaults);

}  // namespace blockscale::cli
