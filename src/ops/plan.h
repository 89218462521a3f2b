// A plan fixes a problem's shape and device, and checks all that can fail. Weights are then packed for it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "arch/buffer.h"
#include "kernels/kernel.h"

namespace blockscale {

struct PackedWeights {
  Problem problem;  // m is 0.
  int ordinal = kCpuOrdinal;
  const Packing* packing = nullptr;
  std::byte* data = nullptr;  // An MoE layer's gate/up groups, then its down groups.
  int64_t bytes = 0;
  Buffer owned;  // Empty if the caller gave the storage.
};

struct Workspace {
  void* data = nullptr;
  int64_t bytes = 0;
};

class Plan {
 public:
  const Problem& problem() const { return problem_; }
  const Device& device() const { return device_; }

  // Room for whichever packing the weights turn out to need.
  int64_t packed_bytes() const;
  // Enough for any call of up to m rows or tokens.
  int64_t workspace_bytes(int64_t m) const;
  const Kernel& kernel_for(const PackedWeights& weights, int64_t m) const;

 protected:
  Plan(const Device& device, const Problem& problem, std::string_view forced_kernel);

 private:
  Device device_;
  Problem problem_;
  std::vector<const Kernel*> kernels_;
};

}  // namespace blockscale
