// The architecture table: what each GPU generation has, as data. Kernels derive their stage counts from it.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "base/enum_set.h"

namespace blockscale {

enum class Feature : uint8_t {
  kMmaSync,
  kWgmma,
  kTcgen05,
  kBlockScaledMmaSync,
  kBulkCopy,
  kClusters,
  kMulticast,
  kGather4,
  kScatter4,
  kDependentLaunch,
  // The CPU's.
  kAvx2,    // With FMA and F16C.
  kAvx512,  // F, BW, DQ and VL.
  kAvx512Bf16,
  kAvx512Vnni,
  kNeon,
  kNeonDot,
};

inline constexpr std::array<std::string_view, static_cast<int>(Feature::kNeonDot) + 1> kFeatureNames{
    "mma.sync",     "wgmma",        "tcgen05",  "block-scaled mma.sync", "bulk copies", "clusters",
    "multicast",    "gather4",      "scatter4", "dependent launch",      "AVX2",        "AVX-512",
    "AVX-512 BF16", "AVX-512 VNNI", "NEON",     "NEON dot products"};

constexpr std::string_view name_of(Feature feature) { return kFeatureNames[static_cast<int>(feature)]; }

enum class Evidence : uint8_t { kRunOnHardware, kRunAsShadowBuild, kCompiledOnly };

struct Arch {
  int sm;  // 90 is compute capability 9.0.
  std::string_view devices;
  std::string_view target;  // The nvcc target whose code runs there.
  int64_t smem_per_block;
  int64_t smem_per_sm;
  double mma_flops_per_cycle;  // One SM's rate with 16-bit mma.sync, as a round figure for the cost models.
  EnumSet<Feature> features;
  Evidence evidence;
};

namespace arch_features {
using enum Feature;
inline constexpr EnumSet<Feature> kAmpere{kMmaSync};
inline constexpr EnumSet<Feature> kHopper{kMmaSync, kWgmma, kBulkCopy, kClusters, kMulticast, kDependentLaunch};
inline constexpr EnumSet<Feature> kBlackwell{kMmaSync,   kTcgen05, kBulkCopy, kClusters,
                                             kMulticast, kGather4, kScatter4, kDependentLaunch};
inline constexpr EnumSet<Feature> kBlackwellRtx{kMmaSync, kBlockScaledMmaSync, kBulkCopy, kClusters,
                                                kGather4, kDependentLaunch};
}  // namespace arch_features

inline constexpr Arch kSm90{
    90, "H100, H200", "90a", 232448, 233472, 2560, arch_features::kHopper, Evidence::kRunOnHardware};

inline constexpr std::array kArchs{
    Arch{80, "A100", "80", 166912, 167936, 2048, arch_features::kAmpere, Evidence::kCompiledOnly},
    Arch{86, "RTX 30, A10, A40", "80", 101376, 102400, 1024, arch_features::kAmpere, Evidence::kCompiledOnly},
    Arch{89, "RTX 40, L4, L40", "80", 101376, 102400, 1024, arch_features::kAmpere, Evidence::kCompiledOnly},
    kSm90,
    Arch{100, "B200, GB200", "100f", 232448, 233472, 2048, arch_features::kBlackwell, Evidence::kRunAsShadowBuild},
    Arch{103, "B300, GB300", "100f", 232448, 233472, 2048, arch_features::kBlackwell, Evidence::kRunAsShadowBuild},
    Arch{110, "Jetson Thor", "110f", 232448, 233472, 2048, arch_features::kBlackwell, Evidence::kRunAsShadowBuild},
    Arch{120, "RTX 50, RTX PRO 6000", "120f", 101376, 102400, 1024, arch_features::kBlackwellRtx,
         Evidence::kRunAsShadowBuild},
    Arch{121, "DGX Spark", "120f", 101376, 102400, 1024, arch_features::kBlackwellRtx, Evidence::kRunAsShadowBuild},
};

// Null if the table has no such row.
constexpr const Arch* find_arch(int sm) {
  for (const Arch& arch : kArchs) {
    if (arch.sm == sm) return &arch;
  }
  return nullptr;
}

// The row that serves a chip: code runs on the later minor versions of its major. Null if there is none.
constexpr const Arch* nearest_arch(int sm) {
  for (int lower = sm; lower >= sm / 10 * 10; --lower) {
    if (const Arch* arch = find_arch(lower)) return arch;
  }
  return nullptr;
}

}  // namespace blockscale
