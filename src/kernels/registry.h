// Which kernel runs a problem, and why the others do not. Nothing here needs a GPU or measures anything.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/ranking.h"

namespace blockscale {

std::string_view name_of(Op op);

bool serves(const Kernel& kernel, Op op);

struct Verdict {
  std::string_view name;           // The kernel's, or the path of a file that this build leaves out.
  const Kernel* kernel = nullptr;  // Null for such a file.
  std::string reason;              // Why it cannot run. Empty if it can.
  Estimate estimate;               // It is set only if the kernel can run.

  bool supported() const { return reason.empty(); }
};

struct Selection {
  std::vector<Verdict> verdicts;     // For every kernel of the operation, in table order.
  const Kernel* selected = nullptr;  // What a plan would run. Null if nothing can run.
};

// Tests pass `files` of their own.
Selection select(const Problem& problem, const Device& device, std::span<const KernelFile> files = kernel_files());

// Returns the kernels that can run, in table order, or only the one named `forced`, which needs no first-use test.
// Fails with the reasons if there is none.
std::vector<const Kernel*> supported_kernels(const Problem& problem, const Device& device, std::string_view forced = {},
                                             std::span<const KernelFile> files = kernel_files());

inline constexpr std::string_view kPatchedSuffix = "_patched";

// The same kernel for its packing's twin with odd rows, under a name that says so. Null if it has none.
const Kernel* patched_twin(const Kernel& kernel);

}  // namespace blockscale
