// A block takes a row, and a thread 16 values at a time. A scale for the whole row takes a pass of its own,
// unless the row is short enough for one warp's registers.
#include "kernels/cuda/common/codes.cuh"
#include "kernels/cuda/common/runs.cuh"
#include "kernels/cuda/moe/quantize_rows.h"

namespace blockscale::cuda {
namespace {

constexpr int kRun = 16;
constexpr int kMostThreads = 512;
constexpr float kRoundsToInteger = 0x1.8p23F;  // Adding it leaves the nearest integer in the low bits.

using Run = std::array<float, kRun>;

struct Params {
  RowCoding coding;
  GemmParams product;
  std::byte* to;
  InputScales scales;
  ScheduleCounters* counters;
  float static_scale;

  __device__ Run load(int64_t row, int col) const {
    if (col >= product.k) return {};
    return load_floats<kRun>(product.input + row * product.input_stride_bytes, coding.dtype, col);
  }

  // Four values of each of a chunk's four blocks.
  __device__ Run load_transposed(int64_t row, int col) const {
    Run run{};
#pragma unroll
    for (int first = 0; first < kRun; first += 4) {
      const int k = col / rounded::kChunkK * rounded::kChunkK + rounded::transposed_k(col % rounded::kChunkK + first);
      if (k >= product.k) break;
      const auto four = load_floats<4>(product.input + row * product.input_stride_bytes, coding.dtype, k);
#pragma unroll
      for (int i = 0; i < 4; ++i) run[first + i] = four[i];
    }
    return run;
  }
};

template <class BitsOf>
__device__ float row_amax(const Params& params, int64_t row, BitsOf bits_of) {
  __shared__ int32_t warp_amax[kMostThreads / 32];
  int32_t amax = 0;
  for (unsigned col = threadIdx.x * kRun; col < static_cast<unsigned>(params.product.k); col += blockDim.x * kRun) {
#pragma unroll
    for (const float value : params.load(row, static_cast<int>(col))) amax = max(amax, bits_of(value));
  }
  amax = __reduce_max_sync(kWholeWarp, amax);
  if (threadIdx.x % 32 == 0) warp_amax[threadIdx.x / 32] = amax;
  __syncthreads();
  amax = __reduce_max_sync(kWholeWarp, warp_amax[threadIdx.x % 32 % (blockDim.x / 32)]);
  return float_from_bits(amax);
}

// Exact under a power of two, unless a value was rounded up past its type's range. That one becomes the type's largest.
template <Format kFormat, class Codes>
__device__ Run values_of(const Codes& codes, float scale, DType dtype) {
  const float most = dtype == DType::kF16 ? 65504 : 0x1.FEp127F;
  Run values;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    values[i] = decode(code_at(codes.data(), i, kFormat), element_of(kFormat)) * scale;
    if (fabsf(values[i]) > most) values[i] = copysignf(most, values[i]);
  }
  return values;
}

template <InputQuant kInputQuants>
__global__ void __launch_bounds__(kMostThreads) quantize_rows(const __grid_constant__ Params params) {
  constexpr Format kFormat = format_of(kInputQuants);
  constexpr bool kWholeRow = kInputQuants == InputQuant::kFp8;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const RowCoding coding{kInputQuants, params.coding.dtype, params.coding.as_codes,
                         kWholeRow && params.coding.transposes};
  const int k = params.product.k;
  const int64_t row = gridDim.x - 1 - blockIdx.x;  // The last rows to be written are still in L2.
  if (params.counters != nullptr && row == 0 && threadIdx.x == 0) params.counters->tickets = 0;
  float amax = kWholeRow ? row_amax(params, row, [](float value) { return magnitude_bits(value); }) : 0;
  if (params.coding.fixed_amax != 0 && is_finite(amax)) amax = params.coding.fixed_amax;
  float global = kInputQuants == InputQuant::kNvfp4Static ? params.static_scale : 1;
  if constexpr (kInputQuants == InputQuant::kNvfp4)
    global = nvfp4_row_scale(row_amax(params, row, [](float value) { return finite_magnitude_bits(value); }));
  std::byte* const to = params.to + row * coding.row_bytes(k);
  for (int first = 0; first < coding.cols(k); first += static_cast<int>(blockDim.x) * kRun) {
    const int col = first + static_cast<int>(threadIdx.x) * kRun;
    const Run values = coding.transposes ? params.load_transposed(row, col) : params.load(row, col);
    const BlockScale scale =
        block_scale(kFormat, usual_recipe(kFormat), kWholeRow ? amax : block_amax<kFormat>(values), global);
    if (col >= coding.cols(k)) continue;
    const auto codes = encode_run<kFormat>(values, scale);
    if (!coding.as_codes) {
      store_floats(to, coding.dtype, col,
                   values_of<kFormat>(codes, decode_scale(scale.byte, kFormat) * global, coding.dtype));
      continue;
    }
    store_run<true>(reinterpret_cast<uint8_t*>(to) + code_bytes(kFormat, col), codes);
    if (col == 0) params.scales.rows[row] = kWholeRow ? decode_scale(scale.byte, kFormat) : global;
    if (kWholeRow || col % block_size(kFormat) != 0) continue;
    params.scales.blocks[InputScales::block_offset(row, col, params.product.input_count, block_size(kFormat))] =
        scale.byte;
  }
}

constexpr int kTurnCols = 32 * 8;  // A warp loads this many values of a short row at once.
constexpr int kMostTurns = 8;
constexpr int kShortRowsPerCta = 8;

// FP8 codes. A layer has many such rows, and a CTA for each would keep too few bytes in flight.
template <DType kType, int kTurns>
__global__ void __launch_bounds__(32 * kShortRowsPerCta) quantize_short_rows(const __grid_constant__ Params params) {
  constexpr Format kFormat = format_of(InputQuant::kFp8);
  wait_for_previous_kernel();
  let_next_kernel_start();
  const RowCoding coding{InputQuant::kFp8, kType, true, params.coding.transposes};
  const auto own_col = static_cast<int>(threadIdx.x % 32 * 8);
  const int64_t row = params.product.input_count - 1 - (int64_t{blockIdx.x} * kShortRowsPerCta + threadIdx.x / 32);
  if (row < 0) return;
  if (params.counters != nullptr && row == 0 && own_col == 0) params.counters->tickets = 0;
  const auto* const from =
      reinterpret_cast<const uint16_t*>(params.product.input + row * params.product.input_stride_bytes) + own_col;
  std::array<uint16_t, 8> runs[kTurns]{};
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (own_col + turn * kTurnCols < params.product.k) runs[turn] = load_run<8, true>(from + turn * kTurnCols);
  }
  // In either type, the bits of magnitudes are in the order of their values.
  uint32_t pairs[4 * kTurns];
  memcpy(pairs, runs, sizeof pairs);
  uint32_t most = 0;
#pragma unroll
  for (const uint32_t pair : pairs) most = __vmaxu2(most, pair & 0x7FFF7FFF);
  float amax = unpack_pair<kType>(__reduce_max_sync(kWholeWarp, max(most >> 16, most & 0xFFFF))).x;
  if (params.coding.fixed_amax != 0 && is_finite(amax)) amax = params.coding.fixed_amax;
  const BlockScale scale = block_scale(kFormat, usual_recipe(kFormat), amax, 1);
  if (own_col == 0) params.scales.rows[row] = decode_scale(scale.byte, kFormat);

