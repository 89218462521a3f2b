#include "cli/cases.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/checked.h"
#include "base/limits.h"
#include "cli/cutlass_syntax.h"
#include "cli/flag_values.h"
#include "cli/usage.h"
#include "ops/gemm.h"
#include "ops/matmul.h"

namespace blockscale::cli {
namespace {

using enum Operation;

constexpr EnumSet<Operation> kGemms{kGemm, kGroupedGemm, kBlockScaledGemm};

constexpr int64_t kDefaultSize = 1024;
constexpr int64_t kDefaultGroups = 8;
constexpr Model kCustomModel{.name = "custom", .shape = {kDefaultGroups, 2, kDefaultSize, kDefaultSize}};

// Neither case nor underscores matter, so that cutlass_profiler's "blockScaledGemm" is known.
std::string folded(std::string_view name) {
  std::string letters;
  for (const char letter : name) {
    if (letter != '_' && letter != '-') letters += static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  }
  return letters;
}

// The one of `choices` that has this name_of.
template <class Choices>
auto choice_named(std::string_view flag, std::string_view word, const Choices& choices) {
  std::vector<std::string_view> names;
  for (const auto choice : choices) {
    if (folded(name_of(choice)) == folded(word)) return choice;
    names.push_back(name_of(choice));
  }
  misuse("{}: {} is not one of {}", flag, word, fmt::join(names, ", "));
}

template <class Choices>
auto choices_named(std::string_view flag, const ProblemFlags::Words& words, const Choices& choices) {
  std::vector<typename Choices::value_type> chosen;
  for (const std::string& word : words) chosen.push_back(choice_named(flag, word, choices));
  return chosen;
}

// A flag that changes nothing would pass off one problem's time as another's.
void refuse_idle_flags(const ProblemFlags& flags, std::span<const Operation> operations) {
  const auto check = [&](std::string_view flag, bool given, EnumSet<Operation> takers) {
    if (!given || std::ranges::any_of(operations, [&](Operation one) { return takers.contains(one); })) return;
    std::vector<std::string_view> names;
    takers.for_each([&](Operation taker) { names.push_back(name_of(taker)); });
    misuse("{} is not for {}, but for {}", flag, fmt::join(flags.operations, " or "), fmt::join(names, ", "));
  };
  const EnumSet<Operation> with_matrix{kGemm, kGroupedGemm, kBlockScaledGemm, kMoe, kQuantize, kDequantize, kRmsNorm};
  check("--format", !flags.formats.empty(), with_matrix);
  check("--k", !flags.k.empty(), with_matrix);
  check("--n", !flags.n.empty(), {kGemm, kGroupedGemm, kBlockScaledGemm, kMoe});
  check("--groups", !flags.groups.empty(), {kGemm, kGroupedGemm, kBlockScaledGemm, kMoe, kRoute});
  check("--model", !flags.models.empty(), {kMoe, kRoute});
  check("--top-k", !flags.top_k.empty(), {kMoe, kRoute});
  check("--routing", !flags.routing.empty(), {kMoe});
  check("--pass", !flags.passes.empty(), {kRmsNorm});
  check("--activations", flags.activations != Activations::kAsGiven, {kGemm, kGroupedGemm, kMoe});
  check("a tensor's type", !(flags.a + flags.b + flags.c + flags.d).empty(), kGemms);
  check("--alpha", !flags.alpha.empty(), kGemms);
  check("--beta", !flags.beta.empty(), kGemms);
  check("--problem-sizes", !flags.problem_sizes.empty() || !flags.problem_sizes_file.empty(), kGemms);
}

// The cases of one operation. Each call of vary() multiplies them, with its own values running fastest.
class Expansion {
 public:
  Expansion(const ProblemFlags& flags, const SweepDefaults& defaults, Operation operation)
      : flags_(flags),
        defaults_(defaults),
        a_(read_tensor_type("--A", flags.a, "row")),
        b_(read_tensor_type("--B", flags.b, "column")),
        cases_{{.operation = operation, .problem = {.dtype = plain_type()}}} {
    if (kGemms.contains(operation)) {
      expand_gemm(operation);
    } else if (operation == kMoe || operation == kRoute) {
      expand_layer(operation);
    } else {
      expand_matrix(operation);
    }
  }

  const std::vector<Case>& cases() const { return cases_; }

