#include "cli/device_flag.h"

#include <charconv>
#include <optional>

#include "arch/cuda.h"
#include "base/error.h"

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

Device first_gpu_or_cpu(const MoeDesc& desc) {
  if (cuda::device_count() == 0 || desc.dtype == DType::kF32) return cpu_device();
  try {
    return MoePlan(cuda_device(0), desc).device();
  } catch (const Error& error) {
    if (error.status() != Status::kUnsupported) throw;
    fmt::print(stderr, "blockscale: using the CPU, because {}\n", error.what());
    return cpu_device();
  }
}

}  // namespace

bool is_device_flag(std::string_view flag) { return flag == "auto" || flag == "cpu" || cuda_ordinal(flag); }

Device choose_device(std::string_view flag, const MoeDesc& desc) {
  if (flag == "auto") return first_gpu_or_cpu(desc);
  const std::optional<int> ordinal = cuda_ordinal(flag);
  if (!ordinal) return cpu_device();
  if (desc.dtype == DType::kF32) {
    fail(Status::kUnsupported, "the activations are F32, which only the CPU takes; use --device cpu, or BF16 or F16");
  }
  return cuda_device(*ordinal);
}

}  // namespace blockscale::cli
