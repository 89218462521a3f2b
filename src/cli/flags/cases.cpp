#include "cli/flags/cases.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/checked.h"
#include "base/limits.h"
#include "cli/flags/cutlass_syntax.h"
#include "cli/flags/flag_values.h"
#include "cli/flags/usage.h"

namespace blockscale::cli {
namespace {

using enum Operation;

constexpr EnumSet<Operation> kGemms{kGemm, kGroupedGemm, kBlockScaledGemm};

constexpr int64_t kDefaultSize = 1024;
constexpr int64_t kDefaultGroups = 8;
constexpr Preset kCustomPreset{.name = kCustomName, .desc = {.shape = {kDefaultGroups, 2, kDefaultSize, kDefaultSize}}};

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
  check("--activations", flags.input_quant != InputQuant::kAsGiven, {kGemm, kGroupedGemm, kMoe});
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
        a_(read_tensor_type("--A", flags.a, "row", flags.runtime_a)),
        b_(read_tensor_type("--B", flags.b, "column", flags.runtime_b)),
        cases_{{.operation = operation, .problem = {.dtype = plain_type(), .input_quant = flags.input_quant}}} {
    if (kGemms.contains(operation)) {
      expand_gemm(operation);
    } else if (operation == kMoe || operation == kRoute) {
      expand_layer(operation);
    } else {
      expand_matrix(operation);
    }
    for (Case& point : cases_) point.derive_problem();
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
  std::vector<Format> formats() const { return choices_named("--format", flags_.formats, kWeightFormats); }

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
    if (both_scaled && (a_.dtype || flags_.input_quant != InputQuant::kAsGiven)) {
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

  void expand_layer(Operation operation) {
    const bool shaped = !flags_.n.empty() || !flags_.k.empty() || !flags_.groups.empty() || !flags_.top_k.empty();
    cases_.front().model = kCustomPreset;
    vary(flags_.models.empty() && !shaped ? defaults_.models : flags_.models, [](Case& point, const std::string& name) {
      if (std::ranges::count(preset_names(), name) == 0) {
        misuse("--model: {} is not one of {}", name, fmt::join(preset_names(), ", "));
      }
      point.model = find_preset(name);
    });
    vary(groups(), [](Case& point, int64_t experts) { point.model.desc.shape.experts = experts; });
    vary(read_integers("--top-k", flags_.top_k, 1, kMaxTopK),
         [](Case& point, int64_t top_k) { point.model.desc.shape.top_k = top_k; });
    if (operation == kMoe) {
      vary(formats(), [](Case& point, Format format) { point.model.desc.format = format; });
      vary(read_integers("--k", flags_.k, 1, kMaxDimension),
           [](Case& point, int64_t hidden) { point.model.desc.shape.hidden = hidden; });
      vary(read_integers("--n", flags_.n, 1, kMaxDimension),
           [](Case& point, int64_t intermediate) { point.model.desc.shape.intermediate = intermediate; });
      vary(choices_named("--routing", flags_.routing, kSkews), [](Case& point, Skew skew) { point.skew = skew; });
    }
    vary_size("--tokens", flags_.m, &ProductSize::m, defaults_.tokens);

    for (const Case& point : cases_) {
      const MoeShape& shape = point.model.desc.shape;
      if (shape.top_k > shape.experts) misuse("top-k is {}, but there are only {} experts", shape.top_k, shape.experts);
    }
  }

  void expand_matrix(Operation operation) {
    if (operation == kRmsNorm) cases_.front().problem.format = Format::kMxfp8E4m3;
    vary(formats(), [](Case& point, Format format) { point.problem.format = format; });
    if (operation == kRmsNorm) vary_passes();
    vary_size("--k", flags_.k, &ProductSize::k, {kDefaultSize});
    vary_size("--m", flags_.m, &ProductSize::m, {kDefaultSize});
  }

  void vary_passes() {
    const Format first_format = cases_.front().problem.format;
    vary(flags_.passes.empty() ? defaults_.passes : choices_named("--pass", flags_.passes, kNormPasses),
         [](Case& point, NormPass pass) { point.pass = pass; });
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

}  // namespace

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
