#include "harness/case.h"

#include <fmt/ranges.h>

#include "base/checked.h"
#include "base/limits.h"
#include "ops/gemm.h"
#include "ops/matmul.h"

namespace blockscale {
namespace {

using enum Operation;

// A group runs on the kernel that is chosen for its first product.
Problem scaled_problem(const Case& point) {
  check_range(point.groups, 1, kMaxExperts, "the number of products");
  const std::span sizes = point.ragged_sizes.empty() ? std::span(&point.size, 1) : std::span(point.ragged_sizes);
  for (const ProductSize& size : sizes) {
    for (const Format format : {*point.a_format, point.problem.format}) {
      check_format(format, "the format");
      check_blocked_length(size.k, format, "k");
    }
  }
  const auto [m, n, k] = sizes.front();
  return problem_of(MatmulOperands{.a = {.format = *point.a_format, .rows = m, .cols = k},
                                   .b = {.format = point.problem.format, .rows = n, .cols = k}},
                    point.problem.dtype);
}

Problem packed_problem(const Case& point) {
  const int64_t groups = point.groups;
  Problem problem = problem_of(GemmDesc{.format = point.problem.format,
                                        .dtype = point.problem.dtype,
                                        .n = point.size.n,
                                        .k = point.size.k,
                                        .groups = point.operation == kGroupedGemm || groups > 1 ? groups : 0,
                                        .input_quant = point.problem.input_quant});
  problem.m = groups * point.size.m;
  check_range(problem.m, 1, kMaxTokens, "m times groups");
  return problem;
}

// The model's name, and whatever the flags changed.
std::vector<std::string> model_words(const Case& point, char without) {
  const Preset& model = point.model;
  const bool custom = model.name == kCustomName;
  const Preset original = custom ? Preset{} : find_preset(model.name);
  std::vector<std::string> words;
  if (!custom) words.emplace_back(model.name);
  if (point.operation == kMoe && (custom || model.desc.format != original.desc.format))
    words.push_back(point.formats());
  const auto add_changed = [&](std::string_view name, int64_t MoeShape::* size) {
    if (model.desc.shape.*size != original.desc.shape.*size)
      words.push_back(fmt::format("{}={}", name, model.desc.shape.*size));
  };
  add_changed("experts", &MoeShape::experts);
  add_changed("top-k", &MoeShape::top_k);
  if (without != 'm') words.push_back(fmt::format("m={}", point.size.m));
  if (point.operation != kMoe) return words;
  if (without != 'n') add_changed("n", &MoeShape::intermediate);
  if (without != 'k') add_changed("k", &MoeShape::hidden);
  return words;
}

}  // namespace

std::string_view name_of(Operation operation) {
  switch (operation) {
    case kGemm: return "gemm";
    case kGroupedGemm: return "grouped_gemm";
    case kBlockScaledGemm: return "block_scaled_gemm";
    case kMoe: return "moe";
    case kRoute: return "route";
    case kQuantize: return "quantize";
    case kDequantize: return "dequantize";
    case kRmsNorm: return "rmsnorm";
  }
  return "unknown";
}

std::string_view name_of(NormPass pass) {
  if (pass == NormPass::kBackward) return "backward";
  return pass == NormPass::kTrain ? "train" : "eval";
}

bool is_gemm(Operation operation) {
  return operation == kGemm || operation == kGroupedGemm || operation == kBlockScaledGemm;
}

std::vector<ProductSize> Case::products() const {
  return ragged_sizes.empty() ? std::vector(groups, size) : ragged_sizes;
}

std::string Case::formats() const {
  if (problem.op == Op::kRoute || problem.op == Op::kNormBackward) return {};
  if (!a_format) return std::string(name_of(problem.format));
  return fmt::format("{}*{}", name_of(*a_format), name_of(problem.format));
}

std::string_view Case::input_type() const {
  return a_format ? name_of(*a_format) : name_of(problem.dtype, problem.input_quant);
}

std::string Case::heading() const {
  if (a_format || operation == kDequantize)
    return fmt::format("{}: {} output", name_of(operation), name_of(problem.dtype));
  const std::string routing = operation == kMoe ? fmt::format(", {} routing", name_of(skew)) : "";
  return fmt::format("{}: {} {}{}", name_of(operation), input_type(), operation == kRoute ? "logits" : "activations",
                     routing);
}

std::string Case::label(char without) const {
  if (operation == kMoe || operation == kRoute) return fmt::format("{}", fmt::join(model_words(*this, without), " "));
  std::vector<std::string> words;
  if (operation == kRmsNorm) words.emplace_back(name_of(pass));
  if (!formats().empty()) words.push_back(formats());
  if (groups > 1) words.push_back(fmt::format("groups={}", groups));
  for (const auto& [name, value] : {std::pair{'m', size.m}, {'n', size.n}, {'k', size.k}}) {
    if (name != without && value > 0)
      words.push_back(fmt::format("{}{}{}", name, ragged_sizes.empty() ? "=" : "<=", value));
  }
  if (alpha != 1) words.push_back(fmt::format("alpha={}", alpha));
  if (beta != 0) words.push_back(fmt::format("beta={}", beta));
  return fmt::format("{}", fmt::join(words, " "));
}

void Case::derive_problem() {
  if (is_gemm(operation)) {
    problem = a_format ? scaled_problem(*this) : packed_problem(*this);
  } else if (operation == kMoe) {
    problem = model.problem(problem.dtype, size.m, problem.input_quant);
    size = {size.m, problem.n, problem.k};
  } else if (operation == kRoute) {
    problem = {.op = Op::kRoute,
               .dtype = problem.dtype,
               .m = size.m,
               .groups = model.desc.shape.experts,
               .top_k = model.desc.shape.top_k};
    size = {size.m};
  } else {
    check_format(problem.format, "the format");
    check_blocked_length(size.k, problem.format, "k");
    problem = {.op = operation == kQuantize ? Op::kQuantize : Op::kDequantize,
               .format = problem.format,
               .dtype = problem.dtype,
               .m = size.m,
               .k = size.k};
    if (operation != kRmsNorm) return;
    problem.op = pass == NormPass::kBackward ? Op::kNormBackward : Op::kNorm;
    problem.recipe = usual_recipe(problem.format);
  }
}

}  // namespace blockscale
