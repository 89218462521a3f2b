// That each field of the C API reaches the operation behind it, and that failures come back as a status.
#include <cmath>
#include <cstddef>
#include <deque>
#include <thread>

#include "blockscale/blockscale.h"
#include "blockscale/matmul.h"
#include "support/compare.h"
#include "support/kernel_cases.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

template <class Struct>
Struct sized(Struct value) {
  value.size = sizeof value;
  return value;
}

testing::AssertionResult succeeds(blockscale_status status) {
  return status == BLOCKSCALE_OK ? testing::AssertionSuccess() : testing::AssertionFailure() << blockscale_last_error();
}

testing::AssertionResult fails(blockscale_status status, std::string_view phrase,
                               blockscale_status expected = BLOCKSCALE_INVALID_ARGUMENT) {
  const std::string_view sentence = blockscale_last_error();
  return testing::AssertionResult(status == expected && sentence.find(phrase) != std::string_view::npos)
         << "status " << status << ": " << sentence;
}

// The C structs for some linears, and a plan and weights to destroy.
struct Session {
  Session() = default;
  Session(const Session&) = delete;
  ~Session() {
    blockscale_weights_destroy(weights);
    blockscale_plan_destroy(plan);
  }

  const blockscale_linear* describe(const Linear& linear) {
    const ScaledMatrix& weight = linear.weight;
    matrices.push_back({sizeof(blockscale_matrix), static_cast<int32_t>(weight.format),
                        static_cast<int32_t>(weight.scale_layout), weight.rows, weight.cols,
                        const_cast<uint8_t*>(weight.codes), weight.codes_stride_bytes,
                        const_cast<uint8_t*>(weight.scales), weight.scales_stride_bytes,
                        const_cast<float*>(&weight.global_scale.value), weight.global_scale.divides ? 1 : 0});
    return &linears.emplace_back(blockscale_linear{sizeof(blockscale_linear), &matrices.back(), linear.bias.data()});
  }

  std::deque<blockscale_matrix> matrices;
  std::deque<blockscale_linear> linears;
  blockscale_plan* plan = nullptr;
  blockscale_weights* weights = nullptr;
};

class CApi : public KernelTest {
 protected:
  static blockscale_device c_device() { return GetParam().gpu ? BLOCKSCALE_CUDA(0) : BLOCKSCALE_CPU; }

  Session session;
};

TEST_P(CApi, RunsAGroupedGemm) {
  SeededGemm gemm(device(), {Format::kNvfp4, DType::kF16, 37, 80, 2, true}, Numbers::kExact);
  const Linear tiled = gemm.store.scattered(gemm.linears[0], ScaleLayout::kTiled128x4);
  const Linear strided = gemm.store.scattered(gemm.linears[1], ScaleLayout::kLinear);
  const std::array linears{*session.describe(tiled), *session.describe(strided)};
  const auto desc = sized<blockscale_gemm_desc>({.device = c_device(),
                                                 .format = BLOCKSCALE_NVFP4,
                                                 .dtype = BLOCKSCALE_F16,
                                                 .has_bias = 1,
                                                 .n = 37,
                                                 .k = 80,
                                                 .groups = 2});
  ASSERT_TRUE(succeeds(blockscale_gemm_plan(&desc, &session.plan)));

  int64_t packed_bytes = 0;
  int64_t workspace_bytes = 0;
  const char* kernel = nullptr;
  ASSERT_TRUE(succeeds(blockscale_plan_packed_bytes(session.plan, &packed_bytes)));
  const GuardedScratch storage(device(), packed_bytes);
  ASSERT_TRUE(succeeds(blockscale_gemm_pack(session.plan, linears.data(), 2, storage.data(), &session.weights)));
  storage.expect_guards_intact("the weights' storage");
  ASSERT_TRUE(succeeds(blockscale_plan_workspace_bytes(session.plan, 9, &workspace_bytes)));
  EXPECT_EQ(workspace_bytes, gemm.plan.workspace_bytes(9));
  ASSERT_TRUE(succeeds(blockscale_plan_kernel(session.plan, session.weights, 9, &kernel)));
  EXPECT_EQ(kernel, gemm.plan.kernel_for(gemm.weights, 9).name);

  const Values input = gemm.input(9);
  const GemmTrial trial(gemm, input, {4, 5}, {.input = {.gap = 8}, .output = {.gap = 3}});
  const auto args = sized<blockscale_gemm_args>({0, session.weights, 9, trial.input.data(), 88, trial.output.data(), 40,
                                                 trial.sizes.as<int32_t>(), trial.workspace.data(), workspace_bytes});
  ASSERT_TRUE(succeeds(blockscale_gemm_run(session.plan, &args)));
  EXPECT_TRUE(same_when_rounded(trial.result(), gemm.expected(input, {4, 5}), 37, DType::kF16));
}