 private:
  // No values leave the cases as they are.
  template <class Values, class Set>
  void vary(const Values& values, const Set& set) {
    if (values.empty()) return;
    if (std::ssize(cases_) * std::ssize(values) > kMaxCases)
      misuse("the sweep is past the limit of {} cases", kMaxCases);
    std::vector<Case> varied;
    for (const Case& point : cases_) {
      for (const auto& value : values) set(varied.emplace_back(point), value);
    }
    cases_ = std::move(varied);
  }

  void vary_size(std::string_view flag, const ProblemFlags::Words& words, int64_t ProductSize::* dimension,
                 const std::vector<int64_t>& otherwise) {
    const int64_t highest = dimension == &ProductSize::m ? kMaxTokens : kMaxDimension;
    vary(words.empty() ? otherwise : read_integers(flag, words, 1, highest),
         [&](Case& point, int64_t value) { point.size.*dimension = value; });
  }

  std::vector<int64_t> groups() const { return read_integers("--groups", flags_.groups, 1, kMaxExperts); }
  std::vector<Format> formats() const { return choices_named("--format", flags_.formats, kFormats); }

  // The type of all that is not block-scaled.
  DType plain_type() const {
    const TensorType c = read_tensor_type("--C", flags_.c, "row");
    const TensorType d = read_tensor_type("--D", flags_.d, "row");
    if (b_.dtype) misuse("--B={}: B is always block-scaled: fe2m1, fe4m3 or fe5m2", flags_.b);
    if (c.format || d.format) misuse("--C and --D must be bf16, f16 or f32");
    std::optional<DType> dtype;
    for (const std::optional<DType> named : {flags_.dtype, a_.dtype, c.dtype, d.dtype}) {
      if (named && dtype && named != dtype) {
        misuse("--dtype, --C, --D and a plain --A are one type, but both {} and {} were given", name_of(*dtype),
               name_of(*named));
      }
      if (named) dtype = named;
    }
    return dtype.value_or(DType::kBf16);
  }

  std::vector<FormatPair> format_pairs() const {
    std::vector<FormatPair> pairs;
    for (const Format format : formats()) pairs.push_back({format, format});
    if (pairs.empty()) pairs = defaults_.formats;
    if (pairs.empty()) {
      const bool has_fp8 = !is_fp4(a_.format.value_or(Format::kNvfp4)) || !is_fp4(b_.format.value_or(Format::kNvfp4));
      const Format format = b_.format.value_or(a_.format.value_or(Format::kNvfp4));
      pairs.push_back(has_fp8 && is_fp4(format) ? FormatPair{Format::kMxfp4, Format::kMxfp4}
                                                : FormatPair{format, format});
    }
    // An element type does not say which FP4 is meant, and only MXFP4 goes with FP8.
    const auto with_element = [](Format format, std::optional<Format> element) {
      if (!element || (is_fp4(*element) && is_fp4(format))) return format;
      return is_fp4(*element) ? Format::kMxfp4 : *element;
    };
    for (FormatPair& pair : pairs) pair = {with_element(pair.a, a_.format), with_element(pair.b, b_.format)};
    return pairs;
  }

  std::vector<std::vector<ProductSize>> listed_sizes() const {
    std::vector<std::vector<ProductSize>> lists;
    for (const std::string& word : flags_.problem_sizes) lists.push_back(read_problem_sizes("--problem-sizes", word));
    if (flags_.problem_sizes_file.empty()) return lists;
    std::vector<ProductSize>& sizes = lists.emplace_back();
    for (const std::string& line : read_lines(flags_.problem_sizes_file)) {
      for (const ProductSize& size : read_problem_sizes("--problem-sizes-file", line)) sizes.push_back(size);
    }
    return lists;
  }

