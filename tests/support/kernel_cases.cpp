#include "support/kernel_cases.h"

#include <algorithm>
#include <cstdlib>

namespace blockscale::test {
namespace {

// With `of_device`, only reasons that hold for every problem count.
std::string reason_against(const KernelCase& kernel_case, const Problem& problem, const Device& device,
                           bool of_device) {
  for (const Verdict& verdict : select(problem, device).verdicts) {
    if (verdict.name != kernel_case.kernel || verdict.supported()) continue;
    const auto refuse = verdict.kernel->refuse;
    const char* own_rule = refuse != nullptr ? refuse(problem, device) : nullptr;
    if (!of_device || own_rule == nullptr || verdict.reason != own_rule) return verdict.reason;
  }
  return {};
}

// The tests are what proves a kernel.
const int kTrustsEveryKernel [[maybe_unused]] = setenv("BLOCKSCALE_UNPROVEN_KERNELS", "1", 0);

void skip(std::string_view kernel, const std::string& reason) { GTEST_SKIP() << kernel << ": " << reason; }

}  // namespace

std::ostream& operator<<(std::ostream& out, const KernelCase& kernel_case) {
  out << (kernel_case.gpu ? "Gpu_" : "Cpu_");
  if (!kernel_case.kernel.empty()) out << kernel_case.kernel << "_with_";
  out << name_of(kernel_case.format) << '_' << name_of(kernel_case.dtype);
  std::string mode(name_of(kernel_case.input_quant));
  std::ranges::replace(mode, '-', '_');
  return is_block_scaled(kernel_case.input_quant) ? out << "_as_" << mode : out;
}

std::vector<KernelCase> forced_cases(Op op) {
  std::vector<KernelCase> cases;
  for (const KernelFile& file : kernel_files()) {
    if (file.kernels == nullptr) continue;
    for (const Kernel& kernel : file.kernels()) {
      if (!serves(kernel, op)) continue;
      const Needs& needs = kernel.needs;
      KernelCase one{.gpu = file.targets != "cpu", .kernel = kernel.name};
      needs.a_formats.for_each([&](Format format) { one.a_format = format; });
      needs.formats.for_each([&](Format format) {
        if (op == Op::kMatmul && has_float_scales(format)) return;  // Only packed weights have them.
        needs.dtypes.for_each([&](DType dtype) {
          needs.input_quant.for_each([&](InputQuant input_quant) {
            std::tie(one.format, one.dtype, one.input_quant) = std::tie(format, dtype, input_quant);
            // Kernels of 16-bit values all round their input by one and the same pass.
            const bool rounds = input_quant != InputQuant::kAsGiven && needs.input_quant.contains(InputQuant::kAsGiven);
            const bool stands_for_all = kernel.name.ends_with("_t64") || kernel.name == "sm90_mxfp4_bf16_t80" ||
                                        kernel.name == "sm90_mxfp4_bf16_skinny" ||
                                        kernel.name == "sm80_mxfp4_bf16_t16_split";
            if (suits(input_quant, format) && (!rounds || stands_for_all)) cases.push_back(one);
          });
        });
      });
    }
  }
  return cases;
}

std::vector<KernelCase> planned_cases(std::span<const Format> formats) {
  std::vector<KernelCase> cases;
  for (const bool gpu : {false, true}) {
    for (const Format format : formats) {
      for (const DType dtype : {DType::kBf16, DType::kF16, DType::kF32}) {
        if (!gpu || dtype != DType::kF32) cases.push_back({gpu, {}, format, dtype});
      }
    }
  }
  return cases;
}

std::vector<KernelCase> on_gpu(std::vector<KernelCase> cases) {
  std::erase_if(cases, [](const KernelCase& kernel_case) { return !kernel_case.gpu; });
  if (cases.empty()) cases.push_back({.gpu = true});  // So that a CPU-only build says what it skips.
  return cases;
}

void KernelTest::SetUp() {
  if (GetParam().gpu) {
    SKIP_WITHOUT_GPU();
  }
  device_ = GetParam().gpu ? cuda_device(0) : cpu_device();
  for (const Op op : {Op::kGemm, Op::kMoe}) {
    const Problem problem{.op = op,
                          .format = format(),
                          .dtype = dtype(),
                          .m = 1,
                          .n = 64,
                          .k = 64,
                          .top_k = 1,
                          .input_quant = input_quant()};
    const std::string reason = reason_against(GetParam(), problem, device_, true);
    if (!reason.empty()) return skip(GetParam().kernel, reason);
  }
}

bool KernelTest::takes_only_groups() const {
  const Problem dense{.format = format(), .dtype = dtype(), .m = 1, .n = 64, .k = 64, .input_quant = input_quant()};
  return reason_against(GetParam(), dense, device_, false) == "takes only groups";
}

bool KernelTest::refuses(Problem problem) const {
  if (GetParam().kernel.empty()) return false;
  problem.m = 1;
  const std::string reason = reason_against(GetParam(), problem, device_, false);
  if (!reason.empty()) skip(GetParam().kernel, reason);
  return !reason.empty();
}

testing::AssertionResult is_refused(const std::function<void()>& statement,
                                    std::initializer_list<std::string_view> phrases) {
  try {
    statement();
  } catch (const Error& error) {
    const std::string_view sentence = error.what();
    for (const std::string_view phrase : phrases) {
      if (sentence.find(phrase) == std::string_view::npos) {
        return testing::AssertionFailure() << "\"" << sentence << "\" does not say \"" << phrase << "\"";
      }
    }
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "nothing was refused";
}

}  // namespace blockscale::test
