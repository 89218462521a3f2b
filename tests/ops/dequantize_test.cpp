#include <gtest/gtest.h>

#include <algorithm>

#include "ops/quantize.h"
#include "support/flush_to_zero.h"
#include "support/guarded_matrix.h"
#include "support/kernel_cases.h"

namespace blockscale::test {
namespace {

class Dequantize : public KernelTest {
 protected:
  // The output has the very bits of the reference, rounded to F32 and then to its type, whatever the caller's mode.
  void check(const GuardedMatrix& matrix, const Bytes& codes, const Bytes& scales, GlobalScale global,
             Placement placement = {}) const {
    matrix.codes.write(codes);
    matrix.scales.write(scales);
    Tensor global_value(device(), DType::kF32, 1, 1);
    global_value.write(Values{global.value});
    auto host = view_as<ScaledMatrix>(matrix.view);
    host.codes = codes.data();
    host.codes_stride_bytes = code_bytes(format(), host.cols);
    host.scales = scales.data();
    host.scales_stride_bytes = host.blocks();
    host.global_scale = global;

    const Tensor output(device(), dtype(), host.rows, host.cols, Poison::kNoise, placement);
    DequantizeArgs args{matrix.view, dtype(), output.data(), output.stride()};
    args.input.global_scale = {global_value.as<float>(), global.divides};
    Device one_thread = device();
    one_thread.cores = 1;
    {
      const FlushToZero flush;
      dequantize(global.divides ? device() : one_thread, args, GetParam().kernel);
    }
    const Values got = output.read("the output");
    const Values want = reference::dequantize(host);
    for (size_t i = 0; i < got.size(); ++i) {
      const auto mine = static_cast<float>(got[i]);
      const auto theirs = static_cast<float>(rounded(want[i], dtype()));
      ASSERT_EQ(float_bits(mine), is_nan(theirs) && dtype() == DType::kF32 ? kFloatNanBits : float_bits(theirs))
          << "row " << i / host.cols << ", column " << i % host.cols << " is " << mine << ", not " << theirs;
    }
  }
};

TEST_P(Dequantize, EveryCodeUnderEveryScale) {
  const GuardedMatrix matrix(device(), format(), ScaleLayout::kLinear, 256, is_fp4(format()) ? 512 : 256);
  Bytes codes;
  Bytes scales;
  for (int scale = 0; scale < 256; ++scale) {
    for (int byte = 0; byte < 256; ++byte) codes.push_back(byte);
    scales.insert(scales.end(), matrix.view.blocks(), scale);
  }
  check(matrix, codes, scales, {});
  if (format() != Format::kNvfp4) return;
  for (const float global : {0.3F, 1.7e-40F, 2.9e37F}) {
    check(matrix, codes, scales, {global, false});
    check(matrix, codes, scales, {global, true});
  }
}

TEST_P(Dequantize, RaggedShapesLayoutsAndOddAddresses) {
  Random random(5);
  for (const auto& [rows, blocks] : {std::pair{1, 1}, {3, 33}, {129, 5}, {300, 17}}) {
    for (const ScaleLayout layout : {ScaleLayout::kLinear, ScaleLayout::kTiled128x4}) {
      Bytes codes(code_bytes(format(), rows * blocks * block()));
      Bytes scales(scale_bytes(layout, rows, blocks));
      std::ranges::generate(codes, [&] { return random.between(0, 255); });
      std::ranges::generate(scales, [&] { return power_of_two_scale(format(), random.between(-6, 2)); });
      for (const Placement placement : {Placement{}, Placement{.gap = 3, .offset = 1}}) {
        check(GuardedMatrix(device(), format(), layout, rows, blocks * block(), placement), codes, scales, {3, true},
              placement);
      }
    }
  }
}

TEST_P(Dequantize, AnEmptyMatrixNeedsNoMemory) {
  EXPECT_NO_THROW(dequantize(device(), {.input = {format(), 0, 64}, .dtype = dtype()}, GetParam().kernel));
  EXPECT_NO_THROW(dequantize(device(), {.input = {format(), 5, 0}, .dtype = dtype()}, GetParam().kernel));
}

INSTANTIATE_TEST_SUITE_P(Kernels, Dequantize, testing::ValuesIn(forced_cases(Op::kDequantize)),
                         testing::PrintToStringParamName());

TEST(DequantizeChecks, NameWhatIsWrong) {
  const GuardedMatrix matrix(cpu_device(), Format::kMxfp4, ScaleLayout::kLinear, 2, 64);
  EXPECT_REFUSED(dequantize(cpu_device(), {.input = matrix.view}), "output is null");
  EXPECT_REFUSED(dequantize(cpu_device(), {.input = matrix.view, .dtype = DType::kI64}), "dtype");
  EXPECT_REFUSED(dequantize(cpu_device(), {.input = matrix.view, .output = matrix.codes.data()}), "overlaps codes");
  EXPECT_REFUSED(dequantize(cpu_device(), {.input = {Format::kMxfp4, 2, 48}}), "cols is 48", "32");
}

}  // namespace
}  // namespace blockscale::test
