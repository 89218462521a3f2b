#include "arch/device.h"

#include <algorithm>
#include <array>
#include <map>
#include <mutex>

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include "arch/cluster_limit.h"
#include "arch/cuda.h"
#include "arch/targets.h"
#include "base/error.h"
#include "base/parallel.h"

namespace blockscale {
namespace {

#ifdef __x86_64__

std::string cpu_name() {
  constexpr unsigned kFirstBrandLeaf = 0x80000002;
  std::array<unsigned, 13> words{};  // The last one ends the string.
  for (size_t leaf = 0; leaf < 3; ++leaf) {
    unsigned* out = &words[4 * leaf];
    __get_cpuid(kFirstBrandLeaf + leaf, out, out + 1, out + 2, out + 3);
  }
  const std::string brand(reinterpret_cast<const char*>(words.data()));
  const size_t first = brand.find_first_not_of(' ');
  return first == std::string::npos ? "x86-64 CPU" : brand.substr(first, brand.find_last_not_of(' ') + 1 - first);
}

// The builtin also checks that the operating system saves the wide registers.
EnumSet<Feature> cpu_features() {
  __builtin_cpu_init();
  EnumSet<Feature> features;
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !__builtin_cpu_supports("f16c")) {
    return features;
  }
  features.insert(Feature::kAvx2);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return features;
  }
  features.insert(Feature::kAvx512);
  if (__builtin_cpu_supports("avx512bf16")) features.insert(Feature::kAvx512Bf16);
  if (__builtin_cpu_supports("avx512vnni")) features.insert(Feature::kAvx512Vnni);
  return features;
}

#elif defined(__aarch64__)

std::string cpu_name() { return "AArch64 CPU"; }
EnumSet<Feature> cpu_features() {
  EnumSet<Feature> features{Feature::kNeon};
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0) features.insert(Feature::kNeonDot);
  return features;
}

#else

std::string cpu_name() { return "CPU"; }
EnumSet<Feature> cpu_features() { return {}; }

#endif

Device with_default_rates(Device gpu) {
  gpu.rates = default_rates(gpu);
  return gpu;
}

// Round figures for the first device that each row of the table names. They only order estimates.
struct TypicalChip {
  int sm;
  int multiprocessors;
  double clock_mhz;
  double dram_gb_per_s;
  int64_t l2_mib;
};

constexpr std::array<TypicalChip, kArchs.size()> kTypicalChips{{
    {80, 108, 1400, 2000, 40},
    {86, 82, 1700, 940, 6},
    {89, 128, 2500, 1000, 72},
    {90, 132, 1980, 3350, 50},
    {100, 148, 1950, 7700, 126},
    {103, 148, 2000, 7700, 126},
    {110, 20, 1550, 270, 32},
    {120, 170, 2400, 1800, 96},
    {121, 48, 2400, 270, 24},
}};
static_assert(std::ranges::equal(kTypicalChips, kArchs, {}, &TypicalChip::sm, &Arch::sm));

const TypicalChip& typical_chip(const Arch& arch) {
  return *std::ranges::find(kTypicalChips, similar_arch(arch.sm)->sm, &TypicalChip::sm);
}

// The row's features, less those that need larger clusters than this chip allows.
EnumSet<Feature> features_of(int ordinal, const cuda::Properties& chip, const Arch& arch) {
  // A chip has at most 12 groups of SMs, so from this size on one holds a portable cluster. Such a chip is not asked,
  // since the context would keep the first-use test's child off a GPU in exclusive mode.
  constexpr int kLargeChipSms = 12 * cuda::kPortableClusterCtas;
  if (!arch.features.contains(Feature::kClusters) || chip.multiprocessors >= kLargeChipSms ||
      !has_target(gpu_targets(), arch.target)) {
    return arch.features;
  }
  const int most_ctas = cuda::most_cluster_ctas(ordinal, arch);
  EnumSet<Feature> features;
  arch.features.for_each([&](Feature feature) {
    if (feature == Feature::kClusters && most_ctas < cuda::kPortableClusterCtas) return;
    if (feature == Feature::kMulticast && most_ctas < 2) return;
    features.insert(feature);
  });
  return features;
}

Device query_gpu(int ordinal) {
  const cuda::Properties chip = cuda::properties(ordinal);
  const Arch* arch = serving_arch(chip.sm);
  if (arch == nullptr) {
    fail(Status::kUnsupported, "GPU {} ({}) is sm_{}; blockscale needs sm_{} or later. Use the CPU instead", ordinal,
         chip.name, chip.sm, kArchs.front().sm);
  }
  constexpr double kTransfersPerClock = 2;
  const double dram_bytes_per_us = chip.memory_clock_khz / 1e3 * kTransfersPerClock * chip.memory_bus_bits / 8;
  return with_default_rates(
      {.ordinal = ordinal,
       .name = chip.name,
       .arch = arch,
       .features = features_of(ordinal, chip, *arch),
       .cores = chip.multiprocessors,
       .clock_mhz = chip.clock_khz / 1e3,
       // Thor's driver reports a memory clock and a bus width of 0, which would make every estimate infinite.
       .dram_bytes_per_us = dram_bytes_per_us > 0 ? dram_bytes_per_us : typical_chip(*arch).dram_gb_per_s * 1e3,
       .l2_bytes = chip.l2_bytes});
}

}  // namespace

// The two shares and the launch are an H100's.
CostRates default_rates(const Device& gpu) {
  if (gpu.is_cpu()) return {};
  return {.sm_cycles_per_us = 0.9 * gpu.clock_mhz,
          .dram_bytes_per_us = 0.95 * gpu.dram_bytes_per_us,
          .mma_flops_per_cycle = gpu.arch->mma_flops_per_cycle,
          .launch_us = 3,
          .fitted = gpu.arch->evidence == Evidence::kRunOnHardware && !runs_ptx(*gpu.arch)};
}

Device cpu_device() {
  static const Device chip{.name = cpu_name(), .features = cpu_features()};
  Device device = chip;
  device.cores = thread_count();
  return device;
}

const Device& cuda_device(int ordinal) {
  const int count = cuda::device_count();
  if (count == 0) fail(Status::kUnsupported, "there is no GPU {}: {}", ordinal, cuda::why_no_device());
  if (ordinal < 0 || ordinal >= count) {
    fail(Status::kInvalidArgument, "there is no GPU {}: this machine's are numbered 0 to {}", ordinal, count - 1);
  }
  static std::mutex mutex;
  static std::map<int, Device> known;
  const std::scoped_lock lock(mutex);
  auto found = known.find(ordinal);
  if (found == known.end()) found = known.emplace(ordinal, query_gpu(ordinal)).first;
  return found->second;
}

Device nominal_device(const Arch& arch) {
  const TypicalChip& chip = typical_chip(arch);
  return with_default_rates({.ordinal = kNominalOrdinal,
                             .name = fmt::format("a typical sm_{} GPU", arch.sm),
                             .arch = &arch,
                             .features = arch.features,
                             .cores = chip.multiprocessors,
                             .clock_mhz = chip.clock_mhz,
                             .dram_bytes_per_us = chip.dram_gb_per_s * 1e3,
                             .l2_bytes = chip.l2_mib << 20});
}

}  // namespace blockscale
