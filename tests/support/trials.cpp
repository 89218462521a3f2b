#include "support/trials.h"

#include "base/error.h"

namespace blockscale::test {

SeededGemm::SeededGemm(const Device& device, const GemmDesc& description, Numbers kind, std::string_view kernel)
    : desc(description), numbers(kind), random(desc.n * 1000003 + desc.k), plan(device, desc, kernel) {
  for (int64_t group = 0; group < plan.problem().groups; ++group) {
    linears.push_back(store.seeded(random, numbers, desc.format, desc.n, desc.k, desc.has_bias));
  }
  weights = plan.pack(linears);
}

Values SeededGemm::expected(const Values& input, const std::vector<int64_t>& sizes) const {
  const reference::Quantizing quantizing{desc.input_quant, weights.rounding(), {desc.input_scale}};
  if (sizes.empty()) return reference::linear(linears[0], input, quantizing);
  return reference::grouped_linear(linears, std::vector<int32_t>(sizes.begin(), sizes.end()), input, quantizing);
}

Values SeededGemm::run(const Values& input, const std::vector<int64_t>& sizes, const Surroundings& around) const {
  const GemmTrial trial(*this, input, sizes, around);
  trial.enqueue();
  return trial.result();
}

GemmTrial::GemmTrial(const SeededGemm& of, const Values& rows, const std::vector<int64_t>& group_sizes,
                     const Surroundings& around)
    : gemm(of),
      m(std::ssize(rows) / of.desc.k),
      input(of.plan.device(), of.desc.dtype, m, of.desc.k, around.poison, around.input),
      sizes(of.plan.device(), DType::kI32, 1, of.desc.groups, around.poison, {.offset = 1}),
      output(of.plan.device(), of.desc.dtype, m, of.desc.n, around.poison, around.output),
      workspace(of.plan.device(), of.plan.workspace_bytes(m), around.poison) {
  input.write(rows);
  sizes.write(group_sizes.empty() && of.desc.groups == 1 ? std::vector{m} : group_sizes);
}

GemmArgs GemmTrial::args(void* stream) const {
  return {.m = m,
          .input = input.data(),
          .input_stride = input.stride(),
          .output = output.data(),
          .output_stride = output.stride(),
          .group_sizes = gemm.desc.groups > 0 ? sizes.as<int32_t>() : nullptr,
          .workspace = {workspace.data(), workspace.bytes()},
          .stream = stream};
}

Values GemmTrial::result() const {
  Values values = output.read("the output");
  workspace.expect_guards_intact("the workspace");
  EXPECT_TRUE(input.is_unchanged() && sizes.is_unchanged()) << "an input was written";
  return values;
}

SeededMoe::SeededMoe(const Device& device, const MoeDesc& description, Numbers kind, std::string_view kernel)
    : desc(description),
      numbers(kind),
      random(desc.shape.hidden * 1000003 + desc.shape.intermediate),
      plan(device, desc, kernel) {
  const auto add_expert = [&](Format format, int64_t width) {
    experts.push_back(store.seeded_expert(random, numbers, format, desc.shape.hidden, width, desc.has_bias));
    if (!desc.activation.gated) experts.back().gate = {};
  };
  for (int64_t expert = 0; expert < desc.shape.experts; ++expert) add_expert(desc.format, desc.shape.intermediate);
  if (desc.shape.shared_intermediate > 0)
    add_expert(desc.shared_format.value_or(desc.format), desc.shape.shared_intermediate);
  weights = plan.pack(experts);
}

Batch SeededMoe::batch(int64_t tokens) {
  return {seeded_input(random, numbers, desc.dtype, tokens * desc.shape.hidden),
          seeded_routing(random, numbers, tokens, desc.shape)};
}

Batch SeededMoe::resized(const Batch& batch, int64_t tokens) const {
  const int64_t slots = tokens * desc.shape.top_k;
  return {repeated(batch.input, tokens * desc.shape.hidden),
          {repeated(batch.routing.ids, slots), repeated(batch.routing.weights, slots)},
          repeated(batch.shared_weights, batch.shared_weights.empty() ? 0 : tokens)};
}

Values SeededMoe::expected(const Batch& batch) const {
  return reference::moe(desc.shape, desc.activation, experts, batch.input, batch.routing.ids, batch.routing.weights,
                        {desc.input_quant, weights.rounding(), desc.static_scales}, desc.dtype,
                        {batch.shared_weights, desc.shared_limit, weights.shared_rounding()});
}

Values SeededMoe::run(const Batch& batch, const Surroundings& around) const {
  const MoeTrial trial(*this, batch, around);
  trial.enqueue();
  return trial.result();
}

// The routing is aligned to its elements and no further.
MoeTrial::MoeTrial(const SeededMoe& of, const Batch& batch, const Surroundings& around)
    : moe(of),
      tokens(std::ssize(batch.input) / of.desc.shape.hidden),
      ids_dtype(around.ids_dtype),
      has_shared_weights(!batch.shared_weights.empty()),
      input(of.plan.device(), of.desc.dtype, tokens, of.desc.shape.hidden, around.poison, around.input),
      ids(of.plan.device(), ids_dtype, tokens, of.desc.shape.top_k, around.poison, {.offset = 1}),
      factors(of.plan.device(), DType::kF32, tokens, of.desc.shape.top_k, around.poison, {.offset = 1}),
      shared_factors(of.plan.device(), DType::kF32, 1, std::ssize(batch.shared_weights), around.poison, {.offset = 1}),
      output(of.plan.device(), of.desc.dtype, tokens, of.desc.shape.hidden, around.poison, around.output),
      workspace(of.plan.device(), of.plan.workspace_bytes(tokens), around.poison) {
  write(batch);
}

void MoeTrial::write(const Batch& batch) {
  input.write(batch.input);
  ids.write(batch.routing.ids);
  factors.write(batch.routing.weights);
  shared_factors.write(batch.shared_weights);
}

MoeArgs MoeTrial::args(void* stream) const {
  return {.tokens = tokens,
          .input = input.data(),
          .input_stride = input.stride(),
          .output = output.data(),
          .output_stride = output.stride(),
          .topk_ids = ids.data(),
          .ids_dtype = ids_dtype,
          .topk_weights = factors.as<float>(),
          .workspace = {workspace.data(), workspace.bytes()},
          .stream = stream,
          .shared_weights = has_shared_weights ? shared_factors.as<float>() : nullptr};
}

Values MoeTrial::result() const {
  Values values = output.read("the output");
  workspace.expect_guards_intact("the workspace");
  EXPECT_TRUE(input.is_unchanged() && ids.is_unchanged() && factors.is_unchanged()) << "an input was written";
  return values;
}

std::optional<FarRows> FarRows::make(const Device& device, DType dtype, const Values& input, int64_t output_cols) {
  const int64_t size = dtype_bytes(dtype);
  FarRows far;
  far.device_ = device;
  far.dtype_ = dtype;
  far.output_cols_ = output_cols;
  try {
    far.buffer_ = Buffer(device, (kRows - 1) * kStride * size + 2 * kOutputOffsetBytes);
  } catch (const Error& error) {
    if (error.status() == Status::kOutOfMemory) return std::nullopt;
    throw;
  }
  const int64_t cols = std::ssize(input) / kRows;
  std::vector<std::byte> bytes(2 * kOutputOffsetBytes, std::byte{0xFF});
  for (int64_t row = 0; row < kRows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      store_float(bytes.data(), dtype, col, static_cast<float>(input[row * cols + col]));
    }
    copy_bytes(device, far.input() + row * kStride * size, bytes.data(), std::ssize(bytes));
  }
  return far;
}

Values FarRows::result() const {
  std::vector<std::byte> bytes(kOutputOffsetBytes);
  Values values;
  for (int64_t row = 0; row < kRows; ++row) {
    copy_bytes(device_, bytes.data(), output() + row * kStride * dtype_bytes(dtype_), kOutputOffsetBytes);
    for (int64_t col = 0; col < output_cols_; ++col) values.push_back(load_float(bytes.data(), dtype_, col));
  }
  return values;
}

}  // namespace blockscale::test