  void expand_gemm(Operation operation) {
    const std::vector<std::vector<ProductSize>> lists = listed_sizes();
    // Packed weights have no alpha or beta, and one N and K for all groups.
    const bool both_scaled = operation == kBlockScaledGemm || a_.format || !defaults_.formats.empty() ||
                             !flags_.alpha.empty() || !flags_.beta.empty() || !lists.empty();
    if (both_scaled && (a_.dtype || flags_.activations != Activations::kAsGiven)) {
      misuse("block_scaled_gemm, --alpha, --beta and --problem-sizes have a block-scaled A: fe2m1, fe4m3 or fe5m2");
    }
    vary(format_pairs(), [&](Case& point, const FormatPair& pair) {
      point.problem.format = pair.b;
      if (both_scaled) point.a_format = pair.a;
    });
    vary(read_floats("--alpha", flags_.alpha), [](Case& point, float alpha) { point.alpha = alpha; });
    vary(read_floats("--beta", flags_.beta), [](Case& point, float beta) { point.beta = beta; });

    if (lists.empty()) {
      const std::vector<int64_t> usual{operation == kGroupedGemm ? kDefaultGroups : 1};
      vary(flags_.groups.empty() ? usual : groups(), [](Case& point, int64_t count) { point.groups = count; });
      vary_size("--k", flags_.k, &ProductSize::k, {kDefaultSize});
      vary_size("--n", flags_.n, &ProductSize::n, {kDefaultSize});
      vary_size("--m", flags_.m, &ProductSize::m, {kDefaultSize});
    } else if (flags_.m.empty() && flags_.n.empty() && flags_.k.empty() && flags_.groups.empty()) {
      vary(lists, list_products);
    } else {
      misuse("--problem-sizes takes the place of --m, --n, --k and --groups; give one or the other");
    }
    for (Case& point : cases_) point.problem = both_scaled ? scaled_problem(point) : packed_problem(point);
  }

  static void list_products(Case& point, const std::vector<ProductSize>& sizes) {
    point.groups = std::ssize(sizes);
    for (const ProductSize& size : sizes) {
      point.size = {std::max(point.size.m, size.m), std::max(point.size.n, size.n), std::max(point.size.k, size.k)};
    }
    if (std::ranges::count(sizes, point.size) != std::ssize(sizes)) point.ragged_sizes = sizes;
    if (std::ranges::none_of(sizes, [](const ProductSize& size) { return size.m > 0 && size.n > 0; })) {
      misuse("--problem-sizes holds only empty products");
    }
  }

  // A group runs on the kernel that is chosen for its first product.
  static Problem scaled_problem(const Case& point) {
    check_range(point.groups, 1, kMaxExperts, "the number of products");
    const std::span sizes = point.ragged_sizes.empty() ? std::span(&point.size, 1) : std::span(point.ragged_sizes);
    for (const ProductSize& size : sizes) {
      for (const Format format : {*point.a_format, point.problem.format}) check_blocked_length(size.k, format, "k");
    }
    const auto [m, n, k] = sizes.front();
    return matmul_problem({.a = {.format = *point.a_format, .rows = m, .cols = k},
                           .b = {.format = point.problem.format, .rows = n, .cols = k}},
                          point.problem.dtype);
  }

  Problem packed_problem(const Case& point) const {
    const int64_t groups = point.groups;
    Problem problem = problem_of(GemmDesc{.format = point.problem.format,
                                          .dtype = point.problem.dtype,
                                          .n = point.size.n,
                                          .k = point.size.k,
                                          .groups = point.operation == kGroupedGemm || groups > 1 ? groups : 0,
                                          .activations = flags_.activations});
    problem.m = groups * point.size.m;
    check_range(problem.m, 1, kMaxTokens, "m times groups");
    return problem;
  }

  void expand_layer(Operation operation) {
    const bool shaped = !flags_.n.empty() || !flags_.k.empty() || !flags_.groups.empty() || !flags_.top_k.empty();
    cases_.front().model = kCustomModel;
    vary(flags_.models.empty() && !shaped ? defaults_.models : flags_.models, [](Case& point, const std::string& name) {
      if (std::ranges::count(model_names(), name) == 0) {
        misuse("--model: {} is not one of {}", name, fmt::join(model_names(), ", "));
      }
      point.model = find_model(name);
    });
    vary(groups(), [](Case& point, int64_t experts) { point.model.shape.experts = experts; });
    vary(read_integers("--top-k", flags_.top_k, 1, kMaxTopK),
         [](Case& point, int64_t top_k) { point.model.shape.top_k = top_k; });
    if (operation == kMoe) {
      vary(formats(), [](Case& point, Format format) { point.model.format = format; });
      vary(read_integers("--k", flags_.k, 1, kMaxDimension),
           [](Case& point, int64_t hidden) { point.model.shape.hidden = hidden; });
      vary(read_integers("--n", flags_.n, 1, kMaxDimension),
           [](Case& point, int64_t intermediate) { point.model.shape.intermediate = intermediate; });
      vary(choices_named("--routing", flags_.routing, kSkews), [](Case& point, Skew skew) { point.skew = skew; });
    }
    vary_size("--tokens", flags_.m, &ProductSize::m, defaults_.tokens);

    for (Case& point : cases_) {
      const MoeShape& shape = point.model.shape;
      const DType dtype = point.problem.dtype;
      if (shape.top_k > shape.experts) misuse("top-k is {}, but there are only {} experts", shape.top_k, shape.experts);
      point.problem =
          operation == kMoe
              ? point.model.problem(dtype, point.size.m, flags_.activations)
              : Problem{
                    .op = Op::kRoute, .dtype = dtype, .m = point.size.m, .groups = shape.experts, .top_k = shape.top_k};
      point.size = {point.size.m, point.problem.n, point.problem.k};
    }
  }

