// Which kernel runs a problem, and why the others do not. Nothing here needs a GPU or measures anything.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "kernels/kernel.h"

namespace blockscale {

std::string_view name_of(Op op);

bool serves(const Kernel& kernel, Op op);

// Whether the environment asks for it. Kernels whose bits depend on the batch then cannot run.
bool all_plans_are_batch_invariant();

// 0 for a kernel that gives none.
double estimate_us(const Kernel& kernel, const Problem& problem, const Device& device);

struct Verdict {
  std::string_view name;           // The kernel's, or the path of a file that this build leaves out.
  const Kernel* kernel = nullptr;  // Null for such a file.
  std::string reason;              // Why it cannot run. Empty if it can.
  double estimate_us = 0;          // If it can run.

  bool supported() const { return reason.empty(); }
};

struct Selection {
  std::vector<Verdict> verdicts;     // For every kernel of the operation, in table order.
  const Kernel* selected = nullptr;  // The lowest estimate, ties by table order. Null if nothing can run.
};

// Tests pass `files` of their own.
Selection select(const Problem& problem, const Device& device, std::span<const KernelFile> files = kernel_files());

// Those that can run, in table order; or only the one named `forced`, which needs no first-use test. Fails with the
// reasons if there is none.
std::vector<const Kernel*> supported_kernels(const Problem& problem, const Device& device, std::string_view forced = {},
                                             std::span<const KernelFile> files = kernel_files());

// The lowest estimate, ties by order. `kernels` is not empty.
const Kernel& fastest(std::span<const Kernel* const> kernels, const Problem& problem, const Device& device);

}  // namespace blockscale
