// What the training layers ask of the matmul: groups whose sizes are on the device, and unquantized operands.
#include <algorithm>
#include <numeric>

#include "ops/matmul_fixture.h"
#include "ops/norm.h"
#include "support/streams.h"

namespace blockscale::test {
namespace {

class MatmulGroups : public Matmul {
 protected:
  void SetUp() override {
    Matmul::SetUp();
    if (!IsSkipped())
      refuses({.op = Op::kMatmul, .format = format(), .dtype = dtype(), .split = Split::kRows, .may_fold = folds()});
  }

  // Each group's first row and its end.
  static std::vector<std::array<int64_t, 2>> ranges(const std::vector<int64_t>& sizes, int64_t rows, int64_t step) {
    std::vector<std::array<int64_t, 2>> found;
    int64_t end = 0;
    for (const int64_t size : sizes) {
      const int64_t first = std::exchange(end, std::min(end + round_up(std::max<int64_t>(size, 0), step), rows));
      found.push_back({first, end});
    }
    return found;
  }

  // `job` has the shape of one group's product, but the rows of all of them. With a column-wise A they cut its k.
  void check_groups(const Job& job, const std::vector<int64_t>& sizes) {
    const auto groups = std::ssize(sizes);
    const bool cuts_rows = !job.a.columnwise;
    const int64_t b_lines = cuts_rows && !job.b.columnwise ? groups * job.n : job.n;
    const int64_t b_k = cuts_rows && job.b.columnwise ? groups * job.k : job.k;
    const int64_t rows = cuts_rows ? job.m : groups * job.m;
    const DeviceMatrix a(device(), seeded_side(random_, Numbers::kExact, job.a, job.m, job.k, folds()), job.placement);
    const DeviceMatrix b(device(), seeded_side(random_, Numbers::kExact, job.b, b_lines, b_k, folds()), job.placement);
    const Values biases = seeded_input(random_, Numbers::kExact, DType::kF32, groups * job.n);
    const Values addends = seeded_input(random_, Numbers::kExact, dtype(), rows * job.n);
    Tensor bias(device(), DType::kF32, groups, job.n);
    Tensor c(device(), dtype(), rows, job.n);
    Tensor on_device(device(), DType::kI32, 1, groups);
    const Tensor output(device(), dtype(), rows, job.n, Poison::kNan, job.placement);
    a.upload();
    b.upload();
    bias.write(biases);
    c.write(addends);
    const MatmulOperands product{.a = a.view<InputMatrix>(),
                                 .b = b.view<InputMatrix>(),
                                 .beta = job.beta,
                                 .c = c.data(),
                                 .bias = job.has_bias ? bias.as<float>() : nullptr,
                                 .output = output.data(),
                                 .output_stride = output.stride(),
                                 .groups = groups,
                                 .group_sizes = on_device.as<int32_t>()};
    run({&product, 1}, [&](MatmulArgs args) {
      if (device().is_cpu()) {
        on_device.write(sizes);
        return matmul(device(), args, GetParam().kernel);
      }
      const Stream stream;
      args.stream = stream.get();
      const Graph graph(stream, [&] { matmul(device(), args, GetParam().kernel); });
      on_device.write(sizes);
      graph.replay(stream);
      stream.synchronize();
    });

    const Values of_a = reference::dequantize_lines(a.host.view());
    const Values of_b = reference::dequantize_lines(b.host.view());
    Values want(rows * job.n);
    int64_t group = 0;
    for (const auto [first, end] : ranges(sizes, cuts_rows ? job.m : job.k, cuts_rows ? 1 : kSummedGroupStep)) {
      const int64_t first_k = cuts_rows ? 0 : first;
      const int64_t end_k = cuts_rows ? job.k : end;
      const double* const own_b = of_b.data() + (!cuts_rows         ? 0
                                                 : job.b.columnwise ? group * job.k
                                                                    : group * job.n * job.k);
      for (int64_t at = (cuts_rows ? first : 0) * job.n; at < (cuts_rows ? end : job.m) * job.n; ++at) {
        const double* const line = of_a.data() + at / job.n * job.k;
        const int64_t to = at + (cuts_rows ? 0 : group * job.m * job.n);
        want[to] = std::inner_product(line + first_k, line + end_k, own_b + at % job.n * b_k + first_k,
                                      job.beta * addends[to]);
        if (job.has_bias) want[to] += biases[group * job.n + at % job.n];
      }
      ++group;
    }
    EXPECT_TRUE(same_when_rounded(output.read("the output"), want, job.n, dtype())) << testing::PrintToString(sizes);
  }

