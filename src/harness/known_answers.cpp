#include "harness/known_answers.h"

#include <algorithm>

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
  return {.operation = Operation::kMoe,
          .problem = operands,
          .size = {tiles * kTile},
          .model = {kCustomName, gpt_oss_layer(operands.format, kShape)}};
}

// The problems of every operation that a kernel with these needs might serve. But for prefill's, every size ends within
// a tile. The dense product's first tile has 112 rows, the most that the loops for partial tiles take.
std::vector<Case> candidate_cases(const Needs& needs, const Device& device) {
  using enum Operation;
  const Problem operands{
      .format = first_of(needs.formats), .dtype = first_of(needs.dtypes), .input_quant = first_of(needs.input_quant)};
  const Preset layer{kCustomName, gpt_oss_layer(operands.format, {5, 2, 288, 160})};
  const int64_t tall = 128 * device.cores + 9;
  std::vector<Case> cases{{.operation = kGemm, .problem = operands, .size = {217, 328, 416}},
                          {.operation = kGroupedGemm,
                           .problem = operands,
                           .size = {137, 328, 416},
                           .groups = std::max(device.cores / 2, 2)},
                          {.operation = kMoe, .problem = operands, .size = {75}, .model = layer, .skew = Skew::kZipf},
                          prefill_case(operands, device)};
  // One tall product, since a launch takes only a few of a group. The second K has its scales read in place.
  const Format a_format = needs.a_formats.empty() ? operands.format : first_of(needs.a_formats);
  for (const int64_t k : {416, 1280}) {
    cases.push_back({.operation = kBlockScaledGemm, .problem = operands, .size = {tall, 328, k}, .a_format = a_format});
  }
  if (has_float_scales(operands.format))
    std::erase_if(cases, [](const Case& point) { return point.a_format.has_value(); });
  for (Case& point : cases) point.derive_problem();
  return cases;
}

auto key_of(const Case& point) {
  return std::tie(point.operation, point.size, point.a_format, point.problem.format, point.problem.dtype,
                  point.problem.input_quant);
}

}  // namespace

std::vector<Case> first_use_cases(const Kernel& kernel, const Device& device) {
  std::vector<Case> cases = candidate_cases(kernel.needs, device);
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
  if (!std::ranges::equal(kept_, cases, {}, [](const Kept& kept) { return key_of(kept.point); }, key_of)) {
    kept_.clear();
    for (const Case& point : cases) {
      Kept& kept = kept_.emplace_back(point);
      kept.workload = make_workload(kept.point, settings_);
    }
  }
  for (const Kept& kept : kept_) check_answer(*kept.workload, kept.point, kernel);
}

}  // namespace blockscale