TEST_P(CApi, RunsALayerWithItsDefaultsAndWithout) {
  for (const bool defaults : {true, false}) {
    Session layer;
    const ExpertActivation activation = defaults ? ExpertActivation{} : ExpertActivation{1.5, 0.75, 1};
    SeededMoe moe(device(), {Format::kNvfp4, DType::kBf16, {3, 2, 128, 64, 128}, activation, true}, Numbers::kTrained);
    auto desc = sized<blockscale_moe_desc>({0, c_device(), BLOCKSCALE_NVFP4, BLOCKSCALE_BF16, 1, 3, 2, 128, 64, 128});
    if (!defaults) std::tie(desc.swiglu_alpha, desc.swiglu_limit, desc.swiglu_up_offset) = std::tuple(1.5, 0.75, 1);
    std::vector<blockscale_expert> experts;
    for (const auto& [gate, up, down] : moe.experts) {
      experts.push_back({sizeof(blockscale_expert), layer.describe(gate), layer.describe(up), layer.describe(down)});
    }
    ASSERT_TRUE(succeeds(blockscale_moe_plan(&desc, &layer.plan)));
    ASSERT_TRUE(succeeds(blockscale_moe_pack(layer.plan, experts.data(), 4, nullptr, &layer.weights)));

    const Batch batch = moe.batch(7);
    const int64_t gap = defaults ? 0 : 8;
    const MoeTrial trial(moe, batch, {Poison::kNan, {gap}, {2 * gap}, defaults ? DType::kI32 : DType::kI64});
    auto args = sized<blockscale_moe_args>({0, layer.weights, 7, trial.input.data(), 0, trial.output.data(), 0,
                                            trial.ids.data(), trial.factors.as<float>(), trial.workspace.data(),
                                            trial.workspace.bytes()});
    if (!defaults)
      std::tie(args.input_stride, args.output_stride, args.ids_dtype) = std::tuple(136, 144, BLOCKSCALE_I64);
    ASSERT_TRUE(succeeds(blockscale_moe_run(layer.plan, &args)));
    EXPECT_TRUE(close_layer(trial.result(), moe.expected(batch), 128, DType::kBf16));
    args.reserved = 1;
    EXPECT_TRUE(fails(blockscale_moe_run(layer.plan, &args), "reserved is 1"));
  }
}

// Into rows with gaps, which must stay as they were.
void expect_unpacked(const blockscale_weights* weights, int64_t index, const Linear& source) {
  const ScaledMatrix& want = source.weight;
  const int64_t stride = code_bytes(want.format, want.cols) + 3;
  std::vector<uint8_t> codes(want.rows * stride, 0xAB);
  std::vector<uint8_t> scales(want.rows * want.blocks());
  std::vector<float> bias(want.rows);
  float global_scale = 0;
  auto output = sized<blockscale_matrix>({0, static_cast<int32_t>(want.format), 0, want.rows, want.cols, codes.data(),
                                          stride, scales.data(), 0, &global_scale, want.global_scale.divides ? 1 : 0});
  ASSERT_TRUE(succeeds(blockscale_weights_unpack(weights, index, &output, bias.data())));
  EXPECT_EQ(global_scale, want.global_scale.value);
  EXPECT_EQ(bias, source.bias);
  for (int64_t row = 0; row < want.rows; ++row) {
    ASSERT_TRUE(std::equal(want.row_codes(row), want.row_codes(row) + stride - 3, &codes[row * stride])) << row;
    ASSERT_EQ(codes[row * stride + stride - 3], 0xAB);
    for (int64_t block = 0; block < want.blocks(); ++block) {
      ASSERT_EQ(scales[row * want.blocks() + block], want.scale(row, block)) << row;
    }
  }
  --output.rows;
  EXPECT_TRUE(fails(blockscale_weights_unpack(weights, index, &output, nullptr), "output is"));
}

