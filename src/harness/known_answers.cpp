#include "harness/known_answers.h"

#include <algorithm>
#include <numeric>

#include "arch/cuda.h"
#include "base/error.h"
#include "base/math.h"
#include "kernels/registry.h"

namespace blockscale {
namespace {

template <class Enum>
Enum first_of(EnumSet<Enum> members) {
  std::optional<Enum> first;
  members.for_each([&](Enum member) { first = first.value_or(member); });
  return first.value();
}

// A layer as prefill runs it. Both experts get every token, so all tiles are full. Each SM gets three tasks of at least
// nine stages, which wraps the ring of a 128-slot tile twice. Even as FP4 the input is over 128 KiB, where its tensor
// map takes another form.
Case prefill_case(const Problem& operands, const Device& device) {
  constexpr MoeShape kShape{2, 2, 1152, 128};
  constexpr int64_t kTile = 128;
  constexpr int64_t kTileTasks = kShape.top_k * 2 * kShape.intermediate / kTile;  // For each 128 tokens, in gate/up.
  const int64_t tiles = std::max<int64_t>(ceil_div(int64_t{3} * device.cores, kTileTasks), 2);
  const int64_t whole_tiles = device.features.contains(Feature::kTcgen05) ? std::lcm(192, 256) : kTile;
  return {.operation = Operation::kMoe,
          .problem = operands,
          .size = {round_up(tiles * kTile, whole_tiles)},
          .model = {kCustomName, gpt_oss_layer(operands.format, kShape)}};
}

// The problems of every operation that the kernel might serve. But for prefill's, every size ends within a tile, and K
// is both an odd and an even number of chunks. The dense product's first tile has 112 rows, the most that the loops for
// partial tiles take.
std::vector<Case> packed_cases(const Kernel& kernel, const Problem& operands, const Device& device) {
  using enum Operation;
  const Preset layer{kCustomName, gpt_oss_layer(operands.format, {5, 2, 288, 160})};
  const Case small_layer{.operation = kMoe, .problem = operands, .size = {75}, .model = layer, .skew = Skew::kZipf};
  std::vector<Case> cases{{.operation = kGemm, .problem = operands, .size = {217, 328, 416}},
                          {.operation = kGroupedGemm,
                           .problem = operands,
                           .size = {137, 328, 416},
                           .groups = std::max(device.cores / 2, 2)},
                          small_layer,
                          prefill_case(operands, device)};
  if (operands.input_quant == InputQuant::kNvfp4)
    cases.emplace_back(small_layer).problem.input_quant = InputQuant::kNvfp4Static;
  if (!kernel.bits_depend_on_batch) return cases;
  // These leave most of the GPU idle, unless K is split or clusters share an expert.
  cases.push_back({.operation = kGemm, .problem = operands, .size = {21, 100, 2208}});
  for (const bool gated : {true, false}) {
    Case& few = cases.emplace_back(small_layer);
    few.size.m = gated ? 1 : 3;
    few.model.desc.shape.hidden = 1184;
    if (!gated) few.model.desc.activation = {.function = ActivationFunction::kRelu2, .gated = false};
    Case narrow = few;  // Without clusters, each of its products gets a launch.
    narrow.size.m = 1;
    narrow.model.desc.shape = {2, 1, 6208, 64};
    cases.push_back(narrow);
  }
  return cases;
}

// One tall product at a time, since a launch takes only a few of a group. The second K has its scales read in place.
std::vector<Case> matmul_cases(const Kernel& kernel, const Problem& operands, const Device& device) {
  const Format a_format = kernel.needs.a_formats.empty() ? operands.format : first_of(kernel.needs.a_formats);
  const Case product{.operation = Operation::kBlockScaledGemm, .problem = operands, .a_format = a_format};
  std::vector<Case> cases;
  for (const int64_t k : {352, 1280}) cases.emplace_back(product).size = {128 * device.cores + 9, 328, k};
  for (const auto& [of_a, of_b] : {std::pair{true, false}, {false, true}, {true, true}}) {
    if ((of_a && is_fp4(a_format)) || (of_b && is_fp4(operands.format))) continue;
    Case& point = cases.emplace_back(product);
    std::tie(point.size, point.a_columnwise, point.b_columnwise) = std::tuple(ProductSize{288, 352, 384}, of_a, of_b);
  }
  return cases;
}

std::vector<Case> candidate_cases(const Kernel& kernel, const Device& device) {
  const Needs& needs = kernel.needs;
  const Problem operands{
      .format = first_of(needs.formats), .dtype = first_of(needs.dtypes), .input_quant = first_of(needs.input_quant)};
  std::vector<Case> cases = (kernel.matmul != nullptr ? matmul_cases : packed_cases)(kernel, operands, device);
  for (Case& point : cases) point.derive_problem();
  return cases;
}

auto operands_of(const Case& point) {
  return std::tuple(point.a_format, point.problem.format, point.problem.dtype, format_of(point.problem.input_quant));
}

}  // namespace

std::vector<Case> first_use_cases(const Kernel& kernel, const Device& device) {
  std::vector<Case> cases = candidate_cases(kernel, device);
  std::erase_if(cases, [&](const Case& point) {
    return !serves(kernel, point.problem.op) ||
           (kernel.refuse != nullptr && kernel.refuse(point.problem, device) != nullptr);
  });
  if (cases.empty()) fail(Status::kInternal, "the first-use test has no problem that {} accepts", kernel.name);
  return cases;
}

void check_answer(Workload& workload, const Case& point, const Kernel& kernel) {
  const Outcome outcome = workload.measure(kernel);
  if (outcome.matches()) return;
  fail(Status::kInternal, "{} on {} {} has a relative error of {:.1e}, past the tolerance of {:.0e}", kernel.name,
       name_of(point.operation), point.label(0), outcome.rel_error, outcome.tolerance);
}

void KnownAnswers::check(const Kernel& kernel) {
  const std::vector<Case> cases = first_use_cases(kernel, settings_.device);
  kept_.remove_if([&](const Kept& kept) { return operands_of(kept.point) != operands_of(cases.front()); });
  for (const Case& point : cases) {
    auto kept = std::ranges::find(kept_, point, &Kept::point);
    if (kept == kept_.end()) {
      kept = kept_.emplace(kept, point);
      kept->workload = make_workload(kept->point, settings_);
    }
    check_answer(*kept->workload, kept->point, kernel);
  }
  // Floors run it outside of any child process, once this kernel is trusted.
  if (kernel.probe == nullptr) return;
  cuda::check(kernel.probe->launch(2, settings_.device, nullptr), "launching its MMAs' probe");
  cuda::finish_unless_captured(nullptr);
}

}  // namespace blockscale
