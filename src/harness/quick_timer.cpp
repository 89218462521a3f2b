#include "harness/quick_timer.h"

#include "base/error.h"
#include "harness/batch.h"
#include "harness/checks.h"
#include "harness/seeded_weights.h"
#include "kernels/registry.h"
#include "ops/gemm.h"
#include "ops/moe.h"

namespace blockscale {
namespace {

constexpr int64_t kRoutings = 4;
constexpr int64_t kSeededWidth = 4096;

Buffer copy_to(const Device& device, const void* data, int64_t bytes) {
  Buffer buffer(device, bytes);
  copy_bytes(device, buffer.data(), data, bytes);
  return buffer;
}

void grow(Buffer& buffer, int64_t bytes, const Device& device) {
  if (bytes <= buffer.bytes()) return;
  buffer = {};
  buffer = Buffer(device, bytes);
}

int64_t output_cols(const Problem& problem) { return problem.op == Op::kMoe ? problem.k : problem.n; }

}  // namespace

QuickTimer::Pool::Pool(Format format, int64_t weights, const Device& gpu) {
  const int64_t rows = ceil_div(weights, kSeededWidth);
  const SeededMatrices seeded = seeded_matrices(format, rows, kSeededWidth, 1, 0.02, 0);
  whole = seeded.linears.front().weight;
  codes = copy_to(gpu, whole.codes, rows * whole.codes_stride_bytes);
  // Only the host prepares float scales for packing. They are all 1 here, so that they suit any shape.
  const std::vector<float> ones(has_float_scales(format) ? rows * whole.blocks() : 0, 1);
  const void* const source = ones.empty() ? static_cast<const void*>(whole.scales) : ones.data();
  scales = copy_to(ones.empty() ? gpu : cpu_device(), source, rows * whole.row_scale_bytes());
}

Linear QuickTimer::Pool::matrix(int64_t rows, int64_t cols, int64_t skipped) const {
  ScaledMatrix view{.format = whole.format, .rows = rows, .cols = cols, .global_scale = whole.global_scale};
  view.codes_stride_bytes = code_bytes(view.format, cols);
  view.scales_stride_bytes = view.row_scale_bytes();
  view.codes = codes.as<uint8_t>() + skipped * view.codes_stride_bytes;
  view.scales = scales.as<uint8_t>() + skipped * view.scales_stride_bytes;
  return {view};
}

QuickTimer::QuickTimer(const Device& gpu, Timer& timer, std::span<const Problem> problems, int64_t spare_bytes)
    : gpu_(gpu), timer_(timer), packed_(gpu, spare_bytes) {
  int64_t inputs = 1;
  for (const Problem& problem : problems) {
    pool_weights_ = std::max(pool_weights_, (problem.op == Op::kMoe ? 2 : 1) * problem.n * problem.k);
    inputs = std::max(inputs, problem.m * problem.k);
  }
  const HiddenStates states = seeded_states(DType::kBf16, ceil_div(inputs, kSeededWidth), kSeededWidth);
  input_ = copy_to(gpu, states.values.data(), states.values.bytes());
}

void QuickTimer::start(const Problem& problem) {
  problem_ = problem;
  pools_.try_emplace(problem.format, problem.format, pool_weights_, gpu_);
  grow(output_, problem.m * output_cols(problem) * dtype_bytes(problem.dtype), gpu_);
  wanted_.clear();
  routings_.clear();
  for (int64_t seed = 0; problem.op == Op::kMoe && seed < kRoutings; ++seed) {
    const Routing routing = seeded_routing(shape(), problem.m, Skew::kUniform, seed);
    const int64_t bytes = std::ssize(routing.ids) * int64_t{sizeof(float)};
    routings_.push_back({copy_to(gpu_, routing.ids.data(), bytes), copy_to(gpu_, routing.weights.data(), bytes)});
  }
}

Timing QuickTimer::time(const Kernel& kernel, const Tuning& cut) {
  Device device = gpu_;
  device.tuning = cut;
  return problem_.op == Op::kGemm ? time_gemm(kernel, device) : time_layer(kernel, device);
}

Timing QuickTimer::time_gemm(const Kernel& kernel, const Device& device) {
  const Problem& gemm = problem_;
  const GemmPlan plan(device, {gemm.format, gemm.dtype, gemm.n, gemm.k, 0, false, gemm.input_quant}, kernel.name);
  make_room(plan);
  const Linear linear = pools_.at(gemm.format).matrix(gemm.n, gemm.k);
  if (!holds_weights_for(kernel)) hold(plan.pack({&linear, 1}, packed_.data()));
  return checked(kernel, gemm.n, copies_, [&](int64_t index, void* stream) {
    plan.run(weights_at(index), {.m = gemm.m,
                                 .input = input_.data(),
                                 .output = output_.data(),
                                 .workspace = {workspace_.data(), workspace_.bytes()},
                                 .stream = stream});
  });
}

Timing QuickTimer::time_layer(const Kernel& kernel, const Device& device) {
  const Problem& layer = problem_;
  const MoePlan plan(device, {.format = layer.format, .shape = shape(), .input_quant = layer.input_quant}, kernel.name);
  make_room(plan);
  const Pool& pool = pools_.at(layer.format);
  const Expert expert{pool.matrix(layer.n, layer.k), pool.matrix(layer.n, layer.k, layer.n),
                      pool.matrix(layer.k, layer.n)};
  if (!holds_weights_for(kernel)) hold(plan.pack(std::vector(layer.groups, expert), packed_.data()));
  return checked(kernel, layer.k, copies_ * kRoutings, [&](int64_t index, void* stream) {
    const DeviceRouting& routing = routings_[(index / copies_ + index % copies_) % kRoutings];
    plan.run(weights_at(index), {.tokens = layer.m,
                                 .input = input_.data(),
                                 .output = output_.data(),
                                 .topk_ids = routing.ids.data(),
                                 .topk_weights = routing.weights.as<float>(),
                                 .workspace = {workspace_.data(), workspace_.bytes()},
                                 .stream = stream});
  });
}

void QuickTimer::make_room(const Plan& plan) {
  grow(workspace_, plan.unchunked_workspace_bytes(problem_.m), gpu_);
  const int64_t bytes = round_up(plan.packed_bytes(), kBufferAlignment);
  if (bytes > packed_.bytes()) weights_ = {};
  grow(packed_, bytes, gpu_);
}

bool QuickTimer::holds_weights_for(const Kernel& kernel) const {
  const auto key = [](const Problem& of) { return std::tie(of.op, of.format, of.n, of.k, of.groups); };
  return weights_.packing == kernel.packing && key(weights_.problem) == key(problem_);
}

// With enough copies that the weights in use never stay in L2.
void QuickTimer::hold(PackedWeights weights) {
  weights_ = std::move(weights);
  stride_ = round_up(weights_.bytes, kBufferAlignment);
  const int64_t least_used = weights_.bytes / problem_.groups * std::max<int64_t>(problem_.top_k * kRoutings, 1);
  copies_ =
      std::min(ceil_div(timer_.cold_cache_policy().bytes_between_uses, least_used) + 1, packed_.bytes() / stride_);
  for (int64_t made = 1; made < copies_; made *= 2)
    copy_bytes(gpu_, packed_.data() + made * stride_, packed_.data(), std::min(made, copies_ - made) * stride_);
}

const PackedWeights& QuickTimer::weights_at(int64_t index) {
  weights_.data = packed_.data() + index % copies_ * stride_;
  return weights_;
}

// The output's first, middle and last rows must be those of the first kernel that rounds the weights alike.
Timing QuickTimer::checked(const Kernel& kernel, int64_t cols, int64_t variants, const TimedCall& call) {
  constexpr double kBurstUs = 3000;
  const HiddenStates rows(problem_.dtype, 3, cols);
  timer_.fill(output_.data(), kPoison, problem_.m * rows.row_bytes());
  const Timing timing = timer_.time(variants, call, {.burst_us = kBurstUs});
  for (int64_t row = 0; row < rows.tokens; ++row) {
    copy_bytes(gpu_, rows.values.data() + row * rows.row_bytes(),
               output_.data() + row * (problem_.m - 1) / 2 * rows.row_bytes(), rows.row_bytes());
  }
  const reference::Values got = read_values(rows.values.data(), rows.dtype, 0, rows.tokens * cols);
  const double error = reference::relative_error(got, wanted_.try_emplace(kernel.packing->rounding, got).first->second);
  if (error > tolerance_of(problem_.dtype) * (problem_.input_quant == InputQuant::kAsGiven ? 1 : 2)) {
    fail(Status::kInternal, "{} is {:.1e} from the first kernel on {} with m = {}, n = {} and k = {}", kernel.name,
         error, name_of(problem_.op), problem_.m, problem_.n, problem_.k);
  }
  return timing;
}

}  // namespace blockscale
