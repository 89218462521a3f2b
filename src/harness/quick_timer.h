// Times kernels on dense GEMMs and layers, thousands of calls in a minute.
//
// Unlike a workload, it builds no weights on the host and has no float64 reference. Every matrix is a view of one pool
// on the GPU, and the kernels check each other.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "harness/timer.h"
#include "ops/plan.h"
#include "reference/layers.h"

namespace blockscale {

class QuickTimer {
 public:
  // It takes memory for the largest of these problems, and up to `spare_bytes` more for copies that keep L2 cold.
  QuickTimer(const Device& gpu, Timer& timer, std::span<const Problem> problems, int64_t spare_bytes);

  void start(const Problem& problem);
  // Fails if the output is not that of the problem's first kernel.
  Timing time(const Kernel& kernel, const Tuning& cut = {});

 private:
  // Seeded weights of one format.
  struct Pool {
    Pool(Format format, int64_t weights, const Device& gpu);
    // It starts that many rows into the pool.
    Linear matrix(int64_t rows, int64_t cols, int64_t skipped = 0) const;

    ScaledMatrix whole;
    Buffer codes;
    Buffer scales;
  };

  struct DeviceRouting {
    Buffer ids;
    Buffer weights;
  };

  MoeShape shape() const { return {problem_.groups, problem_.top_k, problem_.k, problem_.n}; }
  Timing time_gemm(const Kernel& kernel, const Device& device);
  Timing time_layer(const Kernel& kernel, const Device& device);
  void make_room(const Plan& plan);
  bool holds_weights_for(const Kernel& kernel) const;
  void hold(PackedWeights weights);
  const PackedWeights& weights_at(int64_t index);
  Timing checked(const Kernel& kernel, int64_t cols, int64_t variants, const TimedCall& call);

  const Device& gpu_;
  Timer& timer_;
  int64_t pool_weights_ = 0;
  std::map<Format, Pool> pools_;
  Buffer input_;
  Buffer output_;
  Buffer workspace_;
  Buffer packed_;

  Problem problem_;
  std::vector<DeviceRouting> routings_;
  std::map<WeightRounding, reference::Values> wanted_;
  PackedWeights weights_;
  int64_t stride_ = 0;
  int64_t copies_ = 0;
};

}  // namespace blockscale
