// Unlike `blockscale bench`, this builds no weights on the host and has no float64 reference, so that thousands of
// calls take a minute. Every matrix is a view of one pool on the GPU, and the kernels check each other.
#include "fit/measure.h"

#include <map>

#include "base/error.h"
#include "harness/batch.h"
#include "harness/checks.h"
#include "harness/seeded_weights.h"
#include "harness/timer.h"
#include "kernels/registry.h"
#include "ops/gemm.h"
#include "ops/moe.h"

namespace blockscale::fit {
namespace {

constexpr int64_t kPoolSide = 23168;  // It has as many weights as the largest of seeded_problems.
constexpr int64_t kMostValues = int64_t{1} << 27;
constexpr int64_t kPackedBytes = int64_t{16} << 30;
constexpr int64_t kRoutings = 4;

Buffer copy_to(const Device& device, const void* data, int64_t bytes) {
  Buffer buffer(device, bytes);
  copy_bytes(device, buffer.data(), data, bytes);
  return buffer;
}

class WeightPool {
 public:
  WeightPool(Format format, const Device& gpu) {
    const SeededMatrices seeded = seeded_matrices(format, kPoolSide, kPoolSide, 1, 0.02, 0);
    whole_ = seeded.linears.front().weight;
    codes_ = copy_to(gpu, whole_.codes, kPoolSide * whole_.codes_stride_bytes);
    scales_ = copy_to(gpu, whole_.scales, kPoolSide * whole_.scales_stride_bytes);
  }

  // It starts that many rows into the pool.
  Linear matrix(int64_t rows, int64_t cols, int64_t skipped = 0) const {
    if ((skipped + rows) * cols > kPoolSide * kPoolSide)
      fail(Status::kInvalidArgument, "{} x {} weights are too many", rows, cols);
    const Format format = whole_.format;
    return {{format, rows, cols, codes_.as<uint8_t>() + skipped * code_bytes(format, cols), code_bytes(format, cols),
             scales_.as<uint8_t>() + skipped * blocks_in(format, cols), blocks_in(format, cols), ScaleLayout::kLinear,
             whole_.global_scale}};
  }

 private:
  ScaledMatrix whole_;
  Buffer codes_;
  Buffer scales_;
};

// A kernel's own cut, and then the `count` next best by its estimate. Those that it ignores give the same estimate.
std::vector<Tuning> cuts_of(const Kernel& kernel, const Problem& problem, Device device, int count) {
  constexpr double kMostSlowdown = 1.3;
  const double own_us = kernel.estimate_us(problem, device);
  std::map<double, Tuning> by_estimate;
  for (int64_t tiles = 1; problem.op == Op::kGemm && count > 0 && tiles <= ceil_div(problem.m, 8); ++tiles) {
    for (int32_t ctas = 1; ctas <= 8; ++ctas) {
      device.tuning = {.tile_slots = static_cast<int32_t>(ceil_div(problem.m, tiles)), .cluster_ctas = ctas};
      const double us = kernel.estimate_us(problem, device);
      if (us >= own_us && us < kMostSlowdown * own_us) by_estimate.emplace(us, device.tuning);
    }
  }
  // The first is its own, by name, so that the sample keeps its meaning under other constants.
  std::vector<Tuning> cuts;
  for (const auto& [us, cut] : by_estimate) {
    if (std::ssize(cuts) <= count) cuts.push_back(cut);
  }
  return cuts.empty() ? std::vector<Tuning>(1) : cuts;
}

class Bench {
 public:
  Bench() {
    const HiddenStates states = seeded_states(DType::kBf16, kMostValues >> 14, 1 << 14);
    input_ = copy_to(gpu_, states.values.data(), states.values.bytes());
  }

  const Device& gpu() const { return gpu_; }

  void start(const Problem& problem) {
    if (problem.m * std::max(problem.k, problem.n / 2) > kMostValues)
      fail(Status::kInvalidArgument, "{} has too many rows", to_json(problem).dump());
    problem_ = problem;
    wanted_.clear();
    routings_.clear();
    for (int64_t seed = 0; problem.op == Op::kMoe && seed < kRoutings; ++seed) {
      const Routing routing = seeded_routing(shape(), problem.m, Skew::kUniform, seed);
      const int64_t bytes = std::ssize(routing.ids) * int64_t{sizeof(float)};
      routings_.push_back({copy_to(gpu_, routing.ids.data(), bytes), copy_to(gpu_, routing.weights.data(), bytes)});
    }
  }

  double time_us(const Kernel& kernel, const Tuning& cut) {
    Device device = gpu_;
    device.tuning = cut;
    const WeightPool& pool = pools_.try_emplace(problem_.format, problem_.format, gpu_).first->second;
    return problem_.op == Op::kGemm ? time_gemm(kernel, device, pool) : time_layer(kernel, device, pool);
  }

 private:
  struct DeviceRouting {
    Buffer ids;
    Buffer weights;
  };

  MoeShape shape() const { return {problem_.groups, problem_.top_k, problem_.k, problem_.n}; }

  double time_gemm(const Kernel& kernel, const Device& device, const WeightPool& pool) {
    const Problem& gemm = problem_;
    const GemmPlan plan(device, {gemm.format, gemm.dtype, gemm.n, gemm.k, 0, false, gemm.input_quant}, kernel.name);
    const Linear linear = pool.matrix(gemm.n, gemm.k);
    pack_unless_held(kernel, [&] { return plan.pack({&linear, 1}, packed_.data()); });
    return checked_us(kernel, gemm.n, copies_, [&](int64_t index, void* stream) {
      plan.run(
          weights_at(index),
          {.m = gemm.m, .input = input_.data(), .output = output_.data(), .workspace = workspace(), .stream = stream});
    });
  }

