#include "base/cpu_quota.h"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <limits>

#include "base/math.h"

namespace blockscale {
namespace {

constexpr int64_t kNoLimit = std::numeric_limits<int>::max();

// Version 2 of control groups has both numbers in one file, and writes "max" where version 1 writes -1.
int64_t quota_of(const std::string& folder) {
  int64_t quota_us = 0;
  int64_t period_us = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota_us >> period_us)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota_us;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period_us;
  }
  return quota_us > 0 && period_us > 0 ? ceil_div(quota_us, period_us) : kNoLimit;
}

// Every ancestor's limit applies too. Inside a container the path may be the host's, with only the mount's top there.
int64_t least_quota(const std::string& mount, std::string path) {
  int64_t least = quota_of(mount);
  for (; path.starts_with('/'); path.resize(path.rfind('/'))) least = std::min(least, quota_of(mount + path));
  return least;
}

}  // namespace

std::optional<int> cpu_quota(const std::string& root) {
  int64_t least = kNoLimit;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(groups, id, ':') && std::getline(groups, controllers, ':') && std::getline(groups, path);) {
    if (controllers.empty()) {
      least = std::min(least, least_quota(root + "/sys/fs/cgroup", path));
    } else if (("," + controllers + ",").find(",cpu,") != std::string::npos) {
      least = std::min(least, least_quota(root + "/sys/fs/cgroup/cpu", path));
    }
  }
  return least < kNoLimit ? std::optional(static_cast<int>(least)) : std::nullopt;
}

}  // namespace blockscale
