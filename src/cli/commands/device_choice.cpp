#include "cli/commands/device_choice.h"

#include <fmt/ranges.h>

#include <cctype>
#include <charconv>
#include <optional>

#include "arch/cuda.h"
#include "arch/targets.h"
#include "cli/commands/first_use_test.h"
#include "cli/flags/usage.h"
#include "harness/this_build.h"
#include "kernels/registry.h"

namespace blockscale::cli {
namespace {

std::optional<int> cuda_ordinal(std::string_view flag) {
  constexpr std::string_view kPrefix = "cuda:";
  if (flag == "cuda") return 0;
  if (!flag.starts_with(kPrefix)) return std::nullopt;
  int ordinal = -1;
  const char* const end = flag.data() + flag.size();
  const bool whole = std::from_chars(flag.data() + kPrefix.size(), end, ordinal).ptr == end;
  return whole && ordinal >= 0 ? std::optional(ordinal) : std::nullopt;
}

Device first_gpu_or_cpu(const Problem& problem) {
  if (cuda::device_count() == 0 || (problem.dtype == DType::kF32 && has_packed_weights(problem.op)))
    return cpu_device();
  try {
    const Device& gpu = cuda_device(0);
    if (const std::string why = why_no_code(gpu); !why.empty()) fail(Status::kUnsupported, "{}", why);
    test_at_first_use(gpu);
    supported_kernels(problem, gpu);
    return gpu;
  } catch (const Error& error) {
    if (error.status() != Status::kUnsupported) throw;
    fmt::print(stderr, "blockscale: using the CPU, because {}\n", error.what());
    return cpu_device();
  }
}

}  // namespace

bool is_device_flag(std::string_view flag) { return flag == "auto" || flag == "cpu" || cuda_ordinal(flag); }

Device named_device(std::string_view flag) {
  const std::optional<int> ordinal = cuda_ordinal(flag);
  return ordinal ? cuda_device(*ordinal) : cpu_device();
}

Device choose_device(std::string_view flag, const Problem& problem) {
  if (flag == "auto") return first_gpu_or_cpu(problem);
  if (flag != "cpu" && problem.dtype == DType::kF32 && has_packed_weights(problem.op)) {
    fail(Status::kUnsupported, "the activations are F32, which only the CPU takes; use --device cpu, or BF16 or F16");
  }
  Device device = named_device(flag);
  if (const std::string why = why_no_code(device); !why.empty()) fail(Status::kUnsupported, "{}", why);
  test_at_first_use(device);
  return device;
}

Device choose_device(std::string_view flag, const MoeDesc& desc) {
  Problem problem = problem_of(desc);
  problem.m = 1;
  return choose_device(flag, problem);
}

const Arch& arch_named(std::string_view text) {
  std::string name(text);
  for (char& letter : name) letter = static_cast<char>(std::tolower(static_cast<uint8_t>(letter)));
  if (name == "native") return *cuda_device(0).arch;
  for (const std::string_view prefix : {"sm_", "sm", "compute_"}) {
    if (name.starts_with(prefix)) name.erase(0, prefix.size());
  }
  if (name.ends_with('a') || name.ends_with('f')) name.pop_back();
  constexpr int kLastSm = 299;
  std::vector<int> known;
  for (int sm = kArchs.front().sm; sm <= kLastSm; ++sm) {
    if (find_arch(sm) == nullptr && native_arch(sm) != nullptr) continue;  // No such chip is known.
    if (name == std::to_string(sm) || name == fmt::format("{}.{}", sm / 10, sm % 10)) return *serving_arch(sm);
    if (sm <= kArchs.back().sm) known.push_back(sm);
  }
  misuse("--arch: {} is not one of {}, or a later major version; they may also be written as 12.0 or sm_120a", text,
         fmt::join(known, ", "));
}

}  // namespace blockscale::cli
