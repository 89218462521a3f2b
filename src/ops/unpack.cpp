#include "ops/unpack.h"

#include <cstring>

#include "base/checked.h"
#include "base/parallel.h"

namespace blockscale {
namespace {

// Where a matrix lies: in rows first_row, first_row + row_step, ... of each of some adjacent groups.
struct Place {
  GroupShape shape;
  int64_t offset_bytes = 0;
  int64_t groups = 1;
  int64_t first_row = 0;
  int64_t row_step = 1;
  bool side_by_side = false;  // The groups are pieces of its columns, not of its rows.

  int64_t rows_in_group() const { return shape.rows / row_step; }
  int64_t rows() const { return rows_in_group() * (side_by_side ? 1 : groups); }
  int64_t cols() const { return shape.k * (side_by_side ? groups : 1); }
};

Place place_of(const PackedWeights& weights, int64_t index) {
  const Problem& problem = weights.problem;
  const auto group_bytes = weights.packing->group_bytes;
  if (problem.op != Op::kMoe) {
    check_range(index, 0, problem.groups - 1, "index");
    return {problem.gemm_shape(), index * group_bytes(problem.gemm_shape())};
  }
  const int64_t matrices = problem.expert_matrices();
  const int64_t interleaved = matrices - 1;  // All but the down matrix share a group, row by row.
  const bool has_shared = problem.shared_experts > 0 || weights.annex.packing != nullptr;
  check_range(index, 0, matrices * (problem.groups + (has_shared ? 1 : 0)) - 1, "index");
  const int64_t expert = index / matrices;
  const int64_t pieces = expert < problem.groups ? 1 : problem.shared_experts;
  const int64_t gated_bytes = group_bytes(problem.gate_up_shape());
  if (index % matrices < interleaved)
    return {problem.gate_up_shape(), expert * gated_bytes, pieces, index % matrices, interleaved};
  return {.shape = problem.down_shape(),
          .offset_bytes = problem.all_groups() * gated_bytes + expert * group_bytes(problem.down_shape()),
          .groups = pieces,
          .side_by_side = true};
}

void unpack_group(const Packing& packing, const Place& place, int64_t piece, const std::byte* group,
                  const HostOutput& output, float* bias) {
  constexpr int64_t kRowsPerTask = 64;
  const int64_t rows = place.rows_in_group();
  const int64_t first_row = place.side_by_side ? 0 : piece * rows;
  const int64_t first_col = place.side_by_side ? piece * place.shape.k : 0;
  parallel_for(ceil_div(rows, kRowsPerTask), [&](int64_t task, int) {
    for (int64_t row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) {
      const int64_t to = first_row + row;
      const RowTerms terms = packing.restore_row(place.shape, group, place.first_row + row * place.row_step,
                                                 output.codes(to, first_col), output.scales(to, first_col));
      if (first_col > 0) continue;
      if (bias != nullptr) std::memcpy(bias + to, &terms.bias, sizeof *bias);
      if (to == 0) output.set_multiplier(terms.multiplier);
    }
  });
}

}  // namespace

HostOutput::HostOutput(const OutputMatrix& matrix) : matrix_(matrix) {
  check_weight_shape(view_as<ScaledMatrix>(matrix));
  if (matrix.scale_layout != ScaleLayout::kLinear) fail(Status::kUnsupported, "output must have linear scales");
  if (has_global_scale(matrix.format) && matrix.global_scale.address == nullptr) {
    fail(Status::kInvalidArgument, "output.global_scale is null, but {} has one", name_of(matrix.format));
  }
  const Operand codes("output.codes", matrix.codes, 1, matrix.rows, code_bytes(matrix.format, matrix.cols),
                      matrix.codes_stride_bytes);
  const Operand scales("output.scales", matrix.scales, 1, matrix.rows, matrix.row_scale_bytes(),
                       matrix.scales_stride_bytes);
  codes.check_apart_from({scales});
  matrix_.codes_stride_bytes = codes.stride();
  matrix_.scales_stride_bytes = scales.stride();
}

// A double's two reciprocals lose far less than half of a float's last place, so a divisor comes back as it was.
void HostOutput::set_multiplier(double multiplier) const {
  const auto value = static_cast<float>(matrix_.global_scale.divides ? 1 / multiplier : multiplier);
  if (matrix_.global_scale.address != nullptr) std::memcpy(matrix_.global_scale.address, &value, sizeof value);
}

void unpack(const PackedWeights& weights, int64_t index, const HostOutput& output, float* bias) {
  const Packing& packing = *weights.packing;
  const Place place = place_of(weights, index);
  const int64_t routed_matrices = weights.problem.expert_matrices() * weights.problem.groups;
  if (weights.annex.packing != nullptr && index >= routed_matrices) {
    return unpack(weights.annex_weights(), index - routed_matrices, output, bias);
  }
  const OutputMatrix& matrix = output.matrix();
  if (matrix.format != place.shape.format || matrix.rows != place.rows() || matrix.cols != place.cols()) {
    fail(Status::kInvalidArgument, "output is {} [{}, {}], but matrix {} is {} [{}, {}]", name_of(matrix.format),
         matrix.rows, matrix.cols, index, name_of(place.shape.format), place.rows(), place.cols());
  }
  if (matrix.rows == 0) return output.set_multiplier(1);

  const Device device = weights.ordinal == kCpuOrdinal ? cpu_device() : cuda_device(weights.ordinal);
  check_host_memory(matrix.codes, device, "output.codes");
  check_host_memory(matrix.scales, device, "output.scales");
  const int64_t group_bytes = packing.group_bytes(place.shape);
  const Buffer staging(cpu_device(), device.is_cpu() ? 0 : group_bytes);
  for (int64_t piece = 0; piece < place.groups; ++piece) {
    const std::byte* group = weights.data + place.offset_bytes + piece * group_bytes;
    if (!device.is_cpu()) copy_bytes(device, staging.data(), group, group_bytes);
    unpack_group(packing, place, piece, device.is_cpu() ? group : staging.data(), output, bias);
  }
}

}  // namespace blockscale