TEST_P(CApi, AttachesToALayersBytesAndUnpacksThem) {
  for (const Format format : {Format::kNvfp4, Format::kMxfp4, Format::kMxfp8E4m3}) {
    Session layer;
    SeededMoe moe(device(), {format, DType::kBf16, {3, 2, 160, 96, 192}, {}, true}, Numbers::kTrained);
    auto desc = sized<blockscale_moe_desc>(
        {0, c_device(), static_cast<int32_t>(format), BLOCKSCALE_BF16, 1, 3, 5, 160, 96, 192});
    ASSERT_TRUE(succeeds(blockscale_moe_plan(&desc, &layer.plan)));
    ASSERT_TRUE(succeeds(blockscale_weights_attach(layer.plan, moe.weights.data, moe.weights.tag(), &layer.weights)));
    int64_t tag = 0;
    ASSERT_TRUE(succeeds(blockscale_weights_tag(layer.weights, &tag)));
    EXPECT_EQ(tag, moe.weights.tag());
    int64_t index = 0;
    for (const auto& [gate, up, down] : moe.experts) {
      for (const Linear* linear : {&gate, &up, &down}) expect_unpacked(layer.weights, index++, *linear);
    }

    Session other;
    desc.dtype = BLOCKSCALE_F16;
    ASSERT_TRUE(succeeds(blockscale_moe_plan(&desc, &other.plan)));
    EXPECT_TRUE(fails(blockscale_weights_attach(other.plan, moe.weights.data, tag, &other.weights), "another plan"));
    EXPECT_TRUE(fails(blockscale_weights_attach(layer.plan, moe.weights.data + 8, tag, &other.weights), "aligned"));
    const auto none = sized<blockscale_matrix>({.format = BLOCKSCALE_MXFP4});
    EXPECT_TRUE(fails(blockscale_weights_unpack(layer.weights, 12, &none, nullptr), "index is 12"));
  }
}

// The largest value is 2688 / 256, so that the global scale is a power of two and every step is exact.
TEST_P(CApi, QuantizesAndDequantizes) {
  const Values values = repeated(Values{10.5, -7, 5.25, 3.5, 0, -1.75, 0.875}, 3 * 32);
  Tensor input(device(), DType::kBf16, 3, 32, Poison::kNan, {.gap = 8});
  input.write(values);
  auto matrix = sized<blockscale_matrix>(
      {.format = BLOCKSCALE_NVFP4, .scale_layout = BLOCKSCALE_SCALES_TILED_128X4, .rows = 3, .cols = 32});
  int64_t codes_bytes = 0;
  int64_t scales_bytes = 0;
  ASSERT_TRUE(succeeds(blockscale_matrix_bytes(&matrix, &codes_bytes, &scales_bytes)));
  EXPECT_EQ(std::pair(codes_bytes, scales_bytes), std::pair(int64_t{48}, int64_t{512}));
  const GuardedScratch codes(device(), codes_bytes);
  const GuardedScratch scales(device(), scales_bytes);
  const Tensor global_scale(device(), DType::kF32, 1, 1);
  matrix.codes = codes.data();
  matrix.scales = scales.data();
  matrix.global_scale = global_scale.as<float>();

  const auto quantize = sized<blockscale_quantize_args>(
      {0, c_device(), BLOCKSCALE_BF16, input.data(), 40, &matrix, BLOCKSCALE_NVFP4_TRANSFORMER_ENGINE, 1});
  EXPECT_TRUE(fails(blockscale_quantize(&quantize), "global_scale_divides is 0"));
  matrix.global_scale_divides = 1;
  ASSERT_TRUE(succeeds(blockscale_quantize(&quantize)));
  EXPECT_EQ(global_scale.read("the global scale"), Values{256});

  const Tensor output(device(), DType::kF32, 3, 32, Poison::kNan, {.gap = 1});
  const auto dequantize =
      sized<blockscale_dequantize_args>({0, c_device(), BLOCKSCALE_F32, &matrix, output.data(), 33});
  ASSERT_TRUE(succeeds(blockscale_dequantize(&dequantize)));
  EXPECT_TRUE(same_values(output.read("the output"), values, 32));
  matrix.format = BLOCKSCALE_MXFP4;
  EXPECT_TRUE(fails(blockscale_dequantize(&dequantize), "mxfp4 has no global scale"));
}

