// Makes ExpandedTiles from operands of any format.
#include "kernels/cuda/common/codes.cuh"
#include "kernels/cuda/matmul/tiling.cuh"

namespace blockscale::cuda {
namespace {

template <Format kFormat>
__device__ uint32_t expand_pair(uint32_t codes, float scale) {
  const float2 elements = decode_pair<kFormat>(codes);
  return pack_pair<DType::kBf16>(elements.x * scale, elements.y * scale);
}

// A thread takes 16 k of two lines.
template <Format kFormat>
__device__ void expand_rows(const TileJob& job) {
  constexpr int kBytes = code_bytes(kFormat, 16);
  const InputMatrix& matrix = job.operand.matrix;
  const auto chunk = static_cast<int>(threadIdx.x % 4 * 2);
  const int64_t k = job.first_col + 8 * chunk;
  const auto line = [](int i) { return static_cast<int>(threadIdx.x / 4) + i * (kTilingThreads / 4); };
  std::array<uint8_t, kBytes> codes[2]{};
  uint32_t scales[2]{};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    if (line(i) >= job.rows || 8 * chunk >= job.cols) continue;
    const int64_t row = job.first_row + line(i);
    codes[i] = load_run<kBytes>(matrix.row_codes(row) + code_bytes(kFormat, k));
    scales[i] = matrix.scale(row, k / block_size(kFormat));
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float scale = decode_scale(scales[i], kFormat);
    uint32_t pairs[2][4];
#pragma unroll
    for (int j = 0; j < 8; ++j) {
      const uint32_t two =
          is_fp4(kFormat) ? codes[i][j] : codes[i][2 * j % kBytes] | codes[i][(2 * j + 1) % kBytes] << 8;
      pairs[j / 4][j % 4] = expand_pair<kFormat>(two, scale);
    }
    job.store(line(i), chunk, pairs[0]);
    job.store(line(i), chunk + 1, pairs[1]);
  }
}

// A thread takes 8 k of 4 lines, and transposes them. A warp reads and writes whole sectors.
template <Format kFormat>
__device__ void expand_columns(const TileJob& job) {
  const InputMatrix& matrix = job.operand.matrix;
  const auto chunk = static_cast<int>(threadIdx.x % 4 + threadIdx.x / 128 * 4);
  const auto line = static_cast<int>(threadIdx.x % 128 / 4 * 4);
  const int64_t k = job.first_row + 8 * chunk;
  const int64_t col = job.first_col + line;
  std::array<uint8_t, 4> codes[8]{};
  uint32_t scales[4]{};
  if (line < job.cols && 8 * chunk < job.rows) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (8 * chunk + i < job.rows) codes[i] = load_run<4>(matrix.row_codes(k + i) + col);
    }
    load_column_scales(matrix, col, k, scales);
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float scale = decode_e8m0(scales[j]);
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = expand_pair<kFormat>(codes[2 * i][j] | codes[2 * i + 1][j] << 8, scale);
    job.store(line + j, chunk, pairs);
  }
}

__global__ void __launch_bounds__(kTilingThreads) expand(const __grid_constant__ TilingParams params) {
  const TileJob job = own_tile<ExpandedTile>(params);
  if (job.tile == nullptr) return;
  const InputMatrix& matrix = job.operand.matrix;
  if (!matrix.columnwise) {
    with_format(matrix.format, [&](auto format) { expand_rows<decltype(format)::value>(job); });
  } else if (matrix.format == Format::kMxfp8E4m3) {
    expand_columns<Format::kMxfp8E4m3>(job);
  } else {
    expand_columns<Format::kMxfp8E5m2>(job);
  }
}

}  // namespace

LaunchCode launch_expand(const TilingParams& params, const Device& device, void* stream) {
  return launch_tiling(expand, params, device, stream);
}

}  // namespace blockscale::cuda
