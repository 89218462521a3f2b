#include "cli/known_answers.h"

#include "base/error.h"

namespace blockscale::cli {
namespace {

template <class Enum>
Enum first_of(EnumSet<Enum> members) {
  std::optional<Enum> first;
  members.for_each([&](Enum member) { first = first.value_or(member); });
  return first.value();
}

// Every size ends within a tile, and each SM gets several tasks.
std::vector<Case> cases_for(const Kernel& kernel, const Device& device) {
  const Needs& needs = kernel.needs;
  ProblemFlags flags{.m = {"137"},
                     .n = {"328"},
                     .k = {"416"},
                     .groups = {std::to_string(std::max(device.cores / 2, 2))},
                     .dtype = first_of(needs.dtypes)};
  if (kernel.matmul != nullptr) {
    flags.operations = {"block_scaled_gemm"};
    // One tall product, since a launch takes only a few of a group. The second K has its scales read in place.
    flags.m = {std::to_string(128 * device.cores + 9)};
    flags.k = {"416", "1280"};
    flags.groups = {};
    return cases_of(flags, {.formats = {{first_of(needs.a_formats), first_of(needs.formats)}}});
  }
  flags.operations = {"grouped_gemm"};
  flags.formats = {std::string(name_of(first_of(needs.formats)))};
  flags.activations = first_of(needs.activations);
  std::vector<Case> cases = cases_of(flags, {});

  Case layer{.operation = Operation::kMoe, .size = {75, 160, 288}, .skew = Skew::kZipf};
  layer.model = {"a small layer", first_of(needs.formats), {5, 2, layer.size.k, layer.size.n}, kClampedSwiglu, true};
  layer.problem = layer.model.problem(*flags.dtype, layer.size.m, flags.activations);
  cases.push_back(layer);
  return cases;
}

auto operands_of(const Case& point) {
  return std::tie(point.a_format, point.problem.format, point.problem.dtype, point.problem.activations);
}

}  // namespace

void check_answer(Workload& workload, const Case& point, const Kernel& kernel) {
  const Outcome outcome = workload.measure(kernel);
  if (outcome.matches()) return;
  fail(Status::kInternal, "{} on {} {} has a relative error of {:.1e}, past the tolerance of {:.0e}", kernel.name,
       name_of(point.operation), point.label(0), outcome.rel_error, outcome.tolerance);
}

void KnownAnswers::check(const Kernel& kernel) {
  const std::vector<Case> cases = cases_for(kernel, rig_.device);
  if (kept_.empty() || operands_of(kept_.front().point) != operands_of(cases.front())) {
    kept_.clear();
    for (const Case& point : cases) {
      Kept& kept = kept_.emplace_back(point);
      kept.workload = make_workload(kept.point, rig_);
    }
  }
  for (const Kept& kept : kept_) check_answer(*kept.workload, kept.point, kernel);
}

}  // namespace blockscale::cli
