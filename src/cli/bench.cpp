// blockscale bench: a checked, timed row for each model, batch size and kernel.
#include "cli/bench.h"

#include <fmt/ranges.h>
#include <fnmatch.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <map>

#include "base/error.h"
#include "cli/device_flag.h"
#include "cli/models.h"
#include "cli/trial.h"
#include "kernels/registry.h"

namespace blockscale::cli {
namespace {

constexpr int kRoutings = 4;

Skew skew_named(std::string_view name) {
  if (name == "zipf") return Skew::kZipf;
  return name == "hot" ? Skew::kHot : Skew::kUniform;
}

DType dtype_named(std::string_view name) {
  if (name == "f32") return DType::kF32;
  return name == "f16" ? DType::kF16 : DType::kBf16;
}

std::vector<int64_t> default_tokens(const Device& device) {
  if (device.is_cpu()) return {1, 4, 16, 64};
  return {1, 4, 16, 64, 256, 1024, 4096, 8192};
}

// One model's layer, packed once for each packing that is asked for.
class PackedLayer {
 public:
  PackedLayer(const Model& model, const MoeDesc& desc, const Device& device)
      : layer_(seeded_layer(model)), desc_(desc), plan_(device, desc_) {
    PackedWeights weights = plan_.pack(layer_.experts);
    chosen_ = weights.packing;
    copies_[chosen_].push_back(std::move(weights));
  }

  const Layer& layer() const { return layer_; }
  MoePlan plan_forcing(const Kernel& kernel) const { return {plan_.device(), desc_, kernel.name}; }
  const Kernel& selected(int64_t tokens) const { return plan_.kernel_for(copies_.at(chosen_).front(), tokens); }

  WeightCopies& weights_for(const Kernel& kernel) {
    WeightCopies& copies = copies_[kernel.packing];
    if (copies.empty()) copies.push_back(plan_forcing(kernel).pack(layer_.experts));
    return copies;
  }

 private:
  Layer layer_;
  MoeDesc desc_;
  MoePlan plan_;
  const Packing* chosen_ = nullptr;
  std::map<const Packing*, WeightCopies> copies_;
};

class Sweep {
 public:
  Sweep(const BenchOptions& options, const Device& device)
      : options_(options),
        dtype_(dtype_named(options.dtype)),
        device_(device),
        meter_(make_meter(device, dtype_, options.activations)) {}

  ExitStatus run() {
    for (const std::string& name : options_.models) {
      const Model& model = find_model(name);
      // A filter may be meant for another model's format.
      if (options_.kernels.empty() || !matching_kernels(model).empty()) run_model(model);
    }
    if (rows_.empty()) {
      fail(Status::kInvalidArgument,
           "--kernels={} matches no kernel that can run these models on {}; --kernels='*' runs all",
           fmt::join(options_.kernels, ","), device_.name);
    }
    if (options_.json) {
      print_json(Json::Object{{"device", device_.name}, {"tflops", meter_->flops_per_us() / 1e6}, {"rows", rows_}});
    }
    if (mismatches_ == 0) return kDone;
    fmt::print(stderr, "blockscale: {} of {} rows do not match the reference\n", mismatches_, rows_.size());
    return kFailed;
  }

 private:
  std::vector<const Kernel*> matching_kernels(const Model& model) const {
    std::vector<const Kernel*> kernels = supported_kernels(model.problem(dtype_, 1, options_.activations), device_);
    std::erase_if(kernels, [&](const Kernel* kernel) {
      return std::ranges::none_of(options_.kernels, [name = std::string(kernel->name)](const std::string& glob) {
        return fnmatch(glob.c_str(), name.c_str(), 0) == 0;
      });
    });
    return kernels;
  }

  void run_model(const Model& model) {
    PackedLayer packed(model, model.desc(dtype_, options_.activations), device_);
    for (const int64_t tokens : options_.tokens.empty() ? default_tokens(device_) : options_.tokens) {
      std::vector<Routing> routings;
      for (int seed = 0; seed < kRoutings; ++seed) {
        routings.push_back(seeded_routing(model.shape, tokens, skew_named(options_.routing), seed));
      }
      Trial trial(packed.layer(), device_, *meter_, seeded_states(dtype_, tokens, model.shape.hidden),
                  std::move(routings), options_.activations);
      const Kernel* const selected = &packed.selected(tokens);
      const Floor floor = trial.measure_floor(packed.weights_for(*selected));
      for (const Kernel* kernel : options_.kernels.empty() ? std::vector{selected} : matching_kernels(model)) {
        const MoePlan plan = packed.plan_forcing(*kernel);
        WeightCopies& copies = packed.weights_for(*kernel);
        trial.run(plan, copies.front());
        const double us = trial.time_us(plan, copies);
        const double estimate = estimate_us(*kernel, model.problem(dtype_, tokens, options_.activations), device_);
        add_row({model.name, tokens, kernel->name, kernel == selected, us, floor.us(), estimate}, trial);
      }
    }
  }

  struct Row {
    std::string_view model;
    int64_t tokens;
    std::string_view kernel;
    bool selected;
    double us;
    double floor_us;
    double estimate_us;
  };

  void add_row(const Row& row, const Trial& trial) {
    if (!options_.json) {
      print_row(stdout, row, trial);
    } else if (isatty(STDERR_FILENO) != 0) {
      print_row(stderr, row, trial);
    }
    if (!trial.matches()) ++mismatches_;
    rows_.emplace_back(Json::Object{{"suite", options_.operation},
                                    {"case", row.model},
                                    {"size", row.tokens},
                                    {"activations", name_of(dtype_, options_.activations)},
                                    {"routing", options_.routing},
                                    {"experts_in_use", trial.routed_experts_in_use()},
                                    {"kernel", row.kernel},
                                    {"selected", row.selected},
                                    {"us", row.us},
                                    {"floor_us", row.floor_us},
                                    {"estimate_us", row.estimate_us},
                                    {"rel_error", trial.rel_error()},
                                    {"ok", trial.matches()}});
  }

  void print_row(std::FILE* file, const Row& row, const Trial& trial) {
    if (rows_.empty()) {
      fmt::print(file, "{}: {:.4g} TFLOP/s measured; {} activations, {} routing; * marks the selected kernel\n",
                 device_.name, meter_->flops_per_us() / 1e6, name_of(dtype_, options_.activations), options_.routing);
      fmt::print(file, "{:<12} {:>6} {:>7} {:>9} {:>9} {:>7} {:>11} {:>9}   kernel\n", "model", "tokens", "experts",
                 "us", "floor_us", "x floor", "estimate_us", "rel_error");
    }
    fmt::print(file, "{:<12} {:>6} {:>7.0f} {:>9.1f} {:>9.1f} {:>7.2f} {:>11.1f} {:>9.1e} {} {}{}\n", row.model,
               row.tokens, trial.routed_experts_in_use(), row.us, row.floor_us, row.us / row.floor_us, row.estimate_us,
               trial.rel_error(), row.selected ? '*' : ' ', row.kernel, trial.matches() ? "" : "  MISMATCH");
    std::fflush(file);
  }

  const BenchOptions& options_;
  DType dtype_;
  Device device_;
  std::unique_ptr<Meter> meter_;
  Json::Array rows_;
  int64_t mismatches_ = 0;
};

}  // namespace

ExitStatus bench(const BenchOptions& options) {
  const MoeDesc first = find_model(options.models.front()).desc(dtype_named(options.dtype), options.activations);
  return Sweep(options, choose_device(options.device, first)).run();
}

}  // namespace blockscale::cli
