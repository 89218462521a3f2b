#include "kernels/blackwell/restage.h"
#include "kernels/cuda/common/runs.cuh"

namespace blockscale::blackwell {
namespace {

constexpr int kThreads = 256;

__device__ void restage_scales(const InputMatrix& matrix, int64_t first_line, int64_t chunk, uint8_t* to) {
  const int tiles = scale_tiles_of(matrix.format);
  const unsigned tile = threadIdx.x / kTaskRows;
  const int64_t line = first_line + threadIdx.x % kTaskRows;
  if (tile >= static_cast<unsigned>(tiles)) return;
  std::array<uint8_t, 4> word{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int64_t block = (chunk * tiles + tile) * 4 + i;
    if (line < matrix.lines() && block < matrix.blocks()) word[i] = matrix.scale(line, block);
  }
  cuda::store_run<true>(to + tile * kScaleTileBytes + scale_word_offset(threadIdx.x), word);
}

// A thread moves 8 bytes at a time, the least that a block has.
__device__ void restage_rows(const InputMatrix& matrix, int64_t first_line, int64_t chunk, uint8_t* to) {
  const auto pieces = static_cast<unsigned>(code_bytes(matrix.format, kScaledK) / 8);
  const int64_t byte = (chunk * pieces + threadIdx.x % pieces) * 8;
  for (int64_t row = first_line + threadIdx.x / pieces; row < min(first_line + kTaskRows, matrix.rows);
       row += kThreads / pieces) {
    const bool inside = byte < code_bytes(matrix.format, matrix.cols);
    cuda::store_run<true>(to + row * row_bytes_of(matrix.format, matrix.cols) + byte,
                          inside ? cuda::load_run<8>(matrix.codes_at(row, 0) + byte) : std::array<uint8_t, 8>{});
  }
}

// A thread transposes 16 k of 4 lines. A warp reads and writes whole sectors.
__device__ void restage_columns(const InputMatrix& matrix, int64_t first_line, int64_t chunk, uint8_t* to) {
  const int64_t line = first_line + threadIdx.x % 64 / 2 * 4;
  const int64_t k = chunk * kScaledK + threadIdx.x / 64 * 32 + threadIdx.x % 2 * 16;
  if (line >= matrix.cols) return;
  std::array<uint8_t, 16> lines[4];
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const auto codes = k + i < matrix.rows
                           ? cuda::load_run<4>(matrix.codes + (k + i) * matrix.codes_stride_bytes + line)
                           : std::array<uint8_t, 4>{};
#pragma unroll
    for (int j = 0; j < 4; ++j) lines[j][i] = codes[j];
  }
#pragma unroll
  for (int j = 0; j < 4; ++j)
    cuda::store_run<true>(to + (line + j) * row_bytes_of(matrix.format, matrix.rows) + k, lines[j]);
}

__global__ void __launch_bounds__(kThreads) restage(const __grid_constant__ RestageParams params) {
  cuda::wait_for_previous_kernel();
  int index = 0;
  for (int64_t tile = blockIdx.x; tile < params.tiles; tile += gridDim.x) {
    while (tile >= params.operands[index].end_tile) ++index;
    const Restaging& operand = params.operands[index];
    const InputMatrix& matrix = operand.matrix;
    const int64_t own = tile - (index > 0 ? params.operands[index - 1].end_tile : 0);
    const int64_t chunk = own % chunks_of(matrix.length());
    const int64_t line = own / chunks_of(matrix.length()) * kTaskRows;
    if (operand.scales != nullptr)
      restage_scales(matrix, line, chunk, operand.scales + own * scale_tiles_of(matrix.format) * kScaleTileBytes);
    if (operand.codes == nullptr) continue;
    matrix.columnwise ? restage_columns(matrix, line, chunk, operand.codes)
                      : restage_rows(matrix, line, chunk, operand.codes);
  }
}

}  // namespace

LaunchCode launch_restage(const RestageParams& params, const Device& device, void* stream) {
  if (params.tiles == 0) return cudaSuccess;
  const cuda::Grid grid{std::min<int64_t>(params.tiles, std::numeric_limits<int32_t>::max()), kThreads};
  return cuda::launch_chained(restage, grid, device, stream, params);
}

}  // namespace blockscale::blackwell