  void expand_matrix(Operation operation) {
    Problem& first = cases_.front().problem;
    first.op = operation == kQuantize ? Op::kQuantize : Op::kDequantize;
    if (operation == kRmsNorm) first.format = Format::kMxfp8E4m3;
    vary(formats(), [](Case& point, Format format) { point.problem.format = format; });
    if (operation == kRmsNorm) vary_passes();
    vary_size("--k", flags_.k, &ProductSize::k, {kDefaultSize});
    vary_size("--m", flags_.m, &ProductSize::m, {kDefaultSize});
    for (Case& point : cases_) {
      check_blocked_length(point.size.k, point.problem.format, "k");
      point.problem.m = point.size.m;
      point.problem.k = point.size.k;
    }
  }

  void vary_passes() {
    const Format first_format = cases_.front().problem.format;
    vary(flags_.passes.empty() ? defaults_.passes : choices_named("--pass", flags_.passes, kNormPasses),
         [](Case& point, NormPass pass) {
           point.pass = pass;
           point.problem.op = pass == NormPass::kBackward ? Op::kNormBackward : Op::kNorm;
           point.problem.recipe = usual_recipe(point.problem.format);
         });
    std::erase_if(cases_, [&](const Case& point) {
      if (point.pass == NormPass::kBackward) return point.problem.format != first_format;  // It has no format.
      const bool impossible = point.pass == NormPass::kTrain && is_fp4(point.problem.format);
      if (impossible && !flags_.passes.empty()) {
        misuse("--pass=train also quantizes down columns, which takes mxfp8, not {}", point.formats());
      }
      return impossible;
    });
  }

  const ProblemFlags& flags_;
  const SweepDefaults& defaults_;
  TensorType a_;
  TensorType b_;
  std::vector<Case> cases_;
};

// The model's name, and whatever the flags changed.
std::vector<std::string> model_words(const Case& point, char without) {
  const Model& model = point.model;
  const bool custom = model.name == kCustomModel.name;
  const Model original = custom ? Model{} : find_model(model.name);
  std::vector<std::string> words;
  if (!custom) words.emplace_back(model.name);
  if (point.operation == kMoe && (custom || model.format != original.format)) words.push_back(point.formats());
  const auto add_changed = [&](std::string_view name, int64_t MoeShape::* size) {
    if (model.shape.*size != original.shape.*size) words.push_back(fmt::format("{}={}", name, model.shape.*size));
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

bool is_gemm(Operation operation) { return kGemms.contains(operation); }

std::vector<ProductSize> Case::products() const {
  return ragged_sizes.empty() ? std::vector(groups, size) : ragged_sizes;
}

std::string Case::formats() const {
  if (problem.op == Op::kRoute || problem.op == Op::kNormBackward) return {};
  if (!a_format) return std::string(name_of(problem.format));
  return fmt::format("{}*{}", name_of(*a_format), name_of(problem.format));
}

std::string_view Case::activations() const {
  return a_format ? name_of(*a_format) : name_of(problem.dtype, problem.activations);
}

std::string Case::heading() const {
  if (a_format || operation == kDequantize)
    return fmt::format("{}: {} output", name_of(operation), name_of(problem.dtype));
  const std::string routing = operation == kMoe ? fmt::format(", {} routing", name_of(skew)) : "";
  return fmt::format("{}: {} {}{}", name_of(operation), activations(), operation == kRoute ? "logits" : "activations",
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

std::vector<Case> cases_of(const ProblemFlags& flags, const SweepDefaults& defaults) {
  const std::vector<Operation> operations = choices_named("--operation", flags.operations, kOperations);
  refuse_idle_flags(flags, operations);
  std::vector<Case> cases;
  try {
    for (const Operation operation : operations) {
      const Expansion expansion(flags, defaults, operation);
      cases.insert(cases.end(), expansion.cases().begin(), expansion.cases().end());
    }
  } catch (const Error& error) {
    if (error.status() != Status::kInvalidArgument) throw;
    throw UsageError(error.what());
  }
  return cases;
}

}  // namespace blockscale::cli