// Every sum is 32 x 1.5 x 5 = 240: 6 x 32 by the floor rule, which saturates, and 4 x 64 by the default one.
TEST_P(CApi, MultipliesIntoAScaledOutput) {
  std::deque<Buffer> arrays;
  const auto filled = [&](uint8_t byte) {
    const std::vector<uint8_t> bytes(1024, byte);
    copy_bytes(device(), arrays.emplace_back(device(), 1024).data(), bytes.data(), 1024);
    return arrays.back().data();
  };
  const auto matrix = [&](uint8_t codes, uint8_t scale) {
    return sized<blockscale_matrix>(
        {.format = BLOCKSCALE_MXFP4, .rows = 32, .cols = 32, .codes = filled(codes), .scales = filled(scale)});
  };
  const std::array matrices{matrix(0x33, 127), matrix(0x22, 127), matrix(0, 0)};
  const auto& [a, b, scaled] = matrices;
  const float alpha = 5;
  auto product = sized<blockscale_product>({.a = &a, .b = &b, .alpha = &alpha, .scaled_output = &scaled});
  auto args = sized<blockscale_matmul_args>({0, c_device(), BLOCKSCALE_BF16, &product, 1});
  ASSERT_TRUE(succeeds(blockscale_matmul_workspace_bytes(&args, &args.workspace_bytes)));
  const GuardedScratch workspace(device(), args.workspace_bytes);
  args.workspace = workspace.data();
  const Tensor output(device(), DType::kF32, 32, 32);
  const auto dequantize = sized<blockscale_dequantize_args>({0, c_device(), BLOCKSCALE_F32, &scaled, output.data()});
  for (const auto& [recipe, want] : {std::pair<int32_t, double>{0, 256}, {BLOCKSCALE_MX_FLOOR, 192}}) {
    product.recipe = recipe;
    ASSERT_TRUE(succeeds(blockscale_matmul(&args)));
    ASSERT_TRUE(succeeds(blockscale_dequantize(&dequantize)));
    EXPECT_EQ(output.read("the output"), Values(1024, want));
  }
  workspace.expect_guards_intact("the workspace");
}

TEST_P(CApi, RunsAGemmWithItsWholeEpilogue) {
  SeededGemm gemm(device(), {Format::kMxfp4, DType::kBf16, 64, 32, 0, true}, Numbers::kSparse);
  const Values input = gemm.input(3);
  const GemmTrial trial(gemm, input);
  const auto desc = sized<blockscale_gemm_desc>({0, c_device(), BLOCKSCALE_MXFP4, BLOCKSCALE_BF16, 1, 64, 32});
  ASSERT_TRUE(succeeds(blockscale_gemm_plan(&desc, &session.plan)));
  ASSERT_TRUE(
      succeeds(blockscale_gemm_pack(session.plan, session.describe(gemm.linears[0]), 1, nullptr, &session.weights)));
  Tensor c(device(), DType::kF32, 3, 64, Poison::kNan, {.gap = 1});
  c.write(Values(192, 1));
  const Tensor output(device(), DType::kF32, 3, 64);
  const GuardedScratch codes(device(), 192);
  const GuardedScratch scales(device(), 6);
  const auto scaled = sized<blockscale_matrix>(
      {.format = BLOCKSCALE_MXFP8_E4M3, .rows = 3, .cols = 64, .codes = codes.data(), .scales = scales.data()});
  const float alpha = 0.5F;
  auto args = sized<blockscale_gemm_args>({.weights = session.weights,
                                           .m = 3,
                                           .input = trial.input.data(),
                                           .output = output.data(),
                                           .workspace = trial.workspace.data(),
                                           .workspace_bytes = trial.workspace.bytes(),
                                           .alpha = &alpha,
                                           .beta = -2,
                                           .c_stride = 65,
                                           .output_dtype = BLOCKSCALE_F32,
                                           .scaled_output = &scaled});
  EXPECT_TRUE(fails(blockscale_gemm_run(session.plan, &args), "c is null"));
  args.c = c.data();
  ASSERT_TRUE(succeeds(blockscale_gemm_run(session.plan, &args)));
  Values want = gemm.expected(input);
  for (double& value : want) value = value / 2 - 2;  // Halves up to 4.5, which E4M3 holds.
  EXPECT_EQ(output.read("the output"), want);
  const auto dequantize = sized<blockscale_dequantize_args>({0, c_device(), BLOCKSCALE_F32, &scaled, c.data(), 65});
  ASSERT_TRUE(succeeds(blockscale_dequantize(&dequantize)));
  EXPECT_EQ(c.read("the scaled output's values"), want);
}

