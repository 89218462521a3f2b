#include "kernels/registry.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <set>

#include "arch/targets.h"
#include "base/error.h"
#include "kernels/first_use.h"

namespace blockscale {
namespace {

// The first check that a kernel fails. Kept apart from its sentence, which only a refusal or `select` pays for.
enum class Obstacle : uint8_t {
  kNone,
  kOtherTarget,
  kNotBuilt,
  kInputQuant,
  kFormat,
  kFormatOfA,
  kDType,
  kFunction,
  kFeatures,
  kSharedMemory,
  kOwnRule,
  kNotInvariant,
  kUntested,
  kFailed
};

constexpr std::string_view kHowToTest =
    "run `blockscale doctor` once, or set BLOCKSCALE_UNPROVEN_KERNELS=1 to skip the test";

std::string_view target_of(const Device& device) { return device.is_cpu() ? "cpu" : device.arch->target; }

std::span<const Kernel> kernels_of(const KernelFile& file) {
  return file.kernels != nullptr ? file.kernels() : std::span<const Kernel>{};
}

Obstacle find_obstacle(const KernelFile& file, const Kernel& kernel, const Problem& problem, const Device& device) {
  const Needs& needs = kernel.needs;
  if (!has_target(file.targets, target_of(device))) return Obstacle::kOtherTarget;
  if (!has_target(file.built_targets, target_of(device))) return Obstacle::kNotBuilt;
  if (!needs.input_quant.contains(problem.input_quant)) return Obstacle::kInputQuant;
  if (!needs.formats.empty() && !needs.formats.contains(problem.format)) return Obstacle::kFormat;
  if (!needs.a_formats.empty() && !needs.a_formats.contains_all(problem.a_formats)) return Obstacle::kFormatOfA;
  if (!needs.dtypes.contains(problem.dtype)) return Obstacle::kDType;
  if (problem.op == Op::kMoe && !needs.functions.contains(problem.function)) return Obstacle::kFunction;
  if (!device.features.contains_all(needs.features)) return Obstacle::kFeatures;
  if (!device.is_cpu() && needs.smem_bytes > device.arch->smem_per_block) return Obstacle::kSharedMemory;
  if (kernel.refuse != nullptr && kernel.refuse(problem, device) != nullptr) return Obstacle::kOwnRule;
  if (kernel.bits_depend_on_batch && all_plans_are_batch_invariant()) return Obstacle::kNotInvariant;
  const FirstUseStatus status = first_use_status(kernel, device);
  if (status == FirstUseStatus::kTrusted) return Obstacle::kNone;
  return status == FirstUseStatus::kUntested ? Obstacle::kUntested : Obstacle::kFailed;
}

template <class Enum>
std::string names_of(EnumSet<Enum> members, std::string_view separator, EnumSet<Enum> except = {}) {
  std::string names;
  members.for_each([&](Enum member) {
    if (!except.contains(member)) names += fmt::format("{}{}", names.empty() ? "" : separator, name_of(member));
  });
  return names;
}

std::string not_built(const KernelFile& file, const Device& device) {
  const std::string_view built = file.built_targets.empty() ? "no target" : file.built_targets;
  return fmt::format(
      "not in this build: {} needs target {}, and {} was built for {}; build with nvcc and "
      "-DBLOCKSCALE_TARGETS={}",
      device.name, target_of(device), file.path, built, target_of(device));
}

std::string explain(Obstacle obstacle, const KernelFile& file, const Kernel& kernel, const Problem& problem,
                    const Device& device) {
  const Needs& needs = kernel.needs;
  switch (obstacle) {
    case Obstacle::kNone: break;
    case Obstacle::kOtherTarget:
      return fmt::format("written for target {}; {} needs {}", file.targets, device.name, target_of(device));
    case Obstacle::kNotBuilt: return not_built(file, device);
    case Obstacle::kInputQuant:
      return fmt::format("takes {} activations, not {}", names_of(needs.input_quant, " or "),
                         name_of(problem.input_quant));
    case Obstacle::kFormat:
      return fmt::format("takes {}, not {}", names_of(needs.formats, " or "), name_of(problem.format));
    case Obstacle::kFormatOfA:
      return fmt::format("takes {} for A, not {}", names_of(needs.a_formats, " or "),
                         names_of(problem.a_formats, " or ", needs.a_formats));
    case Obstacle::kDType:
      return fmt::format("takes {}, not {}", names_of(needs.dtypes, " or "), name_of(problem.dtype));
    case Obstacle::kFunction:
      return fmt::format("applies {}, not {}", names_of(needs.functions, " or "), name_of(problem.function));
    case Obstacle::kFeatures:
      return fmt::format("needs {}, which {} lacks", names_of(needs.features, " and ", device.features), device.name);
    case Obstacle::kSharedMemory:
      return fmt::format("needs {} bytes of shared memory; sm_{} has {}", needs.smem_bytes, device.arch->sm,
                         device.arch->smem_per_block);
    case Obstacle::kOwnRule: return kernel.refuse(problem, device);
    case Obstacle::kNotInvariant: return "is not batch-invariant, which BLOCKSCALE_BATCH_INVARIANT=1 asks for";
    case Obstacle::kUntested: return fmt::format("has not yet been tested on {}; {}", device.name, kHowToTest);
    case Obstacle::kFailed:
      return fmt::format("failed its test on {}: {}", device.name, first_use_results(device)[std::string(kernel.name)]);
  }
  return {};
}

std::string describe(const Problem& problem, const Device& device) {
  using enum Op;
  constexpr EnumSet<Op> kWithoutFormat{kRoute, kPlainNorm, kNormBackward, kGather, kCombine, kActivation};
  const std::string format = kWithoutFormat.contains(problem.op) ? "" : fmt::format("{} and ", name_of(problem.format));
  return fmt::format("{} with {}{} on {}", name_of(problem.op), format, name_of(problem.dtype), device.name);
}

void mention_untested(const Device& device) {
  static std::once_flag once;
  std::call_once(once, [&] {
    const std::string notice = fmt::format("blockscale: leaving out the kernels that have not been tested on {}; {}\n",
                                           device.name, kHowToTest);
    std::fputs(notice.c_str(), stderr);
  });
}

[[noreturn]] void refuse_forced(const Problem& problem, const Device& device, std::string_view forced,
                                std::span<const KernelFile> files) {
  std::string others;
  for (const Verdict& verdict : select(problem, device, files).verdicts) {
    if (verdict.name == forced) {
      fail(Status::kUnsupported, "kernel '{}' cannot run {}: {}", forced, describe(problem, device), verdict.reason);
    }
    if (verdict.supported()) others += fmt::format("{}{}", others.empty() ? "" : ", ", verdict.name);
  }
  fail(Status::kInvalidArgument, "this build has no {} kernel named '{}'; those that can run here are: {}",
       name_of(problem.op), forced, others.empty() ? "none" : others);
}

// Gives each distinct reason once, and leaves out the kernels written for other devices.
[[noreturn]] void refuse_all(const Problem& problem, const Device& device, std::span<const KernelFile> files) {
  std::vector<std::string> seen;
  std::string reasons;
  for (const KernelFile& file : files) {
    if (!has_target(file.targets, target_of(device))) continue;
    for (const Verdict& verdict : select(problem, device, {&file, 1}).verdicts) {
      if (std::ranges::find(seen, verdict.reason) != seen.end()) continue;
      seen.push_back(verdict.reason);
      reasons += fmt::format(". {}: {}", verdict.name, verdict.reason);
    }
  }
  fail(Status::kUnsupported, "no kernel runs {}{}", describe(problem, device), reasons);
}

}  // namespace

std::string_view name_of(Op op) {
  switch (op) {
    case Op::kGemm: return "gemm";
    case Op::kGroupedGemm: return "grouped_gemm";
    case Op::kMoe: return "moe";
    case Op::kRoute: return "route";
    case Op::kQuantize: return "quantize";
    case Op::kDequantize: return "dequantize";
    case Op::kMatmul: return "matmul";
    case Op::kNorm: return "norm";
    case Op::kPlainNorm: return "plain_norm";
    case Op::kNormBackward: return "norm_backward";
    case Op::kGemmBackward: return "gemm_backward";
    case Op::kMoeBackward: return "moe_backward";
    case Op::kGather: return "gather";
    case Op::kCombine: return "combine";
    case Op::kActivation: return "activation";
  }
  return "unknown";
}

bool serves(const Kernel& kernel, Op op) {
  switch (op) {
    case Op::kGemm:
    case Op::kGroupedGemm: return kernel.gemm != nullptr;
    case Op::kMoe: return kernel.moe != nullptr;
    case Op::kRoute: return kernel.route != nullptr;
    case Op::kQuantize: return kernel.quantize != nullptr;
    case Op::kDequantize: return kernel.dequantize != nullptr;
    case Op::kMatmul: return kernel.matmul != nullptr;
    case Op::kNorm: return kernel.norm != nullptr;
    case Op::kPlainNorm: return kernel.plain_norm != nullptr;
    case Op::kNormBackward: return kernel.norm_backward != nullptr;
    case Op::kGemmBackward: return kernel.gemm_backward != nullptr;
    case Op::kMoeBackward: return kernel.moe_backward != nullptr;
    case Op::kGather: return kernel.gather != nullptr;
    case Op::kCombine: return kernel.combine != nullptr;
    case Op::kActivation: return kernel.activation != nullptr;
  }
  return false;
}

Selection select(const Problem& problem, const Device& device, std::span<const KernelFile> files) {
  Selection selection;
  std::vector<const Kernel*> supported;
  for (const KernelFile& file : files) {
    if (file.kernels == nullptr && has_target(file.targets, target_of(device))) {
      selection.verdicts.push_back({.name = file.path, .reason = not_built(file, device)});
    }
    for (const Kernel& kernel : kernels_of(file)) {
      if (!serves(kernel, problem.op)) continue;
      const Obstacle obstacle = find_obstacle(file, kernel, problem, device);
      Verdict verdict{kernel.name, &kernel, explain(obstacle, file, kernel, problem, device)};
      if (obstacle == Obstacle::kNone) {
        verdict.estimate = estimate_of(kernel, problem, device);
        supported.push_back(&kernel);
      }
      selection.verdicts.push_back(std::move(verdict));
    }
  }
  if (!supported.empty()) selection.selected = &preferred(supported, problem, device);
  return selection;
}

const Kernel* patched_twin(const Kernel& kernel) {
  if (!kernel.takes_patches || kernel.packing->with_odd_rows == nullptr) return nullptr;
  static std::mutex mutex;
  static auto* const twins = new std::map<const Kernel*, Kernel>;  // Plans may outlive the destructors of statics.
  const std::scoped_lock lock(mutex);
  const auto [twin, is_new] = twins->try_emplace(&kernel, kernel);
  if (is_new) {
    twin->second.name = lasting_name(kernel.name, kPatchedSuffix);
    twin->second.packing = kernel.packing->with_odd_rows;
  }
  return &twin->second;
}

std::string_view lasting_name(std::string_view stem, std::string_view suffix) {
  static std::mutex mutex;
  static auto* const names = new std::set<std::string>;
  const std::scoped_lock lock(mutex);
  return *names->insert(fmt::format("{}{}", stem, suffix)).first;
}

std::vector<const Kernel*> supported_kernels(const Problem& problem, const Device& device, std::string_view forced,
                                             std::span<const KernelFile> files) {
  std::vector<const Kernel*> supported;
  for (const KernelFile& file : files) {
    for (const Kernel& kernel : kernels_of(file)) {
      if (!serves(kernel, problem.op) || (!forced.empty() && kernel.name != forced)) continue;
      const Obstacle obstacle = find_obstacle(file, kernel, problem, device);
      const bool only_untested = obstacle == Obstacle::kUntested || obstacle == Obstacle::kFailed;
      if (obstacle == Obstacle::kNone || (only_untested && !forced.empty())) supported.push_back(&kernel);
      if (obstacle == Obstacle::kUntested && forced.empty()) mention_untested(device);
    }
  }
  if (!supported.empty()) return supported;
  if (!forced.empty()) refuse_forced(problem, device, forced, files);
  refuse_all(problem, device, files);
}

}  // namespace blockscale
