#include "kernels/blackwell/matmul.h"

#include "kernels/blackwell/restage.h"

namespace blockscale::blackwell {
namespace {

bool is_aligned(const void* data, int64_t stride_bytes, int alignment) {
  return (reinterpret_cast<uintptr_t>(data) | stride_bytes) % alignment == 0;
}

bool has_whole_chunks(const InputMatrix& matrix) { return matrix.length() == chunks_of(matrix.length()) * kScaledK; }

// Decides where each operand of a batch is read from.
class Staging {
 public:
  struct Source {
    cuda::MappedRows codes;
    bool columnwise;
    const std::byte* scales;
  };

  explicit Staging(std::byte* workspace) : free_(reinterpret_cast<uint8_t*>(workspace)) {}

  Source add(const InputMatrix& matrix, bool spread) {
    const int64_t lines = matrix.lines();
    const int64_t k = matrix.length();
    // TMA fills the end of a short chunk with zeros, but only zeros for scales cannot make a NaN of them.
    const bool scales_stay =
        matrix.scale_layout == ScaleLayout::kTiled128x4 && has_whole_chunks(matrix) && is_aligned(matrix.scales, 0, 16);
    const bool codes_stay = k > 0 && (!spread || has_whole_chunks(matrix)) &&
                            is_aligned(matrix.codes, matrix.codes_stride_bytes, spread ? 32 : 16);
    uint8_t* const scales = free_;
    uint8_t* const codes = scales + scale_bytes_of(matrix.format, lines, k);
    free_ += staged_bytes(matrix.format, lines, k);
    if (!scales_stay || !codes_stay) {
      params_.tiles += ceil_div(lines, kTaskRows) * chunks_of(k);
      params_.operands[count_++] = {matrix, codes_stay ? nullptr : codes, scales_stay ? nullptr : scales,
                                    params_.tiles};
    }
    const int64_t row_bytes = row_bytes_of(matrix.format, k);
    return {codes_stay ? cuda::MappedRows{matrix.codes, matrix.rows, code_bytes(matrix.format, matrix.cols),
                                          matrix.codes_stride_bytes, spread}
                       : cuda::MappedRows{codes, lines, row_bytes, row_bytes, spread},
            codes_stay && matrix.columnwise, reinterpret_cast<const std::byte*>(scales_stay ? matrix.scales : scales)};
  }

  const RestageParams& params() const { return params_; }

 private:
  uint8_t* free_;
  RestageParams params_{};
  int count_ = 0;
};

// A stage has that many lines, which come in `slices` boxes.
tma::TensorMap map_of(const Staging::Source& source, const Tiling& tiling, int lines, int slices,
                      const Device& device) {
  return source.columnwise
             ? box_map(source.codes, tiling.chunk_k / slices, lines, device)
             : box_map(source.codes, lines / slices, tiling.stage_chunks * tiling.chunk_line_bytes, device);
}

}  // namespace

int64_t matmul_workspace_bytes(const Problem& problem, Format a_format) {
  return staged_bytes(a_format, problem.m, problem.k) + staged_bytes(problem.format, problem.n, problem.k);
}

LaunchCode run_matmul(const Tiling& tiling, MatmulLauncher launch, const Problem& problem, const Device& device,
                      const MatmulCall& call) {
  return cuda::for_each_batch(call.products, [&](std::span<const MatmulOperands> products) {
    Staging staging(call.workspace);
    MatmulParams params{};
    params.batch.dtype = problem.dtype;
    for (size_t index = 0; index < products.size(); ++index) {
      const MatmulOperands& product = products[index];
      const Staging::Source a = staging.add(product.a, is_spread(product.a.format, product.b.format));
      const Staging::Source b = staging.add(product.b, is_spread(product.b.format, product.a.format));
      const int slices = receivers_of(tiling.sharing);
      params.maps[index] = {map_of(a, tiling, tiling.rows, 1, device), map_of(b, tiling, kHeldLines, slices, device)};
      const int height = ctas_of(tiling.sharing) * tiling.rows;
      const int32_t raster_tasks =
          raster_height(height * code_bytes(product.a.format, product.k()), cuda::kMostRasterRows / height, device);
      params.readings[index] = {a.columnwise, b.columnwise, static_cast<uint8_t>(raster_tasks)};
      params.batch.tasks += ceil_div(product.m(), height) * ceil_div(product.n(), tiling.lines);
      params.batch.products[index] = cuda::tiled_product(
          product, a.scales, b.scales, static_cast<int32_t>(chunks_of(product.k())), params.batch.tasks);
    }
    if (const LaunchCode code = launch_restage(staging.params(), device, call.stream)) return code;
    return launch(params, params.batch.tasks, device, call.stream);
  });
}

}  // namespace blockscale::blackwell
