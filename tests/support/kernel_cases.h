// Parameters for tests that walk the registry. A case's name starts with Cpu or Gpu.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <optional>
#include <ostream>
#include <span>
#include <string>
#include <vector>

#include "arch/cuda.h"
#include "base/error.h"
#include "kernels/registry.h"

#define SKIP_WITHOUT_GPU() \
  if (::blockscale::cuda::device_count() == 0) GTEST_SKIP() << "no GPU: " << ::blockscale::cuda::why_no_device()

// Expects an Error whose sentence holds every one of the given phrases.
#define EXPECT_REFUSED(statement, ...) EXPECT_TRUE(::blockscale::test::is_refused([&] { statement; }, {__VA_ARGS__}))

namespace blockscale::test {

struct KernelCase {
  bool gpu = false;
  std::string_view kernel;  // Empty leaves the choice to the plan.
  Format format = Format::kNvfp4;
  DType dtype = DType::kBf16;
  InputQuant input_quant = InputQuant::kAsGiven;
  std::optional<Format> a_format;  // The only one that a matmul takes.
};

std::ostream& operator<<(std::ostream& out, const KernelCase& kernel_case);

// Every kernel of the operation in this build, in each format and type that it accepts.
std::vector<KernelCase> forced_cases(Op op);

// Each kind of device, in each format and type that it promises, with no kernel forced.
std::vector<KernelCase> planned_cases(std::span<const Format> formats = kFormats);

// Those of `cases` that are for a GPU.
std::vector<KernelCase> on_gpu(std::vector<KernelCase> cases);

// Either side of every tile's height and of every point where selection may change its mind.
inline constexpr std::array<int64_t, 30> kBatchSizes{1,   2,   7,   8,   9,   15,  16,  17,  31,  32,
                                                     33,  47,  48,  49,  63,  64,  65,  95,  96,  97,
                                                     127, 128, 129, 159, 160, 161, 255, 256, 257, 601};

// Skips, with the reason, a case that this machine cannot run.
class KernelTest : public testing::TestWithParam<KernelCase> {
 protected:
  void SetUp() override;

  const Device& device() const { return device_; }
  static Format format() { return GetParam().format; }
  static DType dtype() { return GetParam().dtype; }
  static InputQuant input_quant() { return GetParam().input_quant; }
  static bool on_fp8_cores() { return GetParam().kernel.find("fp4_fp8_") != std::string_view::npos; }
  static int64_t block() { return block_size(format()); }

  // A persistent kernel then has two blocks, so that a small problem takes each round its rings several times.
  void use_two_sms() {
    if (!device_.is_cpu()) device_.cores = 2;
  }

  bool takes_only_groups() const;

  // Whether the forced kernel turns this problem down. The test then counts as skipped, with the kernel's reason.
  bool refuses(Problem problem) const;

 private:
  Device device_;
};

testing::AssertionResult is_refused(const std::function<void()>& statement,
                                    std::initializer_list<std::string_view> phrases);

}  // namespace blockscale::test
