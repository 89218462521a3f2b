#include "cli/commands/gemm_check.h"

#include <algorithm>
#include <cmath>

#include "cli/commands/device_choice.h"
#include "harness/batch.h"
#include "harness/checks.h"
#include "ops/gemm.h"

namespace blockscale::cli {
namespace {

constexpr int64_t kTokens = 2;
// A larger matrix is run a band of rows at a time, so that memory does not grow with it.
constexpr int64_t kValuesPerBand = 1 << 24;
constexpr int64_t kRowsPerBand = 1 << 16;

LayerCheck check_matrix(const Device& device, const GemmDesc& desc, const Linear& linear, const HiddenStates& input) {
  const GemmPlan plan(device, desc);
  const PackedWeights packed = plan.pack({&linear, 1});
  const HiddenStates output(desc.dtype, kTokens, desc.n);
  const Buffer device_input(device, input.values.bytes());
  const Buffer device_output(device, output.values.bytes());
  const Buffer workspace(device, plan.workspace_bytes(kTokens));
  copy_bytes(device, device_input.data(), input.values.data(), input.values.bytes());
  plan.run(packed, {.m = kTokens,
                    .input = device_input.data(),
                    .output = device_output.data(),
                    .workspace = {workspace.data(), workspace.bytes()}});
  copy_bytes(device, output.values.data(), device_output.data(), output.values.bytes());

  const reference::Values got = read_values(output.values.data(), desc.dtype, 0, kTokens * desc.n);
  const reference::Values want =
      reference::linear(linear, read_values(input.values.data(), desc.dtype, 0, kTokens * desc.k));
  const double error = reference::relative_error(got, want);
  return {device.name, error, error <= tolerance_of(desc.dtype),
          std::ranges::all_of(got, [](double value) { return std::isfinite(value); })};
}

}  // namespace

void add_to(std::optional<LayerCheck>& total, const LayerCheck& check) {
  if (!total) total = check;
  total->rel_error = std::max(total->rel_error, check.rel_error);
  total->matches &= check.matches;
  total->is_finite &= check.is_finite;
}

std::optional<LayerCheck> check_as_gemms(const Weight& weight, const std::string& device_flag) {
  if (weight.rows == 0 || weight.cols == 0) return std::nullopt;
  const int64_t step = std::min({kValuesPerBand / weight.cols, kRowsPerBand, weight.rows});
  GemmDesc desc{.format = *weight.format, .n = step, .k = weight.cols};
  Problem problem = problem_of(desc);
  problem.m = kTokens;
  const Device device = choose_device(device_flag, problem);
  const HiddenStates input = seeded_states(desc.dtype, kTokens, desc.k);
  std::optional<LayerCheck> total;
  for (int64_t index = 0; index < weight.count(); ++index) {
    for (int64_t row = 0; row < weight.rows; row += step) {
      desc.n = std::min(step, weight.rows - row);
      const RowRange rows{row, 1, desc.n};
      std::vector<std::vector<uint8_t>> storage;
      add_to(total, check_matrix(device, desc, {weight.read(index, rows, storage)}, input));
      MappedFile::release(weight.element_rows(index).slice(rows).extent());
    }
  }
  MappedFile::release(weight.scales->bytes);
  return total;
}

}  // namespace blockscale::cli
