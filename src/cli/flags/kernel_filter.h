// --kernels, --kernels-file and --ignore-kernels.
#pragma once

#include <string>
#include <vector>

#include "cli/flags/cases.h"
#include "kernels/kernel.h"

namespace blockscale::cli {

struct KernelFlags {
  std::vector<std::string> globs;
  std::vector<std::string> ignored;
  std::string file;
};

class KernelFilter {
 public:
  explicit KernelFilter(const KernelFlags& flags);

  // Those named by globs that were written for cutlass_profiler's kernels. Such a glob matches all of ours.
  const std::vector<FormatPair>& formats() const { return formats_; }

  // The kernels to run: without globs, only the selected one. Fails with the reasons if the device has none at all.
  std::vector<const Kernel*> kernels_for(const Problem& problem, const Device& device) const;
  // Every kernel of this build that serves one of the cases' operations and passes the filter, for any device.
  std::vector<const Kernel*> enumerate(const std::vector<Case>& cases) const;

  // Fails, with the reason why the first kernel that does match cannot run the case.
  [[noreturn]] void refuse(const Case& point, const Device& device) const;

 private:
  bool passes(std::string_view name) const;

  KernelFlags flags_;
  std::vector<std::string> globs_;
  std::vector<std::string> ignored_;
  std::vector<FormatPair> formats_;
};

}  // namespace blockscale::cli