  static Side columns(Side side) {
    side.columnwise = true;
    return side;
  }
};

INSTANTIATE_TEST_SUITE_P(Kernels, MatmulGroups, testing::ValuesIn(matmul_cases()), testing::PrintToStringParamName());

TEST_P(MatmulGroups, CutTheRowsOnTwoSms) {
  use_two_sms();
  check_groups({.m = 470, .n = 264, .k = 160, .a = left(), .b = own(), .has_bias = true}, {1, 0, 300, -4, 129, 7});
  check_groups({.m = 40, .n = 9, .k = 32, .a = left(), .b = own(), .beta = 2, .placement = {3, 1}}, {30, 1 << 30, 5});
  check_groups({.m = 9, .n = 8, .k = 32, .a = left(), .b = own()}, {0, 0});
  if (!is_fp4(format())) check_groups({.m = 200, .n = 160, .k = 160, .a = left(), .b = columns(own())}, {60, 0, 140});
}

TEST_P(MatmulGroups, CutTheSumsOnTwoSms) {
  if (is_fp4(format())) GTEST_SKIP() << "only MXFP8 has blocks down columns";
  use_two_sms();
  const Side a = columns(left());
  const Side b = columns(own());
  check_groups({.m = 160, .n = 288, .k = 544, .a = a, .b = b}, {32, 0, 288, -1, 160});
  check_groups({.m = 32, .n = 64, .k = 109, .a = a, .b = b, .beta = -1, .has_bias = true, .placement = {3, 1}},
               {1, 33, 64, 32});
  check_groups({.m = 32, .n = 32, .k = 0, .a = a, .b = b}, {0, 32});
}

// Values with a wide range, and what the norm's quantizer makes of them.
struct Unquantized {
  Unquantized(const Device& device, Random& random, DType type, Format format, bool columnwise, int64_t lines,
              int64_t k)
      : quantized(format, columnwise, ScaleLayout::kLinear, columnwise ? k : lines, columnwise ? lines : k),
        values(device, type, quantized.shape.rows, quantized.shape.cols, Poison::kNan, {.gap = 8}) {
    Values exact(lines * k);
    for (double& value : exact) value = rounded(std::ldexp(random.bell(), random.between(-4, 0)), type);
    values.write(exact);
    const std::vector<float> floats(exact.begin(), exact.end());
    const auto output = quantized.view<OutputMatrix>();
    norm(
        cpu_device(),
        {.dtype = DType::kF32,
         .rowwise = !columnwise,
         .columnwise = columnwise,
         .call = {.norm = {.kind = NormKind::kNone}, .input = floats.data(), .rowwise = output, .columnwise = output}});
    operand = {.format = format,
               .rows = output.rows,
               .cols = output.cols,
               .codes = values.as<uint8_t>(),
               .codes_stride_bytes = values.stride() * dtype_bytes(type),
               .columnwise = columnwise};
  }

  HostMatrix quantized;
  Tensor values;
  InputMatrix operand;
};

class MatmulValues : public Matmul {};

INSTANTIATE_TEST_SUITE_P(Kernels, MatmulValues, testing::ValuesIn(matmul_cases()), testing::PrintToStringParamName());

TEST_P(MatmulValues, AreQuantizedAsTheNormWould) {
  if (is_fp4(format()) || is_fp4(left().format)) GTEST_SKIP() << "only MXFP8 can be given unquantized";
  constexpr std::array kTypes{DType::kBf16, DType::kF16, DType::kF32};
  for (int index = 0; index < 4; ++index) {
    const int64_t k = index == 3 ? 141 : 160;
    const Unquantized a(device(), random_, kTypes[index % 3], left().format, index % 2 != 0, 96, k);
    const Unquantized b(device(), random_, kTypes[(index + 2) % 3], format(), index / 2 != 0, 160, k);
    const Tensor output(device(), dtype(), 96, 160);
    run(std::array{MatmulOperands{.a = a.operand,
                                  .b = b.operand,
                                  .output = output.data(),
                                  .a_values = kTypes[index % 3],
                                  .b_values = kTypes[(index + 2) % 3]}});
    const auto compare = folds() ? close_fp8_product : close_product;
    EXPECT_TRUE(
        compare(output.read("the output"), reference::matmul(a.quantized.view(), b.quantized.view()), 160, dtype()))
        << index;
  }
}

}  // namespace
}  // namespace blockscale::test