TEST_P(CApi, RoutesWithItsDefaultsAndWithout) {
  Tensor logits(device(), DType::kF16, 1, 4);
  Tensor bias(device(), DType::kF32, 1, 4);
  logits.write(Values{0, 0, 0, 0});
  bias.write(Values{0.5, 0, 0.25, 0.375});
  const Tensor ids(device(), DType::kI32, 1, 2);
  const Tensor weights(device(), DType::kF32, 1, 2);
  auto args = sized<blockscale_route_args>({.device = c_device(),
                                            .router = BLOCKSCALE_GROUPED_SIGMOID,
                                            .tokens = 1,
                                            .experts = 4,
                                            .top_k = 2,
                                            .logits = logits.data(),
                                            .logits_dtype = BLOCKSCALE_F16,
                                            .choice_bias = bias.as<float>(),
                                            .topk_ids = ids.as<int32_t>(),
                                            .topk_weights = weights.as<float>()});
  const auto expect_routing = [&](std::array<int32_t, 2> want_ids, double want_weight) {
    ASSERT_TRUE(succeeds(blockscale_route(&args)));
    std::array<int32_t, 2> got{};
    copy_bytes(device(), got.data(), ids.data(), sizeof got);
    EXPECT_EQ(got, want_ids);
    for (const double weight : weights.read("the weights")) EXPECT_NEAR(weight, want_weight, 1e-6);
  };
  expect_routing({0, 3}, 0.5);
  args.groups = 2;
  expect_routing({0, 3}, 0.5);
  args.groups_kept = 1;
  args.scaling = 2.5;
  expect_routing({3, 2}, 1.25);
  args.renormalize = 1;
  logits.write(Values{1, 1, 1, 1});
  expect_routing({3, 2}, 1.25);
}

INSTANTIATE_TEST_SUITE_P(Devices, CApi, testing::Values(KernelCase{.gpu = false}, KernelCase{.gpu = true}),
                         testing::PrintToStringParamName());

// ---- The boundary itself ----

constexpr blockscale_gemm_desc kDesc{sizeof kDesc, BLOCKSCALE_CPU, BLOCKSCALE_NVFP4, BLOCKSCALE_F32, 1, 4, 32, 2};

blockscale_status try_plan(const blockscale_gemm_desc* desc) {
  Session session;
  const blockscale_status status = blockscale_gemm_plan(desc, &session.plan);
  EXPECT_EQ(session.plan != nullptr, status == BLOCKSCALE_OK);
  return status;
}

TEST(CBoundary, TakesStructsOfOlderAndNewerHeaders) {
  struct {
    blockscale_gemm_desc known = kDesc;
    int64_t added = 0;
  } desc;
  desc.known.size = sizeof desc;
  EXPECT_TRUE(succeeds(try_plan(&desc.known)));
  desc.added = 1;
  EXPECT_TRUE(fails(try_plan(&desc.known), "desc sets a field past its first 72 bytes", BLOCKSCALE_UNSUPPORTED));

  desc.known.kernel = "not read";
  desc.known.size = offsetof(blockscale_gemm_desc, kernel);
  EXPECT_TRUE(succeeds(try_plan(&desc.known)));
  desc.known.size = sizeof kDesc;
  EXPECT_TRUE(fails(try_plan(&desc.known), "'not read'"));
  for (const size_t size : {size_t{0}, size_t{20}, size_t{1} << 40}) {
    desc.known.size = size;
    EXPECT_TRUE(fails(try_plan(&desc.known), "desc.size is " + std::to_string(size)));
  }
}

