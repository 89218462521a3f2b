#include "ops/plan.h"

#include <algorithm>
#include <tuple>

#include "base/checked.h"
#include "base/limits.h"
#include "kernels/calibration.h"
#include "ops/launch.h"

namespace blockscale {
namespace {

// All that the packed bytes depend on. Plans that differ only in top-k or the activation function share weights.
auto layout_key(const Problem& problem) {
  return std::tie(problem.op, problem.format, problem.dtype, problem.n, problem.k, problem.groups,
                  problem.shared_experts, problem.has_bias, problem.gated);
}

// FNV-1a, a word at a time.
int64_t tag_of(const Problem& problem, const Packing& packing) {
  uint64_t hash = 0xCBF29CE484222325;
  const auto add = [&](auto word) { hash = (hash ^ static_cast<uint64_t>(word)) * 0x100000001B3; };
  std::apply([&](auto... fields) { (add(fields), ...); }, layout_key(problem));
  std::ranges::for_each(packing.name, add);
  return static_cast<int64_t>(hash >> 1 | 1);
}

std::string describe(const Problem& problem, int ordinal) {
  return fmt::format("{} ({}, {}, {} x [{}, {}], {} shared, {}) on {}", name_of(problem.op), name_of(problem.format),
                     name_of(problem.dtype), problem.groups, problem.n, problem.k, problem.shared_experts,
                     problem.has_bias ? "biases" : "no biases",
                     ordinal == kCpuOrdinal ? "the CPU" : fmt::format("GPU {}", ordinal));
}

// On the CPU a cache line is enough, and is what PyTorch's tensors have.
void check_storage_alignment(const void* storage, int64_t bytes, const Device& device) {
  [[maybe_unused]] const Operand checked("storage", storage, 1, 1, bytes, 0, device.is_cpu() ? 64 : kBufferAlignment);
}

}  // namespace

int64_t PackedWeights::tag() const {
  const int64_t own = tag_of(problem, *packing);
  return annex.packing == nullptr ? own : (own ^ tag_of(annex.problem, *annex.packing) >> 1) | 1;
}

Plan::Plan(const Device& device, const Problem& problem, std::string_view forced_kernel, bool batch_invariant)
    : device_(device), problem_(problem) {
  const bool invariant = batch_invariant || all_plans_are_batch_invariant();
  if (invariant) device_ = without_calibration(device);
  // A forced name also says which of a packing and its twin to use, so packing again never changes the layout.
  const bool forces_twin = forced_kernel.ends_with(kPatchedSuffix);
  if (forces_twin) forced_kernel.remove_suffix(kPatchedSuffix.size());
  std::vector<const Kernel*> kernels = supported_kernels(problem_at(1), device_, forced_kernel);
  if (forces_twin && (forced_kernel.empty() || patched_twin(*kernels.front()) == nullptr))
    fail(Status::kInvalidArgument, "kernel '{}' has no form that ends in {}", forced_kernel, kPatchedSuffix);
  if (invariant) std::erase_if(kernels, [](const Kernel* kernel) { return kernel->bits_depend_on_batch; });
  if (kernels.empty())
    fail(Status::kUnsupported, "kernel '{}' is not batch-invariant, and the plan must be", forced_kernel);
  for (const Kernel* kernel : kernels) {
    if (!device_.is_nominal()) prepare(*kernel, problem_, device_);
    alignment_bytes_ = std::max(alignment_bytes_, kernel->needs.alignment_bytes);
  }
  for (const KernelSet& set : ranked_kernel_sets(kernels, problem_at(1), device_, invariant)) {
    if (!forces_twin) kernel_sets_.push_back({set});
    // A patch costs less than any step down to the next set.
    KernelSet twins{set.packing->with_odd_rows, set.sum_order};
    for (const Kernel* kernel : set.kernels) {
      if (const Kernel* const twin = patched_twin(*kernel)) twins.kernels.push_back(twin);
    }
    if (!twins.kernels.empty() && (forces_twin || forced_kernel.empty())) kernel_sets_.push_back({twins});
    add_workspace_users(set);
  }
}

// A layer may fall back on any kernel that fits its workspace. A GEMM runs only those of the best tier.
void Plan::add_workspace_users(const KernelSet& set) {
  const auto tier_of = [&](const Kernel* kernel) { return estimate_of(*kernel, problem_at(1), device_).tier; };
  const Tier best = tier_of(std::ranges::min(set.kernels, {}, tier_of));
  for (const Kernel* kernel : set.kernels) {
    if (kernel->workspace_bytes != nullptr && (problem_.op == Op::kMoe || tier_of(kernel) == best))
      workspace_users_.push_back(kernel);
  }
}

void Plan::set_annex(std::shared_ptr<const Plan> annex) {
  alignment_bytes_ = std::max(alignment_bytes_, annex->alignment_bytes_);
  annex_ = std::move(annex);
}

// Kernels are never asked about an empty problem.
Problem Plan::problem_at(int64_t m) const {
  check_range(m, 0, kMaxTokens, problem_.op == Op::kMoe ? "tokens" : "m");
  Problem problem = problem_;
  problem.m = std::max<int64_t>(m, 1);
  problem.n = std::max<int64_t>(problem.n, 1);
  return problem;
}

int64_t Plan::packed_bytes(const Packing& packing) const {
  if (problem_.n == 0) return 0;
  const int64_t group_bytes = problem_.op == Op::kMoe ? packing.group_bytes(problem_.gate_up_shape()) +
                                                            packing.group_bytes(problem_.down_shape())
                                                      : packing.group_bytes(problem_.gemm_shape());
  return checked_product({problem_.all_groups(), group_bytes}, "the packed weights");
}

int64_t Plan::own_packed_bytes() const {
  int64_t bytes = 0;
  for (const KernelSet& set : kernel_sets_) bytes = std::max(bytes, packed_bytes(*set.packing));
  return bytes;
}

int64_t Plan::packed_bytes() const {
  return annex_ ? round_up(own_packed_bytes(), kBufferAlignment) + annex_->packed_bytes() : own_packed_bytes();
}

PackedWeights Plan::laid_out(const Packing& packing, const Packing* of_annex) const {
  PackedWeights weights{
      .problem = problem_, .ordinal = device_.ordinal, .packing = &packing, .bytes = packed_bytes(packing)};
  if (of_annex == nullptr) return weights;
  weights.annex = {annex_->problem_, of_annex, round_up(weights.bytes, kBufferAlignment)};
  weights.bytes = weights.annex.offset_bytes + annex_->packed_bytes(*of_annex);
  return weights;
}

// On a GPU a layer asks for its slots' 16-bit values and a margin. Copies of quantized activations can need more.
int64_t Plan::workspace_bytes(int64_t m) const {
  constexpr int64_t kMarginBytes = int64_t{32} << 20;
  const int64_t unchunked = unchunked_workspace_bytes(m);
  if (problem_.op != Op::kMoe || device_.is_cpu()) return unchunked;
  const int64_t bound = 2 * m * problem_.slots_per_token() * (problem_.k + problem_.n) + kMarginBytes;
  if (unchunked <= bound) return unchunked;
  return std::max({bound, unchunked_workspace_bytes(1), annex_ ? annex_->workspace_bytes(m) : 0});
}

int64_t Plan::unchunked_workspace_bytes(int64_t m) const {
  const Problem problem = problem_at(m);
  if (m == 0 || problem_.n == 0 || workspace_users_.empty()) return 0;
  const auto bytes_of = [&](const Kernel* kernel) { return kernel->workspace_bytes(problem, device_); };
  const int64_t own = bytes_of(workspace_users_[hungriest_.get(
      m, [&] { return std::ranges::max_element(workspace_users_, {}, bytes_of) - workspace_users_.begin(); })]);
  return annex_ ? std::max(own, annex_->unchunked_workspace_bytes(m)) : own;
}

int64_t Plan::workspace_of(const Kernel& kernel, int64_t m) const {
  return kernel.workspace_bytes != nullptr ? kernel.workspace_bytes(problem_at(m), device_) : 0;
}

Operand Plan::checked_workspace(const Workspace& workspace, int64_t m, int64_t least_bytes) const {
  if (workspace.bytes < least_bytes) {
    fail(Status::kInvalidArgument, "workspace has {} bytes, but a call of {} rows needs {}", workspace.bytes, m,
         least_bytes);
  }
  const int64_t written_bytes = std::min(workspace.bytes, unchunked_workspace_bytes(m));
  return {"workspace", workspace.data, 1, 1, written_bytes, 0, kBufferAlignment};
}

const Plan::PlannedSet& Plan::kernel_set_of(const PackedWeights& weights) const {
  if (weights.packing == nullptr) fail(Status::kInvalidArgument, "the weights have not been packed");
  if (layout_key(weights.problem) != layout_key(problem_) || weights.ordinal != device_.ordinal) {
    fail(Status::kInvalidArgument, "the weights were packed for another plan: {}, where this one is {}",
         describe(weights.problem, weights.ordinal), describe(problem_, device_.ordinal));
  }
  if ((weights.annex.packing == nullptr) != (annex_ == nullptr)) {
    fail(Status::kInvalidArgument, "the weights were packed for another plan, with another shared expert");
  }
  const auto set = std::ranges::find(kernel_sets_, weights.packing, &KernelSet::packing);
  if (set == kernel_sets_.end()) {
    fail(Status::kInvalidArgument, "the weights were packed for another plan: as {}, where {} reads {}",
         weights.packing->name, kernel_sets_.front().kernels.front()->name, kernel_sets_.front().packing->name);
  }
  return *set;
}

const Kernel& Plan::kernel_for(const PackedWeights& weights, int64_t m) const {
  const PlannedSet& set = kernel_set_of(weights);
  const Problem problem = problem_at(m);
  return *set.kernels[set.quickest.get(problem.m, [&] {
    return std::ranges::find(set.kernels, &fastest(set.kernels, problem, device_)) - set.kernels.begin();
  })];
}

const Packing& Plan::exact_packing(const Sources& sources) const {
  for (const KernelSet& set : kernel_sets_) {
    if (sources.fit(*set.packing)) return *set.packing;
  }
  if (has_float_scales(problem_.format)) {
    fail(Status::kUnsupported,
         "a GPU cannot hold these fp8 weights: no code may be NaN, and the scales must be one for each row, or else "
         "one for each aligned tile of 32 x 32 and within a factor of 2^60 of each other");
  }
  const KernelSet& last = kernel_sets_.back();
  if (last.packing->rounding != WeightRounding::kNone) {
    fail(Status::kUnsupported,
         "kernel '{}' cannot round these weights to 8 bits: no block scale may be NaN or negative, and each row's "
         "largest times the global scale must be far inside a float's range. Leave the activations as they are",
         last.kernels.front()->name);
  }
  fail(Status::kUnsupported,
       "kernel '{}' cannot hold these weights exactly: their scales are outside what its packing {} folds for {}. "
       "A plan that forces no kernel takes any scales",
       last.kernels.front()->name, last.packing->name, name_of(problem_.dtype));
}

void Plan::check_storage(const void* storage) const {
  check_storage_alignment(storage, packed_bytes(), device_);
  if (!device_.is_cpu() && cuda::owner_of(storage) != device_.ordinal && !cuda::is_managed(storage)) {
    fail(Status::kInvalidArgument, "storage is not in the memory of the plan's device, GPU {}", device_.ordinal);
  }
}

PackedWeights Plan::attach(void* storage, int64_t tag) const {
  for (const KernelSet& set : kernel_sets_) {
    for (size_t i = 0; i < (annex_ ? annex_->kernel_sets_.size() : 1); ++i) {
      PackedWeights weights = laid_out(*set.packing, annex_ ? annex_->kernel_sets_[i].packing : nullptr);
      if (weights.tag() != tag) continue;
      check_storage_alignment(storage, weights.bytes, device_);
      weights.data = static_cast<std::byte*>(storage);
      return weights;
    }
  }
  fail(Status::kInvalidArgument, "tag is {}, so the weights were packed for another plan than this one, {}", tag,
       describe(problem_, device_.ordinal));
}

PackedWeights Plan::pack_groups(std::span<const Group> groups, void* storage,
                                std::span<const Group> annex_groups) const {
  const cuda::DeviceScope scope(device_.ordinal);
  if (storage != nullptr) check_storage(storage);
  Sources own(groups, device_);
  Sources of_annex(annex_groups, device_);
  PackedWeights weights = laid_out(exact_packing(own), annex_ ? &annex_->exact_packing(of_annex) : nullptr);
  if (storage == nullptr) weights.owned = Buffer(device_, weights.bytes);
  weights.data = storage != nullptr ? static_cast<std::byte*>(storage) : weights.owned.data();
  own.pack(*weights.packing, weights.data);
  if (annex_) of_annex.pack(*weights.annex.packing, weights.data + weights.annex.offset_bytes);
  return weights;
}

}  // namespace blockscale