  double time_layer(const Kernel& kernel, const Device& device, const WeightPool& pool) {
    const Problem& layer = problem_;
    const MoePlan plan(device, {.format = layer.format, .shape = shape(), .input_quant = layer.input_quant},
                       kernel.name);
    const Expert expert{pool.matrix(layer.n, layer.k), pool.matrix(layer.n, layer.k, layer.n),
                        pool.matrix(layer.k, layer.n)};
    pack_unless_held(kernel, [&] { return plan.pack(std::vector(layer.groups, expert), packed_.data()); });
    return checked_us(kernel, layer.k, copies_ * kRoutings, [&](int64_t index, void* stream) {
      const DeviceRouting& routing = routings_[(index / copies_ + index % copies_) % kRoutings];
      plan.run(weights_at(index), {.tokens = layer.m,
                                   .input = input_.data(),
                                   .output = output_.data(),
                                   .topk_ids = routing.ids.data(),
                                   .topk_weights = routing.weights.as<float>(),
                                   .workspace = workspace(),
                                   .stream = stream});
    });
  }

  // With enough copies that the weights in use never stay in L2.
  template <class Pack>
  void pack_unless_held(const Kernel& kernel, Pack pack) {
    const auto key = [](const Problem& of) { return std::tie(of.op, of.format, of.n, of.k, of.groups); };
    if (weights_.packing == kernel.packing && key(weights_.problem) == key(problem_)) return;
    weights_ = pack();
    stride_ = round_up(weights_.bytes, kBufferAlignment);
    const int64_t least_used = weights_.bytes / problem_.groups * std::max<int64_t>(problem_.top_k * kRoutings, 1);
    copies_ =
        std::min(ceil_div(timer_->cold_cache_policy().bytes_between_uses, least_used) + 1, kPackedBytes / stride_);
    for (int64_t made = 1; made < copies_; made *= 2)
      copy_bytes(gpu_, packed_.data() + made * stride_, packed_.data(), std::min(made, copies_ - made) * stride_);
  }

  const PackedWeights& weights_at(int64_t index) {
    weights_.data = packed_.data() + index % copies_ * stride_;
    return weights_;
  }

  Workspace workspace() const { return {workspace_.data(), workspace_.bytes()}; }

  // The output's first, middle and last rows must be those of the first kernel that rounds the weights alike.
  double checked_us(const Kernel& kernel, int64_t cols, int64_t variants, const TimedCall& call) {
    constexpr double kBurstUs = 3000;
    const HiddenStates rows(problem_.dtype, 3, cols);
    timer_->fill(output_.data(), kPoison, problem_.m * rows.row_bytes());
    const Timing timing = timer_->time(variants, call, {.burst_us = kBurstUs});
    for (int64_t row = 0; row < rows.tokens; ++row) {
      copy_bytes(gpu_, rows.values.data() + row * rows.row_bytes(),
                 output_.data() + row * (problem_.m - 1) / 2 * rows.row_bytes(), rows.row_bytes());
    }
    const reference::Values got = read_values(rows.values.data(), rows.dtype, 0, rows.tokens * cols);
    const double error =
        reference::relative_error(got, wanted_.try_emplace(kernel.packing->rounding, got).first->second);
    const double tolerance = tolerance_of(problem_.dtype) * (problem_.input_quant == InputQuant::kAsGiven ? 1 : 2);
    if (error > tolerance)
      fail(Status::kInternal, "{} is {} from the first kernel on {}", kernel.name, error, to_json(problem_).dump());
    return timing.median_us;
  }

  const Device& gpu_ = cuda_device(0);
  std::unique_ptr<Timer> timer_ = make_timer(gpu_);
  std::map<Format, WeightPool> pools_;
  Buffer input_;
  Buffer output_{gpu_, 4 * kMostValues};
  Buffer workspace_{gpu_, int64_t{4} << 30};
  Buffer packed_{gpu_, kPackedBytes};

  Problem problem_;
  std::vector<DeviceRouting> routings_;
  std::map<WeightRounding, reference::Values> wanted_;
  PackedWeights weights_;
  int64_t stride_ = 0;
  int64_t copies_ = 0;
};

}  // namespace

void measure(std::span<const Problem> problems, std::string_view prefix, int other_cuts) {
  constexpr double kHopeless = 2.5;  // A kernel that is estimated this much slower than another is not timed.
  Bench bench;
  fmt::print("{}\n", to_json(bench.gpu()).dump());
  for (const Problem& problem : problems) {
    std::vector<const Kernel*> kernels = supported_kernels(problem, bench.gpu());
    std::erase_if(kernels, [&](const Kernel* one) { return !one->name.starts_with(prefix) || !one->estimate_us; });
    if (kernels.empty()) continue;
    kernels = ranked_kernel_sets(kernels, problem, bench.gpu(), false).front().kernels;
    const double least_us = fastest(kernels, problem, bench.gpu()).estimate_us(problem, bench.gpu());
    bench.start(problem);
    for (const Kernel* kernel : kernels) {
      if (kernel->estimate_us(problem, bench.gpu()) > kHopeless * least_us) continue;
      for (const Tuning& cut : cuts_of(*kernel, problem, bench.gpu(), other_cuts))
        fmt::print("{}\n",
                   to_json(Sample{problem, std::string(kernel->name), cut, bench.time_us(*kernel, cut)}).dump());
    }
    std::fflush(stdout);
  }
}

}  // namespace blockscale::fit
