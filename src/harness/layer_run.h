// One batch through one layer on one device: run, checked against the reference, and timed beside its floor.
#pragma once

#include <cstdint>
#include <vector>

#include "harness/batch.h"
#include "harness/reference_output.h"
#include "harness/timer.h"
#include "ops/moe.h"

namespace blockscale {

// The bytes of an expert's codes and scales, as a checkpoint holds them.
int64_t source_bytes(const Expert& expert);

// Packed weights, then the copies of them that timing has needed so far.
using WeightCopies = std::vector<PackedWeights>;

class LayerRun {
 public:
  // Timed calls take turns among `routings`. The first of them is the one that is checked.
  LayerRun(const Layer& layer, const Device& device, Timer& timer, const HiddenStates& input,
           std::vector<Routing> routings, InputQuant input_quant = {});

  // One call, into a poisoned output and workspace.
  void run(const MoePlan& plan, const PackedWeights& weights);
  // After run(), with the same plan. It checks the output of the last timed call too.
  Timing time(const MoePlan& plan, WeightCopies& copies, const Repeats& repeats = {});
  Floor measure_floor(WeightCopies& copies, const MmaProbe* probe);

  const HiddenStates& output() const { return output_; }
  const ReferenceOutput& reference() const { return reference_; }
  // The worst since run() began. Infinite if any part of the output was left unwritten.
  double rel_error() const { return rel_error_; }
  bool matches() const { return rel_error_ <= reference_.tolerance(); }
  // The mean over the routings.
  double routed_experts_in_use() const;
  // The codes and scales of those experts, and the arithmetic on them.
  int64_t weight_bytes() const { return bytes_in_use(routed_experts_in_use()); }
  double flops() const;

 private:
  struct DeviceRouting {
    Buffer ids;
    Buffer weights;
    Buffer shared_weights;
  };

  void call(const MoePlan& plan, const PackedWeights& weights, const DeviceRouting& routing, void* stream) const;
  int64_t bytes_in_use(double routed_experts) const;
  int64_t make_copies(WeightCopies& copies) const;

  const Layer& layer_;
  Device device_;
  Timer& timer_;
  std::vector<Routing> routings_;
  ReferenceOutput reference_;
  HiddenStates output_;
  double rel_error_ = 0;

  Buffer device_input_;
  Buffer device_output_;
  std::vector<DeviceRouting> device_routings_;
  Buffer workspace_;
};

}  // namespace blockscale