  const auto cols = static_cast<int>(coding.cols(params.product.k));
  const auto place_of = [&](int col) {
    const int in_chunk = col % rounded::kChunkK;
    return params.to + row * cols + (coding.transposes ? col - in_chunk + rounded::transposed_k(in_chunk) : col);
  };
  std::byte* const places[2]{place_of(own_col), place_of(own_col + 4)};
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (own_col + turn * kTurnCols >= cols) break;
    const auto codes = encode_run<kFormat>(widen_run<kType>(runs[turn]), scale);
    uint32_t words[2];
    memcpy(words, &codes, sizeof words);
#pragma unroll
    for (int i = 0; i < 2; ++i) *reinterpret_cast<uint32_t*>(places[i] + turn * kTurnCols) = words[i];
  }
}

// Fewer turns take fewer registers, so that more rows are in flight.
auto short_rows_kernel(DType dtype, int turns) {
  using enum DType;
  if (turns <= kMostTurns / 2)
    return dtype == kBf16 ? quantize_short_rows<kBf16, kMostTurns / 2> : quantize_short_rows<kF16, kMostTurns / 2>;
  return dtype == kBf16 ? quantize_short_rows<kBf16, kMostTurns> : quantize_short_rows<kF16, kMostTurns>;
}

// Each block's largest magnitude becomes 127. A block that holds NaN or infinity gets a scale of NaN.
__global__ void __launch_bounds__(kMostThreads) quantize_rows_to_int8(const __grid_constant__ Params params) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int64_t row = gridDim.x - 1 - blockIdx.x;
  const auto cols = static_cast<int>(params.coding.cols(params.product.k));
  for (int first = 0; first < cols; first += static_cast<int>(blockDim.x) * kRun) {
    const int col = first + static_cast<int>(threadIdx.x) * kRun;
    const Run values = params.load_transposed(row, col);
    int32_t bits = 0;
#pragma unroll
    for (const float value : values) bits = max(bits, magnitude_bits(value));
#pragma unroll
    for (int lanes = 1; lanes < kGpuInt8Block / kRun; lanes *= 2) bits = max(bits, exchange(bits, lanes));
    if (col >= cols) continue;
    const float amax = float_from_bits(bits);
    const float factor = amax >= kInt8LeastMagnitude ? 127 / amax : 0;
    std::array<uint8_t, kRun> codes;
#pragma unroll
    for (int i = 0; i < kRun; ++i) codes[i] = static_cast<uint8_t>(float_bits(values[i] * factor + kRoundsToInteger));
    store_run<true>(reinterpret_cast<uint8_t*>(params.to) + row * cols + col, codes);
    if (col % kGpuInt8Block != 0) continue;
    reinterpret_cast<float*>(params.scales.blocks)[int64_t{col / kGpuInt8Block} * params.product.input_count + row] =
        is_finite(amax) ? amax / 127 : float_from_bits(kFloatNanBits);
  }
}

