// The exact path: any format, any scale byte, any GPU from Ampere on. It is written to be right, not fast.
//
// The MMA sees bare elements, which BF16 and FP16 hold exactly. Each k16 step's sum is then multiplied by its block's
// scale in FP32, so no scale has to fit a 16-bit type. A warp takes 16 weight rows by 32 slots.
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/moe/epilogue.cuh"
#include "kernels/cuda/moe/pipeline.h"
#include "kernels/sm80/exact_packing.h"

namespace blockscale::sm80 {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;
constexpr int kCtasPerSm = 3;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ / 100 >= 10 && __CUDA_ARCH__ / 100 <= 11
constexpr int kResidentCtas = 2;  // There the main loop needs more than a third of an SM's registers.
#else
constexpr int kResidentCtas = kCtasPerSm;
#endif
constexpr int kWarpRows = 16;
constexpr int kMmas = 4;
constexpr int kTileSlots = kMmas * cuda::kSlotStep;

struct Params {
  cuda::Schedule schedule;
  cuda::GemmParams product;
  Format format;
};

// By byte: two FP4 elements or one FP8 element in the activations' type, and a scale.
struct Tables {
  uint32_t elements[256];
  float scales[256];
};
static_assert(kThreads == 256, "a thread fills one entry of the tables");

// Four elements from k on. Both operands take a step's k in this order, which is not the MMA's own; the sum is.
__device__ __forceinline__ uint2 load_elements(const Tables& tables, const uint8_t* row, int k, bool fp4) {
  if (fp4) {
    const uchar2 bytes = *reinterpret_cast<const uchar2*>(row + k / 2);
    return {tables.elements[bytes.x], tables.elements[bytes.y]};
  }
  const uchar4 bytes = *reinterpret_cast<const uchar4*>(row + k);
  return {tables.elements[bytes.x] | tables.elements[bytes.y] << 16,
          tables.elements[bytes.z] | tables.elements[bytes.w] << 16};
}

// A thread holds rows `row` and `row + 1` for slots 8i + 2t and 8i + 2t + 1, where t is its place in its quad.
template <DType kType>
__device__ void multiply_rows(const Params& params, const Tables& tables, const cuda::TokenTile& tile, int row) {
  const cuda::GemmParams& product = params.product;
  const ExactLayout layout{params.format, product.rows, product.k, product.has_bias};
  const auto* group = reinterpret_cast<const uint8_t*>(product.weights + tile.group * product.group_bytes);
  const int quad = static_cast<int>(threadIdx.x % 32 / 4);
  const int t = static_cast<int>(threadIdx.x % 4);
  // Rows and slots past the end read the last one, and are not stored.
  const int rows[2] = {min(row, product.rows - 1), min(row + 1, product.rows - 1)};
  const uint8_t* const codes[2] = {group + layout.codes_offset(rows[0]), group + layout.codes_offset(rows[1])};
  const uint8_t* const scales[2] = {group + layout.scales_offset(rows[0]), group + layout.scales_offset(rows[1])};
  const uint2* inputs[kMmas];
#pragma unroll
  for (int i = 0; i < kMmas; ++i) {
    const int slot = tile.first_slot + min(8 * i + quad, tile.slots - 1);
    const int input_row = product.input_rows != nullptr ? product.input_rows[slot] : slot;
    inputs[i] = reinterpret_cast<const uint2*>(product.input + input_row * product.input_stride_bytes) + t;
  }

  const bool fp4 = is_fp4(params.format);
  const bool short_blocks = block_size(params.format) == 16;
  float acc[kMmas][4] = {};
#pragma unroll 4
  for (int k = 0; k < product.k; k += 16) {
    const uint2 even_row = load_elements(tables, codes[0], k + 4 * t, fp4);
    const uint2 odd_row = load_elements(tables, codes[1], k + 4 * t, fp4);
    const int block = short_blocks ? k / 16 : k / 32;
    const float scale[2] = {tables.scales[scales[0][block]], tables.scales[scales[1][block]]};
#pragma unroll
    for (int i = 0; i < kMmas; ++i) {
      if (8 * i >= tile.slots) break;
      float step[4] = {};
      cuda::mma_16x8x16<kType>(step, {even_row.x, odd_row.x, even_row.y, odd_row.y}, inputs[i][k / 4]);
#pragma unroll
      for (int j = 0; j < 4; ++j) acc[i][j] += step[j] * scale[j / 2];
    }
  }

  const auto* multipliers = reinterpret_cast<const double*>(group);
  const auto* biases = reinterpret_cast<const float*>(group + ExactLayout::kBiasOffset);
  const auto finish = [&](float sum, int parity) {
    return static_cast<float>(sum * multipliers[parity]) + (product.has_bias ? biases[rows[parity]] : 0);
  };
  if (row >= product.rows) return;
  constexpr cuda::EpilogueTraits kTraits{.rows = 2, .type = kType, .activates = true, .quantizes = false};
  cuda::run_epilogue<kTraits>(product, row, false, [&](int offset, auto store) {
#pragma unroll
    for (int i = 0; i < 2 * kMmas; ++i) {
      const int in_tile = i / 2 * 8 + 2 * t + i % 2;
      if (in_tile >= tile.slots) continue;
      const int slot = tile.first_slot + in_tile;
      const float values[2]{finish(acc[i / 2][i % 2], 0), finish(acc[i / 2][2 + i % 2], 1)};
      store(true, product.output + slot * product.output_stride_bytes + offset, values, slot);
    }
  });
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, kResidentCtas) exact_product(const __grid_constant__ Params params) {
  __shared__ Tables tables;
  const uint32_t byte = threadIdx.x;
  const Element element = element_of(params.format);
  tables.elements[byte] = is_fp4(params.format)
                              ? cuda::pack_pair<kType>(decode(byte % 16, element), decode(byte / 16, element))
                              : cuda::pack_pair<kType>(decode(byte, element), 0);
  tables.scales[byte] = decode_scale(byte, params.format);
  __syncthreads();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();

  const int32_t tiles = params.schedule.tile_count();
  const int64_t row_tiles = ceil_div(params.product.rows, kWarpRows);
  for (int64_t job = blockIdx.x * kWarps + threadIdx.x / 32; job < tiles * row_tiles; job += gridDim.x * kWarps) {
    multiply_rows<kType>(params, tables, params.schedule.tile(static_cast<int32_t>(job / row_tiles), tiles),
                         static_cast<int>(job % row_tiles * kWarpRows + threadIdx.x % 32 / 4 * 2));
  }
}

LaunchCode launch(const cuda::GemmChain& work, const Problem& problem, const Device& device, void* stream) {
  const auto kernel = problem.dtype == DType::kBf16 ? exact_product<DType::kBf16> : exact_product<DType::kF16>;
  for (int i = 0; i < work.product_count; ++i) {
    const Params params{work.schedule, work.products[i], problem.format};
    const cuda::Grid grid{int64_t{device.cores} * kCtasPerSm, kThreads};
    if (const LaunchCode code = cuda::launch_chained(kernel, grid, device, stream, params)) return code;
  }
  return cudaSuccess;
}

LaunchCode prepare() {
  if (const LaunchCode code = cuda::reserve_shared_memory(exact_product<DType::kBf16>, 0)) return code;
  return cuda::reserve_shared_memory(exact_product<DType::kF16>, 0);
}

constexpr cuda::GemmBackend kBackend{&kExactPacking, kTileSlots, launch, prepare};

}  // namespace

std::span<const Kernel> exact_kernels() {
  static const std::array kKernels{cuda::describe<kBackend>({.name = "sm80_exact",
                                                             .needs = {.formats = kAnyFormatAndFloat.formats,
                                                                       .dtypes = {DType::kBf16, DType::kF16},
                                                                       .features = {Feature::kMmaSync},
                                                                       .smem_bytes = sizeof(Tables),
                                                                       .input_quant = cuda::kAsGivenOrRounded},
                                                             .tier = Tier::kLastResort})};
  return kKernels;
}

}  // namespace blockscale::sm80