TEST(CBoundary, RefusesUnknownAndUnsuitedActivations) {
  blockscale_gemm_desc desc = kDesc;
  desc.activations = 7;
  EXPECT_TRUE(fails(try_plan(&desc), "activations is 7"));
  desc.format = BLOCKSCALE_NVFP4;
  desc.activations = BLOCKSCALE_ACTIVATIONS_NVFP4_STATIC;
  for (const double scale : {0.0, -1.0, 1e300, std::nan("")}) {
    desc.input_scale = scale;
    EXPECT_TRUE(fails(try_plan(&desc), "nvfp4-static needs the calibrated one")) << scale;
  }
  desc.activations = BLOCKSCALE_ACTIVATIONS_MXFP8;
  EXPECT_TRUE(fails(try_plan(&desc), "only the activations nvfp4-static take one"));
  desc.input_scale = 0;
  EXPECT_TRUE(fails(try_plan(&desc), "mxfp8, which does not go with nvfp4 weights"));
  desc.format = BLOCKSCALE_MXFP8_E4M3;
  desc.activations = BLOCKSCALE_ACTIVATIONS_FP8;
  EXPECT_TRUE(fails(try_plan(&desc), "is fp8, which does not go with mxfp8 weights"));
}

TEST(CBoundary, StepsThroughArraysByTheCallersSize) {
  const SeededGemm gemm(cpu_device(), {Format::kNvfp4, DType::kF32, 4, 32, 2, true}, Numbers::kExact);
  Session session;
  ASSERT_TRUE(succeeds(blockscale_gemm_plan(&kDesc, &session.plan)));
  struct Newer {
    blockscale_linear known;
    int64_t added = 0;
  };
  std::array<Newer, 2> linears{{{*session.describe(gemm.linears[0])}, {*session.describe(gemm.linears[1])}}};
  const auto pack = [&] { return blockscale_gemm_pack(session.plan, &linears[0].known, 2, nullptr, &session.weights); };
  linears[0].known.size = sizeof(Newer);
  EXPECT_TRUE(fails(pack(), "linears[1].size is 24, but the first element's is 32"));
  linears[1].known.size = sizeof(Newer);
  EXPECT_TRUE(succeeds(pack()));
}

TEST(CBoundary, NamesNullsAndMismatches) {
  Session session;
  int64_t bytes = 0;
  EXPECT_TRUE(fails(try_plan(nullptr), "desc is null"));
  EXPECT_TRUE(fails(blockscale_gemm_plan(&kDesc, nullptr), "plan is null"));
  EXPECT_TRUE(fails(blockscale_plan_packed_bytes(nullptr, &bytes), "plan is null"));
  EXPECT_TRUE(fails(blockscale_quantize(nullptr), "args is null"));
  ASSERT_TRUE(succeeds(blockscale_gemm_plan(&kDesc, &session.plan)));
  EXPECT_TRUE(fails(blockscale_plan_workspace_bytes(session.plan, 1, nullptr), "bytes is null"));

  const auto no_weight = sized<blockscale_linear>({});
  const auto gemm_args = sized<blockscale_gemm_args>({});
  EXPECT_TRUE(fails(blockscale_gemm_pack(session.plan, nullptr, 2, nullptr, &session.weights), "linears is null"));
  EXPECT_TRUE(fails(blockscale_gemm_pack(session.plan, &no_weight, -1, nullptr, &session.weights), "count is -1"));
  EXPECT_TRUE(
      fails(blockscale_gemm_pack(session.plan, &no_weight, 1, nullptr, &session.weights), "linears[0].weight is null"));
  EXPECT_TRUE(fails(blockscale_gemm_run(session.plan, &gemm_args), "weights is null"));
  EXPECT_TRUE(fails(blockscale_moe_pack(session.plan, nullptr, 1, nullptr, &session.weights), "blockscale_moe_plan"));

  blockscale_gemm_desc elsewhere = kDesc;
  elsewhere.device = -1;
  EXPECT_TRUE(fails(try_plan(&elsewhere), "device is -1"));
  elsewhere.device = BLOCKSCALE_CUDA(blockscale_cuda_device_count());
  EXPECT_TRUE(fails(try_plan(&elsewhere), "there is no GPU",
                    cuda::device_count() == 0 ? BLOCKSCALE_UNSUPPORTED : BLOCKSCALE_INVALID_ARGUMENT));
}

TEST(CBoundary, KeepsEachThreadsErrorApart) {
  ASSERT_TRUE(fails(try_plan(nullptr), "desc is null"));
  std::thread([] {
    EXPECT_STREQ(blockscale_last_error(), "");
    EXPECT_TRUE(fails(blockscale_route(nullptr), "args is null"));
  }).join();
  EXPECT_TRUE(succeeds(try_plan(&kDesc)));
  EXPECT_STREQ(blockscale_last_error(), "desc is null");
}

}  // namespace
}  // namespace blockscale::test
