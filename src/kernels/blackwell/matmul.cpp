#include "kernels/blackwell/matmul.h"

#include "kernels/blackwell/restage.h"

namespace blockscale::blackwell {
namespace {

bool is_aligned(const void* data, int64_t stride_bytes, int alignment) {
  return (reinterpret_cast<uintptr_t>(data) | stride_bytes) % alignment == 0;
}

bool has_whole_stages(const InputMatrix& matrix) { return matrix.length() == stages_of(matrix.length()) * kScaledK; }

// Decides where each operand of a batch is read from.
class Staging {
 public:
  struct Source {
    cuda::MappedRows codes;
    const std::byte* scales;
  };

  explicit Staging(std::byte* workspace) : free_(reinterpret_cast<uint8_t*>(workspace)) {}

  Source add(const InputMatrix& matrix, bool spread) {
    const int64_t lines = matrix.lines();
    const int64_t k = matrix.length();
    // TMA fills the end of a short stage with zeros, but only zeros for scales cannot make a NaN of them.
    const bool scales_stay =
        matrix.scale_layout == ScaleLayout::kTiled128x4 && has_whole_stages(matrix) && is_aligned(matrix.scales, 0, 16);
    const bool codes_stay = !matrix.columnwise && k > 0 && (!spread || has_whole_stages(matrix)) &&
                            is_aligned(matrix.codes, matrix.codes_stride_bytes, spread ? 32 : 16);
    uint8_t* const scales = free_;
    uint8_t* const codes = scales + scale_bytes_of(matrix.format, lines, k);
    free_ += staged_bytes(matrix.format, lines, k);
    if (!scales_stay || !codes_stay) {
      params_.tiles += ceil_div(lines, kTaskRows) * stages_of(k);
      params_.operands[count_++] = {matrix, codes_stay ? nullptr : codes, scales_stay ? nullptr : scales,
                                    params_.tiles};
    }
    const int64_t row_bytes = row_bytes_of(matrix.format, k);
    return {codes_stay
                ? cuda::MappedRows{matrix.codes, lines, code_bytes(matrix.format, k), matrix.codes_stride_bytes, spread}
                : cuda::MappedRows{codes, lines, row_bytes, row_bytes, spread},
            reinterpret_cast<const std::byte*>(scales_stay ? matrix.scales : scales)};
  }

  const RestageParams& params() const { return params_; }

 private:
  uint8_t* free_;
  RestageParams params_{};
  int count_ = 0;
};

}  // namespace

int64_t matmul_workspace_bytes(const Problem& problem, Format a_format) {
  return staged_bytes(a_format, problem.m, problem.k) + staged_bytes(problem.format, problem.n, problem.k);
}

LaunchCode run_matmul(const MatmulBackEnd& back_end, const Problem& problem, const Device& device,
                      const MatmulCall& call) {
  return cuda::for_each_batch(call.products, [&](std::span<const MatmulOperands> products) {
    Staging staging(call.workspace);
    MatmulParams params{};
    params.batch.dtype = problem.dtype;
    for (size_t index = 0; index < products.size(); ++index) {
      const MatmulOperands& product = products[index];
      const Staging::Source a = staging.add(product.a, is_spread(product.a.format, product.b.format));
      const Staging::Source b = staging.add(product.b, is_spread(product.b.format, product.a.format));
      const int line_bytes = line_bytes_of(product.a.format, product.b.format);
      params.maps[index] = {box_map(a.codes, kTaskRows, line_bytes, device),
                            box_map(b.codes, kTaskRows / back_end.cluster_ctas, line_bytes, device)};
      params.batch.tasks += ceil_div(product.m(), back_end.cluster_ctas * kTaskRows) * ceil_div(product.n(), kTaskRows);
      params.batch.products[index] = cuda::tiled_product(
          product, a.scales, b.scales, static_cast<int32_t>(stages_of(product.k())), params.batch.tasks);
    }
    if (const LaunchCode code = launch_restage(staging.params(), device, call.stream)) return code;
    return back_end.launch(params, params.batch.tasks, device, call.stream);
  });
}

}  // namespace blockscale::blackwell
