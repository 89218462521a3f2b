// A whole mixture-of-experts layer, from the hidden states, ids and weights to the summed output.
#include <map>
#include <tuple>

#include "cli/profiler/workload.h"
#include "cli/trial.h"

namespace blockscale::cli {
namespace {

constexpr int kRoutings = 4;

auto weights_key(const Case& point) {
  const Model& model = point.model;
  const MoeShape& shape = model.shape;
  return std::tie(point.operation, model.name, model.format, shape.experts, shape.top_k, shape.hidden,
                  shape.intermediate);
}

class MoeWorkload final : public Workload {
 public:
  MoeWorkload(const Case& point, const Rig& rig) : point_(point), rig_(rig), layer_(seeded_layer(point.model)) {
    seed_batch(point);
  }

  bool reuse_for(const Case& point) override {
    if (weights_key(point) != weights_key(point_)) return false;
    seed_batch(point);
    return true;
  }

  Cost cost() const override { return {trial_->weight_bytes(), trial_->flops()}; }
  std::optional<double> experts_in_use() const override { return trial_->routed_experts_in_use(); }

  Outcome measure(const Kernel& kernel) override {
    const MoePlan plan(rig_.device, point_.model.desc(point_.problem.dtype, point_.problem.activations), kernel.name);
    WeightCopies& copies = packed_[kernel.packing];
    if (copies.empty()) copies.push_back(plan.pack(layer_.experts));
    trial_->run(plan, copies.front());
    const Timing timing = rig_.repeats ? trial_->time(plan, copies, *rig_.repeats) : Timing{};
    return {timing, trial_->rel_error(), trial_->answer().tolerance()};
  }

 private:
  void seed_batch(const Case& point) {
    const Problem& problem = point.problem;
    std::vector<Routing> routings;
    for (int seed = 0; seed < kRoutings; ++seed) {
      routings.push_back(seeded_routing(layer_.shape, problem.m, point.skew, seed));
    }
    trial_.emplace(layer_, rig_.device, rig_.meter, seeded_states(problem.dtype, problem.m, problem.k),
                   std::move(routings), problem.activations);
  }

  const Case& point_;  // The first. Later ones have the same weights.
  const Rig& rig_;
  Layer layer_;
  std::map<const Packing*, WeightCopies> packed_;
  std::optional<Trial> trial_;
};

}  // namespace

std::unique_ptr<Workload> make_moe_workload(const Case& point, const Rig& rig) {
  return std::make_unique<MoeWorkload>(point, rig);
}

}  // namespace blockscale::cli
