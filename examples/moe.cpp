// Quantizes four experts to NVFP4, routes a token to two of them, and runs the layer on the CPU.
#include <blockscale/blockscale.hpp>
#include <cmath>
#include <cstdint>
#include <deque>
#include <iostream>
#include <vector>

namespace {

constexpr int64_t kExperts = 4;
constexpr int64_t kTopK = 2;
constexpr int64_t kHidden = 64;
constexpr int64_t kIntermediate = 32;

// Stands in for a checkpoint's tensors: a matrix whose every entry is `value`.
class Quantized {
 public:
  Quantized(int64_t rows, int64_t cols, float value) {
    matrix_.format = BLOCKSCALE_NVFP4;
    matrix_.rows = rows;
    matrix_.cols = cols;
    const blockscale::MatrixBytes bytes = blockscale::matrix_bytes(matrix_);
    bytes_.resize(bytes.codes + bytes.scales);
    matrix_.codes = bytes_.data();
    matrix_.scales = bytes_.data() + bytes.codes;
    matrix_.global_scale = &global_scale_;

    const std::vector<float> values(rows * cols, value);
    blockscale_quantize_args args{};
    args.dtype = BLOCKSCALE_F32;
    args.input = values.data();
    args.recipe = BLOCKSCALE_NVFP4_MODELOPT;
    args.compute_global_scale = 1;
    blockscale::quantize(matrix_, args);
  }
  Quantized(const Quantized&) = delete;

  blockscale::Linear linear() const { return {matrix_, nullptr}; }

 private:
  blockscale_matrix matrix_{};
  std::vector<uint8_t> bytes_;
  float global_scale_ = 1;
};

// For an input of ones, expert e gives (e + 1) * silu(1) in every column.
blockscale::Weights pack_experts(const blockscale::MoePlan& plan) {
  std::deque<Quantized> tensors;
  std::vector<blockscale::Expert> experts;
  for (int e = 0; e < kExperts; ++e) {
    experts.push_back({tensors.emplace_back(kIntermediate, kHidden, 1.0F / kHidden).linear(),
                       tensors.emplace_back(kIntermediate, kHidden, (e + 1.0F) / kHidden).linear(),
                       tensors.emplace_back(kHidden, kIntermediate, 1.0F / kIntermediate).linear()});
  }
  return plan.pack(experts);  // It keeps nothing of the sources.
}

}  // namespace

int main() try {
  blockscale_moe_desc desc{};
  desc.device = BLOCKSCALE_CPU;
  desc.format = BLOCKSCALE_NVFP4;
  desc.dtype = BLOCKSCALE_F32;
  desc.experts = kExperts;
  desc.top_k = kTopK;
  desc.hidden = kHidden;
  desc.intermediate = kIntermediate;
  const blockscale::MoePlan plan(desc);
  const blockscale::Weights weights = pack_experts(plan);

  const std::vector<float> logits{0, 5, 0, 5};
  std::vector<int32_t> ids(kTopK);
  std::vector<float> factors(kTopK);
  blockscale_route_args routing{};
  routing.router = BLOCKSCALE_TOPK_SOFTMAX;
  routing.tokens = 1;
  routing.experts = kExperts;
  routing.top_k = kTopK;
  routing.logits = logits.data();
  routing.logits_dtype = BLOCKSCALE_F32;
  routing.topk_ids = ids.data();
  routing.topk_weights = factors.data();
  blockscale::route(routing);

  struct alignas(256) Line {};
  std::vector<Line> workspace(plan.workspace_bytes(1) / sizeof(Line) + 1);
  const std::vector<float> input(kHidden, 1);
  std::vector<float> output(kHidden);
  blockscale_moe_args args{};
  args.tokens = 1;
  args.input = input.data();
  args.output = output.data();
  args.topk_ids = ids.data();
  args.topk_weights = factors.data();
  args.workspace = workspace.data();
  args.workspace_bytes = plan.workspace_bytes(1);
  plan.run(weights, args);

  const double expected = (0.5 * 2 + 0.5 * 4) / (1 + std::exp(-1.0));
  std::cout << plan.kernel(weights, 1) << " gave " << output[0] << ", and the formula " << expected << '\n';
  return std::abs(output[0] - expected) < 1e-5 ? 0 : 1;
} catch (const blockscale::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
