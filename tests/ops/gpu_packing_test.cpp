// A GPU packs and unpacks to the very bytes that the host does, in every layout.
#include <deque>

#include "ops/unpack.h"
#include "support/kernel_cases.h"
#include "support/trials.h"

namespace blockscale::test {
namespace {

using Bytes = std::vector<uint8_t>;

// One kernel of each back end for each layout, format and type.
std::vector<KernelCase> layout_cases() {
  std::vector<KernelCase> cases;
  std::vector<std::tuple<std::string_view, const Packing*, Format, DType>> seen;
  const Selection every = select({.op = Op::kMoe, .m = 1, .n = 32, .k = 32, .top_k = 1}, cpu_device());
  for (const KernelCase& one : forced_cases(Op::kMoe)) {
    const Kernel& kernel = *std::ranges::find(every.verdicts, one.kernel, &Verdict::name)->kernel;
    const std::tuple key{one.kernel.substr(0, one.kernel.find('_')), kernel.packing, one.format, one.dtype};
    if (kernel.gemm == nullptr || std::ranges::find(seen, key) != seen.end()) continue;
    seen.push_back(key);
    cases.push_back(one);
  }
  return on_gpu(cases);
}

class GpuPacking : public KernelTest {
 protected:
  // At an odd address.
  const uint8_t* upload(const uint8_t* data, int64_t bytes) {
    std::byte* const copy = buffers_.emplace_back(device(), bytes + 1).data() + 1;
    copy_bytes(device(), copy, data, bytes);
    return reinterpret_cast<const uint8_t*>(copy);
  }

  // The host keeps float scales, as the C API has it do.
  void move_to_gpu(Linear& linear, bool with_scales = true) {
    ScaledMatrix& weight = linear.weight;
    weight.codes = upload(weight.codes, weight.rows * weight.codes_stride_bytes);
    if (with_scales && !has_float_scales(weight.format))
      weight.scales = upload(weight.scales, weight.rows * weight.scales_stride_bytes);
  }

  Bytes download(const void* data, int64_t bytes) const {
    Bytes copy(bytes);
    copy_bytes(device(), copy.data(), data, bytes);
    return copy;
  }

  template <class OfPlan, class Source>
  void expect_packs_as(const PackedWeights& want, const OfPlan& plan, const std::vector<Source>& sources) const {
    const GuardedScratch storage(device(), plan.packed_bytes());
    const PackedWeights got = plan.pack(sources, storage.data());
    storage.expect_guards_intact("the weights");
    EXPECT_TRUE(download(got.data, got.bytes) == download(want.data, want.bytes));
  }

  // The codes, the scales, the biases and the global scale, end to end.
  Bytes unpacked(const PackedWeights& weights, int64_t index, const ScaledMatrix& shape, const Device& where) const {
    const int64_t codes = shape.rows * code_bytes(shape.format, shape.cols);
    const int64_t floats = round_up(codes + shape.rows * shape.row_scale_bytes(), 4);
    const GuardedScratch memory(where, floats + 4 * shape.rows + 4);
    auto* const bytes = reinterpret_cast<uint8_t*>(memory.data());
    auto* const bias = reinterpret_cast<float*>(bytes + floats);
    const OutputMatrix output{.format = shape.format,
                              .rows = shape.rows,
                              .cols = shape.cols,
                              .codes = bytes,
                              .scales = bytes + codes,
                              .global_scale = {bias + shape.rows, shape.global_scale.divides}};
    unpack(weights, index, LinearOutput(output), bias);
    memory.expect_guards_intact("the output");
    return download(bytes, memory.bytes());
  }

 private:
  std::deque<Buffer> buffers_;
};

TEST_P(GpuPacking, GivesTheHostsBytesForALayerAndTakesThemBack) {
  const MoeDesc desc{format(), dtype(), {2, 1, 17 * 32, 96, 192}, {}, true, input_quant()};
  const SeededMoe moe(device(), desc, Numbers::kTrained, GetParam().kernel);
  std::vector<Expert> experts = moe.experts;
  for (Expert& expert : std::span(experts).subspan(1)) {  // The first stays on the host, as do some scales.
    move_to_gpu(expert.gate);
    move_to_gpu(expert.up, false);
    move_to_gpu(expert.down);
  }
  expect_packs_as(moe.weights, moe.plan, experts);
  for (int64_t index = 3; index < 9; ++index) {
    const Expert& expert = experts[index / 3];
    const ScaledMatrix& shape = std::array{&expert.gate, &expert.up, &expert.down}[index % 3]->weight;
    EXPECT_TRUE(unpacked(moe.weights, index, shape, device()) == unpacked(moe.weights, index, shape, cpu_device()))
        << "matrix " << index;
  }
}

TEST_P(GpuPacking, HoldsAndRefusesWhatTheHostDoes) {
  WeightStore store;
  for (const uint32_t byte : {0, 1, 60, 110, 127, 140, 200, 254}) {
    for (const bool with_nans : {false, true}) {
      std::vector linears{every_code(store, format(), byte, true, with_nans)};
      const ScaledMatrix& weight = linears[0].weight;
      const GemmPlan plan(device(), {format(), dtype(), weight.rows, weight.cols, 1, false, input_quant()},
                          GetParam().kernel);
      std::optional<PackedWeights> want;
      const bool refused = is_refused([&] { want = plan.pack(linears); }, {"cannot "});
      move_to_gpu(linears[0]);
      if (refused) {
        EXPECT_REFUSED(plan.pack(linears), "cannot ") << byte;
      } else {
        expect_packs_as(*want, plan, linears);
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Kernels, GpuPacking, testing::ValuesIn(layout_cases()), testing::PrintToStringParamName());

}  // namespace
}  // namespace blockscale::test
