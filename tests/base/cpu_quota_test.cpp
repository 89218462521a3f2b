#include "base/cpu_quota.h"

#include <gtest/gtest.h>

#include <initializer_list>
#include <utility>

#include "support/scratch.h"

namespace blockscale {
namespace {

// The files are named from the control groups' mount point on.
std::optional<int> quota_with(const char* groups, std::initializer_list<std::pair<const char*, const char*>> files) {
  const Scratch root;
  const auto write = [&](const std::string& name, const char* contents) {
    std::filesystem::create_directories((root / name).parent_path());
    root.write(name, contents);
  };
  write("proc/self/cgroup", groups);
  for (const auto& [name, contents] : files) write(std::string("sys/fs/cgroup/") + name, contents);
  return cpu_quota(root / ".");
}

TEST(CpuQuota, RoundsUpTheTightestLimitOfAnyAncestor) {
  EXPECT_EQ(quota_with("0::/\n", {{"cpu.max", "50000 100000\n"}}), 1);
  EXPECT_EQ(quota_with("0::/a/b/c\n", {{"a/cpu.max", "250000 100000\n"},
                                       {"a/b/cpu.max", "max 100000\n"},
                                       {"a/b/c/cpu.max", "800000 100000\n"}}),
            3);
}

TEST(CpuQuota, ReadsVersionOneWhereOnlyTheMountsTopIsVisible) {
  EXPECT_EQ(quota_with("3:cpuset:/\n2:cpu,cpuacct:/docker/1f\n0::/\n",
                       {{"cpu/cpu.cfs_quota_us", "400000\n"}, {"cpu/cpu.cfs_period_us", "100000\n"}}),
            4);
}

TEST(CpuQuota, IsNothingWithoutALimit) {
  EXPECT_EQ(quota_with("", {}), std::nullopt);
  EXPECT_EQ(quota_with("0::/\n", {{"cpu.max", "max 100000\n"}}), std::nullopt);
  EXPECT_EQ(quota_with("0::/\n", {{"cpu.max", "100000 0\n"}}), std::nullopt);
  EXPECT_EQ(quota_with("1:cpu:/\n", {{"cpu/cpu.cfs_quota_us", "-1\n"}, {"cpu/cpu.cfs_period_us", "100000\n"}}),
            std::nullopt);
}

}  // namespace
}  // namespace blockscale
