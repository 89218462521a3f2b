#include "kernels/cuda/common/codes.cuh"
#include "kernels/cuda/common/ptx.cuh"
#include "kernels/cuda/common/runs.cuh"
#include "kernels/cuda/matmul/expand.h"

namespace blockscale::cuda {
namespace {

constexpr int kThreads = 256;

struct Expansion {
  InputMatrix matrix;
  std::byte* tiles;
  int32_t k_tiles;
  bool permuted;
  int64_t end_tile;  // Numbered through the launch.
};

struct Params {
  int64_t tiles;
  std::array<Expansion, 2 * MatmulBatch::kMostProducts> operands;
};

struct Destination {
  std::byte* tile;
  bool permuted;

  // Lane t of a quad gets the MMA's columns 8j + 2t and 8j + 2t + 1, so line 8t + 2j + i goes there.
  __device__ void store(uint32_t line, uint32_t chunk, const uint32_t (&pairs)[4]) const {
    if (permuted) line = (line & ~0x1EU) | (line >> 2 & 6) | (line << 2 & 0x18);
    __stwb(reinterpret_cast<uint4*>(tile + swizzled_offset(line, chunk)), {pairs[0], pairs[1], pairs[2], pairs[3]});
  }
};

template <Format kFormat>
__device__ uint32_t expand_pair(uint32_t codes, float scale) {
  const float2 elements = decode_pair<kFormat>(codes);
  return pack_pair<DType::kBf16>(elements.x * scale, elements.y * scale);
}

// A thread takes 16 k of two lines.
template <Format kFormat>
__device__ void expand_rows(const InputMatrix& matrix, int64_t first_line, int64_t first_k, Destination to) {
  constexpr int kBytes = code_bytes(kFormat, 16);
  const uint32_t chunk = threadIdx.x % 4 * 2;
  const int64_t k = first_k + 8 * chunk;
  const auto line = [](int i) { return threadIdx.x / 4 + i * (kThreads / 4); };
  std::array<uint8_t, kBytes> codes[2]{};
  uint32_t scales[2]{};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int64_t row = first_line + line(i);
    if (row >= matrix.rows || k >= matrix.cols) continue;
    codes[i] = load_run<kBytes>(matrix.codes + row * matrix.codes_stride_bytes + code_bytes(kFormat, k));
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
    to.store(line(i), chunk, pairs[0]);
    to.store(line(i), chunk + 1, pairs[1]);
  }
}

// A thread takes 8 k of 4 lines, and transposes them. A warp reads and writes whole sectors.
template <Format kFormat>
__device__ void expand_columns(const InputMatrix& matrix, int64_t first_line, int64_t first_k, Destination to) {
  const uint32_t chunk = threadIdx.x % 4 + threadIdx.x / 128 * 4;
  const uint32_t line = threadIdx.x % 128 / 4 * 4;
  const int64_t k = first_k + 8 * chunk;
  const int64_t col = first_line + line;
  std::array<uint8_t, 4> codes[8]{};
  uint32_t scales[4]{};
  if (col < matrix.cols && k < matrix.rows) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (k + i < matrix.rows) codes[i] = load_run<4>(matrix.codes + (k + i) * matrix.codes_stride_bytes + col);
    }
    // In the tiled layout, consecutive lines of an aligned 32 lie 16 bytes apart.
    const uint8_t* scale = &matrix.scale(col, k / 32);
#pragma unroll
    for (int j = 0; j < 4; ++j) scales[j] = scale[matrix.scale_layout == ScaleLayout::kLinear ? j : 16 * j];
  }
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    const float scale = decode_e8m0(scales[j]);
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs[i] = expand_pair<kFormat>(codes[2 * i][j] | codes[2 * i + 1][j] << 8, scale);
    to.store(line + j, chunk, pairs);
  }
}

__global__ void __launch_bounds__(kThreads) expand(const __grid_constant__ Params params) {
  wait_for_previous_kernel();
  int index = 0;
  for (int64_t tile = blockIdx.x; tile < params.tiles; tile += gridDim.x) {
    while (tile >= params.operands[index].end_tile) ++index;
    const Expansion& operand = params.operands[index];
    const InputMatrix& matrix = operand.matrix;
    const auto own = static_cast<uint32_t>(tile - (index > 0 ? params.operands[index - 1].end_tile : 0));
    const int64_t line = own / operand.k_tiles * kTileLines;
    const int64_t k = own % operand.k_tiles * kTileK;
    const Destination to{operand.tiles + int64_t{own} * kTileBytes, operand.permuted};
    if (!matrix.columnwise) {
      with_format(matrix.format, [&](auto format) { expand_rows<decltype(format)::value>(matrix, line, k, to); });
    } else if (matrix.format == Format::kMxfp8E4m3) {
      expand_columns<Format::kMxfp8E4m3>(matrix, line, k, to);
    } else {
      expand_columns<Format::kMxfp8E5m2>(matrix, line, k, to);
    }
  }
}

constexpr int64_t k_tiles_of(int64_t k) { return std::max<int64_t>(ceil_div(k, kTileK), 1); }

constexpr int64_t tiles_of(const MatmulBackend& backend, int64_t lines, int64_t k) {
  return round_up(lines, backend.task_side) / kTileLines * k_tiles_of(k);
}

LaunchCode run_batch(const MatmulBackend& backend, std::span<const MatmulOperands> products, DType dtype,
                     const Device& device, const MatmulCall& call) {
  Params params{};
  MatmulBatch batch{.dtype = dtype};
  for (size_t index = 0; index < products.size(); ++index) {
    const MatmulOperands& product = products[index];
    const auto k_tiles = static_cast<int32_t>(k_tiles_of(product.k()));
    const auto place = [&](const InputMatrix& matrix, bool is_b) {
      std::byte* const tiles = call.workspace + params.tiles * kTileBytes;
      params.tiles += tiles_of(backend, matrix.lines(), product.k());
      params.operands[2 * index + (is_b ? 1 : 0)] = {matrix, tiles, k_tiles, is_b, params.tiles};
      return tiles;
    };
    batch.tasks += ceil_div(product.m(), backend.task_side) * ceil_div(product.n(), backend.task_side);
    const std::byte* const a_tiles = place(product.a, false);
    batch.products[index] = tiled_product(product, a_tiles, place(product.b, true), k_tiles, batch.tasks);
  }
  const Grid grid{std::min<int64_t>(params.tiles, std::numeric_limits<int32_t>::max()), kThreads};
  if (const LaunchCode code = launch_chained(expand, grid, device, call.stream, params)) return code;
  return backend.launch(batch, device, call.stream);
}

}  // namespace

int64_t expanded_bytes(const MatmulBackend& backend, const Problem& problem) {
  return (tiles_of(backend, problem.m, problem.k) + tiles_of(backend, problem.n, problem.k)) * kTileBytes;
}

LaunchCode expand_and_multiply(const MatmulBackend& backend, const Problem& problem, const Device& device,
                               const MatmulCall& call) {
  return for_each_batch(call.products, [&](std::span<const MatmulOperands> products) {
    return run_batch(backend, products, problem.dtype, device, call);
  });
}

}  // namespace blockscale::cuda
