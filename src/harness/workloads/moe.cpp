// A whole mixture-of-experts layer, from the hidden states, ids and weights to the summed output.
#include <map>
#include <tuple>

#include "harness/layer_run.h"
#include "harness/seeded_weights.h"
#include "harness/workloads/workload.h"

namespace blockscale {
namespace {

constexpr int kRoutings = 4;

auto weights_key(const Case& point) {
  const Preset& model = point.model;
  const MoeShape& shape = model.desc.shape;
  return std::tie(point.operation, model.name, model.desc.format, shape.experts, shape.top_k, shape.hidden,
                  shape.intermediate);
}

class MoeWorkload final : public Workload {
 public:
  MoeWorkload(const Case& point, const RunSettings& settings)
      : point_(point), settings_(settings), layer_(seeded_layer(point.model)) {
    seed_batch(point);
  }

  bool reuse_for(const Case& point) override {
    if (weights_key(point) != weights_key(point_)) return false;
    seed_batch(point);
    return true;
  }

  Cost cost() const override { return {layer_run_->weight_bytes(), layer_run_->flops()}; }
  std::optional<double> experts_in_use() const override { return layer_run_->routed_experts_in_use(); }

  Outcome measure(const Kernel& kernel) override {
    const MoePlan plan(settings_.device, point_.model.desc.with_input(point_.problem.dtype, point_.problem.input_quant),
                       kernel.name);
    WeightCopies& copies = packed_[kernel.packing];
    if (copies.empty()) copies.push_back(plan.pack(layer_.experts));
    layer_run_->run(plan, copies.front());
    const Timing timing = settings_.repeats ? layer_run_->time(plan, copies, *settings_.repeats) : Timing{};
    return {timing, layer_run_->rel_error(), layer_run_->reference().tolerance()};
  }

 private:
  void seed_batch(const Case& point) {
    const Problem& problem = point.problem;
    std::vector<Routing> routings;
    for (int seed = 0; seed < kRoutings; ++seed) {
      routings.push_back(seeded_routing(layer_.desc.shape, problem.m, point.skew, seed));
    }
    layer_run_.emplace(layer_, settings_.device, settings_.timer, seeded_states(problem.dtype, problem.m, problem.k),
                       std::move(routings), problem.input_quant);
  }

  const Case& point_;  // The first. Later ones have the same weights.
  const RunSettings& settings_;
  Layer layer_;
  std::map<const Packing*, WeightCopies> packed_;
  std::optional<LayerRun> layer_run_;
};

}  // namespace

std::unique_ptr<Workload> make_moe_workload(const Case& point, const RunSettings& settings) {
  return std::make_unique<MoeWorkload>(point, settings);
}

}  // namespace blockscale