auto kernel_for(InputQuant input_quant) {
  using enum InputQuant;
  if (input_quant == kInt8) return quantize_rows_to_int8;
  if (input_quant == kNvfp4) return quantize_rows<kNvfp4>;
  if (input_quant == kNvfp4Static) return quantize_rows<kNvfp4Static>;
  if (input_quant == kMxfp4) return quantize_rows<kMxfp4>;
  return input_quant == kMxfp8 ? quantize_rows<kMxfp8> : quantize_rows<kFp8>;
}

}  // namespace

LaunchCode prepare_quantize_input(InputQuant input_quant) {
  if (const LaunchCode code = reserve_shared_memory(kernel_for(input_quant), 0)) return code;
  if (input_quant != InputQuant::kFp8) return cudaSuccess;
  for (const DType dtype : {DType::kBf16, DType::kF16}) {
    for (const int turns : {1, kMostTurns}) {
      if (const LaunchCode code = reserve_shared_memory(short_rows_kernel(dtype, turns), 0)) return code;
    }
  }
  return cudaSuccess;
}

LaunchCode quantize_input(GemmChain& work, const RowCoding& coding, std::byte* staging, const Device& device,
                          void* stream) {
  GemmParams& product = work.products[0];
  const int64_t rows = product.input_count;
  if (coding.as_codes) {
    auto* const blocks = reinterpret_cast<uint8_t*>(staging + rows * coding.row_bytes(product.k));
    work.scales = {blocks, reinterpret_cast<float*>(blocks + rows * coding.block_scale_bytes(product.k))};
  }
  const Params params{coding, product, staging, work.scales, work.schedule.list.counters, work.static_scales.input};
  product.input = staging;
  product.input_stride_bytes = coding.row_bytes(product.k);
  if (const int turns = ceil_div(product.k, kTurnCols); coding.is_fp8_codes() && turns <= kMostTurns) {
    const Grid grid{ceil_div(rows, kShortRowsPerCta), 32 * kShortRowsPerCta};
    return launch_chained(short_rows_kernel(coding.dtype, turns), grid, device, stream, params);
  }
  const auto threads = static_cast<int>(std::min<int64_t>(round_up(coding.cols(product.k) / kRun, 32), kMostThreads));
  return launch_chained(kernel_for(coding.input_quant), {rows, threads}, device, stream, params);
}

}  // namespace blockscale::cuda
