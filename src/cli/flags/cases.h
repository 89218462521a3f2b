// From the flags that `bench` and `explain` share to the problems that they mean.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/case.h"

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
  InputQuant input_quant = InputQuant::kAsGiven;

  // cutlass_profiler's.
  std::string a, b, c, d;
  std::string runtime_a, runtime_b;  // The element types, where --A and --B leave them open.
  Words alpha, beta;
  Words problem_sizes;
  std::string problem_sizes_file;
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
