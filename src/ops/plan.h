// A plan fixes a problem's shape and device, and checks all that can fail. Weights are then packed for it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "arch/buffer.h"
#include "kernels/ranking.h"
#include "ops/group.h"
#include "ops/last_choice.h"
#include "ops/operand.h"
#include "ops/sources.h"

namespace blockscale {

struct PackedWeights {
  Problem problem;  // m is 0.
  int ordinal = kCpuOrdinal;
  const Packing* packing = nullptr;
  std::byte* data = nullptr;  // An MoE layer's gate/up groups, then its down groups.
  int64_t bytes = 0;
  Buffer owned;  // Empty if the caller gave the storage.

  // The weights of the plan's annex, if it has one. They end the same bytes.
  struct Annex {
    Problem problem;
    const Packing* packing = nullptr;
    int64_t offset_bytes = 0;
  } annex;

  PackedWeights annex_weights() const {
    return {annex.problem, ordinal, annex.packing, data + annex.offset_bytes, bytes - annex.offset_bytes};
  }
  bool has_odd_rows() const { return packing->odd_row_offsets != nullptr; }
  // What the kernels do to these weights, and to those of a layer's shared expert.
  WeightRounding rounding() const { return packing->rounding; }
  WeightRounding shared_rounding() const { return (annex.packing != nullptr ? annex.packing : packing)->rounding; }
  // A hash of all that says how to read the bytes. Never 0 or negative.
  int64_t tag() const;
};

struct Workspace {
  void* data = nullptr;
  int64_t bytes = 0;
};

class Plan {
 public:
  const Problem& problem() const { return problem_; }
  const Device& device() const { return device_; }

  // The packing that weights get, unless it cannot hold their values exactly.
  const Packing& preferred_packing() const { return *kernel_sets_.front().packing; }
  // Room for whichever packing the weights turn out to need.
  int64_t packed_bytes() const;
  // Enough for any call of up to m rows or tokens.
  int64_t workspace_bytes(int64_t m) const;
  // What the hungriest kernel needs to run them all at once. It is more only where a layer then runs in chunks.
  int64_t unchunked_workspace_bytes(int64_t m) const;
  const Kernel& kernel_for(const PackedWeights& weights, int64_t m) const;
  // The weights that `storage` already holds. Reads none of it, and makes no CUDA call.
  PackedWeights attach(void* storage, int64_t tag) const;

  Problem problem_at(int64_t m) const;
  // Fails unless the weights are this plan's and m is within the limit.
  void check_call(const PackedWeights& weights, int64_t m) const {
    kernel_set_of(weights);
    problem_at(m);
  }
  std::span<const Kernel* const> readers_of(const PackedWeights& weights) const {
    return kernel_set_of(weights).kernels;
  }
  // An annex is a second plan that a call runs too: that of a shared expert which differs from the routed ones.
  const Plan* annex() const { return annex_.get(); }

 protected:
  Plan(const Device& device, const Problem& problem, std::string_view forced_kernel, bool batch_invariant);

  void set_annex(std::shared_ptr<const Plan> annex);

  // Lays the groups end to end, in the best packing that holds them all exactly. So too the annex's, after them.
  PackedWeights pack_groups(std::span<const Group> groups, void* storage,
                            std::span<const Group> annex_groups = {}) const;

  // What rows of activations are aligned to, whichever kernel runs.
  int64_t alignment_bytes() const { return alignment_bytes_; }
  int64_t workspace_of(const Kernel& kernel, int64_t m) const;
  // The part of `workspace` that a call of m rows may write.
  Operand checked_workspace(const Workspace& workspace, int64_t m, int64_t least_bytes) const;

 private:
  // Weights take the first set that reads their packing.
  struct PlannedSet : KernelSet {
    LastChoice quickest;
  };

  void add_workspace_users(const KernelSet& set);
  const PlannedSet& kernel_set_of(const PackedWeights& weights) const;
  const Packing& exact_packing(const Sources& sources) const;
  int64_t packed_bytes(const Packing& packing) const;
  int64_t own_packed_bytes() const;
  // The weights of these packings, without their address. `of_annex` is null if there is no annex.
  PackedWeights laid_out(const Packing& packing, const Packing* of_annex) const;
  void check_storage(const void* storage) const;

  Device device_;
  Problem problem_;
  std::vector<PlannedSet> kernel_sets_;  // The fastest first.
  std::vector<const Kernel*> workspace_users_;
  std::shared_ptr<const Plan> annex_;
  LastChoice hungriest_;
  int64_t alignment_bytes_ = 1;
};

}  // namespace blockscale
