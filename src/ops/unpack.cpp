#include "ops/unpack.h"

#include "arch/cuda.h"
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

// One of the place's groups, and its part of the output.
RestoreJob job_for(const Place& place, int64_t piece, const std::byte* group, const OutputMatrix& whole, float* bias) {
  const int64_t first_row = place.side_by_side ? 0 : piece * place.rows_in_group();
  const int64_t first_col = place.side_by_side ? piece * place.shape.k : 0;
  RestoreJob job{place.shape, group, place.first_row, place.row_step, whole};
  job.output.rows = place.rows_in_group();
  job.output.codes = whole.codes_at(first_row, first_col);
  job.output.scales = whole.scales_at(first_row, first_col);
  if (piece > 0) job.output.global_scale.address = nullptr;
  if (bias != nullptr && first_col == 0) job.bias = bias + first_row;
  return job;
}

void restore_on_host(const Packing& packing, const RestoreJob& job) {
  constexpr int64_t kRowsPerTask = 64;
  parallel_for(ceil_div(job.output.rows, kRowsPerTask), [&](int64_t task, int) {
    for (int64_t row = task * kRowsPerTask; row < std::min(job.output.rows, (task + 1) * kRowsPerTask); ++row) {
      job.write_terms(row, packing.restore_row(job.shape, job.group, job.first_row + row * job.row_step,
                                               job.output.codes_at(row, 0), job.output.scales_at(row, 0)));
    }
  });
}

// Fails unless all of it is in one kind of memory.
bool is_output_on_gpu(const OutputMatrix& matrix, const float* bias, const Device& device) {
  const bool on_gpu = is_on_gpu(matrix.codes, device, "output.codes");
  using Named = std::pair<const void*, std::string_view>;
  for (const auto& [data, name] : {Named{matrix.scales, "output.scales"},
                                   Named{matrix.global_scale.address, "output.global_scale"}, Named{bias, "bias"}}) {
    if (data != nullptr && is_on_gpu(data, device, name) != on_gpu) {
      fail(Status::kInvalidArgument, "output.codes is in {} memory, but {} is not", on_gpu ? "GPU" : "host", name);
    }
  }
  return on_gpu;
}

}  // namespace

LinearOutput::LinearOutput(const OutputMatrix& matrix) : matrix_(matrix) {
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

void unpack(const PackedWeights& weights, int64_t index, const LinearOutput& output, float* bias) {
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
  const Device device = weights.ordinal == kCpuOrdinal ? cpu_device() : cuda_device(weights.ordinal);
  const cuda::DeviceScope scope(device.ordinal);
  if (matrix.rows == 0) {
    const float one = 1;
    if (matrix.global_scale.address != nullptr) copy_bytes(device, matrix.global_scale.address, &one, sizeof one);
    return;
  }

  const bool on_gpu = is_output_on_gpu(matrix, bias, device);
  const bool stages = !device.is_cpu() && !on_gpu;
  const int64_t group_bytes = packing.group_bytes(place.shape);
  const Buffer staging(cpu_device(), stages ? group_bytes : 0);
  for (int64_t piece = 0; piece < place.groups; ++piece) {
    const std::byte* group = weights.data + place.offset_bytes + piece * group_bytes;
    if (stages) copy_bytes(device, staging.data(), group, group_bytes);
    const RestoreJob job = job_for(place, piece, stages ? staging.data() : group, matrix, bias);
    on_gpu ? packing.on_gpu.restore(device, job) : restore_on_host(packing, job);
  }
}

}  // namespace blockscale
