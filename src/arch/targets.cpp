#include "arch/targets.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "base/environment.h"
#include "base/error.h"

namespace blockscale {
namespace {

// A Jetson loads no machine code that was made for another chip, even one of its own major version.
struct Jetson {
  int sm;
  std::string_view name;
  int similar_sm;
};

// Thor is 10.1 to a CUDA 12 driver, and 11.0 to those that can load target 110f.
constexpr std::array kJetsonsWithoutTarget{Jetson{87, "Jetson Orin", 86}, Jetson{101, "Jetson Thor", 110}};

// No row has less shared memory, so a later GPU is assumed to have as much.
constexpr int kSimilarToLaterGpus = 120;

const Jetson* jetson_without_target(int sm) {
  const auto found = std::ranges::find(kJetsonsWithoutTarget, sm, &Jetson::sm);
  return found != kJetsonsWithoutTarget.end() ? &*found : nullptr;
}

// The driver's own switch, which makes it pass over all machine code.
bool driver_takes_only_ptx() { return is_switched_on("CUDA_FORCE_PTX_JIT"); }

const Arch& ptx_arch(int sm) {
  Arch arch = *similar_arch(sm);
  arch.sm = sm;
  if (native_arch(sm) == nullptr) {
    const Jetson* const jetson = jetson_without_target(sm);
    arch.devices = jetson != nullptr ? jetson->name : "a later GPU";
  }
  arch.target = kPtxTarget;
  arch.features = arch_features::kAmpere;
  // A shadow build is evidence only for a GPU's own kernels.
  if (arch.evidence == Evidence::kRunAsShadowBuild) arch.evidence = Evidence::kCompiledOnly;

  static std::mutex mutex;
  static std::map<int, Arch> rows;  // Devices point at them.
  const std::scoped_lock lock(mutex);
  return rows.try_emplace(sm, arch).first->second;
}

}  // namespace

std::string_view gpu_targets() { return BLOCKSCALE_TARGETS; }

bool has_target(std::string_view targets, std::string_view target) {
  while (!targets.empty()) {
    const size_t end = std::min(targets.find(' '), targets.size());
    if (targets.substr(0, end) == target) return true;
    targets.remove_prefix(std::min(end + 1, targets.size()));
  }
  return false;
}

const Arch* similar_arch(int sm) {
  if (const Jetson* const jetson = jetson_without_target(sm)) return find_arch(jetson->similar_sm);
  if (const Arch* const arch = nearest_arch(sm)) return arch;
  return sm < kArchs.front().sm ? nullptr : find_arch(kSimilarToLaterGpus);
}

const Arch* native_arch(int sm) { return jetson_without_target(sm) != nullptr ? nullptr : nearest_arch(sm); }

const Arch* serving_arch(int sm, std::string_view targets) {
  if (similar_arch(sm) == nullptr) return nullptr;
  const Arch* const native = native_arch(sm);
  if (native == nullptr || driver_takes_only_ptx()) return &ptx_arch(sm);
  // A build with neither keeps the native row, so that refusals name the better target to add.
  return has_target(targets, native->target) || !has_target(targets, kPtxTarget) ? native : &ptx_arch(sm);
}

std::string why_ptx(const Arch& arch) {
  if (!runs_ptx(arch)) return {};
  const Arch* const native = native_arch(arch.sm);
  if (native == nullptr) return fmt::format("blockscale has no target for sm_{}", arch.sm);
  if (driver_takes_only_ptx()) return "CUDA_FORCE_PTX_JIT is set";
  return fmt::format("this build lacks target {0}, which needs an nvcc that knows it and -DBLOCKSCALE_TARGETS={0}",
                     native->target);
}

}  // namespace blockscale
