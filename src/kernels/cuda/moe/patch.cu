// The exact path: any format, and any scale byte.
//
// The MMA sees bare elements, which BF16 and FP16 hold exactly. Each k16 step's sum is then multiplied by its block's
// scale in FP32, so no scale has to fit a 16-bit type. A job is a strip of 16 rows by 32 slots, whose K a CTA's warps
// split. Nearly all strips have no odd row, so a CTA looks at as many jobs at once as it has threads.
//
// No kernel can start after a product's until that one has waited (GemmBackend::launch), so the product's inputs are
// ready. Only the stores wait for it, and a job passes while its last tasks do.
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/mma.cuh"
#include "kernels/cuda/moe/epilogue.cuh"
#include "kernels/cuda/moe/patch.h"
#include "kernels/cuda/weights/odd_rows.h"

namespace blockscale::cuda {
namespace {

using bands::kChunkK;
using bands::kChunkSteps;

constexpr int kWarps = 12;
constexpr int kThreads = 32 * kWarps;
constexpr int kCtasPerSm = 1;
constexpr int kStripRows = 16;
constexpr int kMmas = 4;
constexpr int kJobSlots = kMmas * kSlotStep;

struct Params {
  Schedule schedule;
  GemmParams product;
  const float* row_scales;  // If it is not null, the input is E4M3.
  GroupShape shape;
  uint32_t tile_jobs;  // A strip of a tile has this many.
};

struct Job {
  const uint8_t* group;
  int32_t first_row;
  int32_t first_slot;
  int32_t slots;  // It is not positive if there is nothing to do.
};

struct Shared {
  // By byte: two FP4 elements or one FP8 element in the activations' type, the same of E4M3, and a scale.
  uint32_t elements[256];
  uint32_t e4m3_elements[256];
  float scales[256];
  float4 sums[kWarps][kMmas][32];
  uint32_t warp_jobs[kWarps];  // A bit for each thread that has found one.
};

__device__ Job job_at(const Params& params, int32_t tiles, int64_t number) {
  const GemmParams& product = params.product;
  const uint32_t tile_jobs = ceil_div(product.rows, kStripRows) * params.tile_jobs;
  if (number >= int64_t{tiles} * tile_jobs) return {};
  const TokenTile tile = params.schedule.tile(static_cast<int32_t>(number / tile_jobs), tiles);
  const auto in_tile = static_cast<uint32_t>(number % tile_jobs);
  const auto skipped = static_cast<int32_t>(in_tile % params.tile_jobs * kJobSlots);
  const Job job{reinterpret_cast<const uint8_t*>(product.weights + tile.group * product.group_bytes),
                static_cast<int32_t>(in_tile / params.tile_jobs * kStripRows), tile.first_slot + skipped,
                min(tile.slots - skipped, kJobSlots)};
  const bool has_odd_row =
      *reinterpret_cast<const uint64_t*>(job.group + odd::flag_offset(product.odd_rows, job.first_row)) != 0;
  return has_odd_row ? job : Job{};
}

// Four bytes of codes as four elements.
__device__ __forceinline__ uint2 elements_of(const uint32_t* table, uint32_t codes) {
  return {table[codes % 256] | table[codes >> 8 & 255] << 16, table[codes >> 16 & 255] | table[codes >> 24] << 16};
}

// What a thread loads for one k16 step. A word holds four elements, or with FP4 its low half does.
struct StepBytes {
  uint32_t codes[2];
  uint32_t scales[2];
  uint2 inputs[kMmas];
};

// A thread holds a pair of rows for slots 8i + 2t and 8i + 2t + 1, where t is its place in its quad. Both operands take
// a step's k four at a time, which is not the MMA's own order; the sum is the same.
template <DType kType>
__device__ void multiply(const Params& params, const Job& job, int row, Shared& shared) {
  const GemmParams& product = params.product;
  const auto warp = static_cast<int>(threadIdx.x / 32);
  const bool has_fp4 = is_fp4(params.shape.format);
  const bool has_e4m3_input = params.row_scales != nullptr;
  const uint8_t* const band = job.group + odd::Row(params.shape, product.odd_rows, row).band();
  const std::byte* inputs[kMmas];
#pragma unroll
  for (int i = 0; i < kMmas; ++i) {
    const int slot = job.first_slot + min(8 * i + static_cast<int>(threadIdx.x % 32 / 4), job.slots - 1);
    inputs[i] = product.input + product.input_row(slot) * product.input_stride_bytes;
  }
  // A warp takes whole chunks, so its offsets within them never change.
  const auto own_k = static_cast<int>(threadIdx.x % 4 * 4);
  int32_t codes[2];
  int32_t scales[2][kChunkSteps];
#pragma unroll
  for (int parity = 0; parity < 2; ++parity) {
    const odd::Row own(params.shape, product.odd_rows, row + parity);
    codes[parity] = static_cast<int32_t>(own.codes(own_k) - own.band());
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step)
      scales[parity][step] = static_cast<int32_t>(own.scale(16 * step) - own.band());
  }
  float acc[kMmas][4]{};
#pragma unroll 1
  for (int chunk = warp; chunk * kChunkK < product.k; chunk += kWarps) {
    // A job is a chain of latencies, so all of a chunk's loads start before any is used.
    const uint8_t* const weights = band + chunk * bands::chunk_bytes(params.shape.format);
    StepBytes steps[kChunkSteps];
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      const int k = min(chunk * kChunkK + 16 * step, product.k - 16) + own_k;
#pragma unroll
      for (int parity = 0; parity < 2; ++parity) {
        const int at = codes[parity] + step * (has_fp4 ? 8 : 16);
        steps[step].codes[parity] = *reinterpret_cast<const uint32_t*>(weights + (at & ~3)) >> (codes[parity] & 3) * 8;
        steps[step].scales[parity] = weights[scales[parity][step]];
      }
#pragma unroll
      for (int i = 0; i < kMmas; ++i) {
        steps[step].inputs[i] = has_e4m3_input ? uint2{reinterpret_cast<const uint32_t*>(inputs[i])[k / 4]}
                                               : reinterpret_cast<const uint2*>(inputs[i])[k / 4];
      }
    }
#pragma unroll
    for (int step = 0; step < kChunkSteps; ++step) {
      if (chunk * kChunkK + 16 * step >= product.k) break;
      const StepBytes& bytes = steps[step];
      uint2 elements[2];
#pragma unroll
      for (int parity = 0; parity < 2; ++parity) {
        const uint32_t word = bytes.codes[parity];
        elements[parity] = has_fp4 ? uint2{shared.elements[word % 256], shared.elements[word / 256 % 256]}
                                   : elements_of(shared.elements, word);
      }
#pragma unroll
      for (int i = 0; i < kMmas; ++i) {
        const uint2 input = has_e4m3_input ? elements_of(shared.e4m3_elements, bytes.inputs[i].x) : bytes.inputs[i];
        float sums[4]{};
        mma_16x8x16<kType>(sums, {elements[0].x, elements[1].x, elements[0].y, elements[1].y}, input);
#pragma unroll
        for (int j = 0; j < 4; ++j) acc[i][j] += sums[j] * shared.scales[bytes.scales[j / 2]];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kMmas; ++i) shared.sums[warp][i][threadIdx.x % 32] = {acc[i][0], acc[i][1], acc[i][2], acc[i][3]};
}

// Each of the first warps adds up one of a thread's eight slots, in a fixed order.
template <DType kType>
__device__ void add_and_store(const Params& params, const Job& job, int row, const Shared& shared) {
  const GemmParams& product = params.product;
  const auto index = static_cast<int>(threadIdx.x / 32);
  const int in_job = index / 2 * 8 + static_cast<int>(threadIdx.x % 4 * 2) + index % 2;
  if (in_job >= job.slots || job.group[odd::flag_offset(product.odd_rows, row)] == 0) return;
  const int slot = job.first_slot + in_job;
  const auto* const globals = reinterpret_cast<const double*>(job.group + product.odd_rows.trailer);
  const auto* const biases = reinterpret_cast<const float*>(job.group + product.odd_rows.biases);
  const float row_scale = params.row_scales != nullptr ? params.row_scales[product.input_row(slot)] : 1;
  float values[2];
#pragma unroll
  for (int parity = 0; parity < 2; ++parity) {
    float sum = 0;
    for (const auto& of_warp : shared.sums)
      sum += reinterpret_cast<const float*>(&of_warp[index / 2][threadIdx.x % 32])[2 * parity + index % 2];
    values[parity] =
        static_cast<float>(sum * globals[parity] * row_scale) + (product.has_bias ? biases[row + parity] : 0);
  }
  constexpr EpilogueTraits kTraits{.rows = 2, .type = kType, .activates = true, .quantizes = false};
  run_epilogue<kTraits>(product, nullptr, row, false, [&](int offset, auto store) {
    store(true, product.output + slot * product.output_stride_bytes + offset, values, slot);
  });
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, kCtasPerSm) patch_odd_rows(const __grid_constant__ Params params) {
  __shared__ Shared shared;
  const Format format = params.shape.format;
  const Element element = element_of(format);
  if (const uint32_t byte = threadIdx.x; byte < 256) {
    shared.elements[byte] = is_fp4(format) ? pack_pair<kType>(decode(byte % 16, element), decode(byte / 16, element))
                                           : pack_pair<kType>(decode(byte, element), 0);
    shared.e4m3_elements[byte] = pack_pair<kType>(decode(byte, e4m3()), 0);
    shared.scales[byte] = decode_scale(byte, format);
  }

  __threadfence();  // Without a wait, L1 could still hold what an earlier patch read from the workspace.
  const int32_t tiles = params.schedule.tile_count();
  const int64_t jobs = int64_t{tiles} * ceil_div(params.product.rows, kStripRows) * params.tile_jobs;
  for (int64_t first = blockIdx.x; first < jobs; first += int64_t{gridDim.x} * kThreads) {
    const auto job_of = [&](uint32_t thread) { return job_at(params, tiles, first + int64_t{thread} * gridDim.x); };
    const uint32_t found = __ballot_sync(kWholeWarp, job_of(threadIdx.x).slots > 0);
    __syncthreads();
    if (threadIdx.x % 32 == 0) shared.warp_jobs[threadIdx.x / 32] = found;
    __syncthreads();
#pragma unroll 1
    for (int warp = 0; warp < kWarps; ++warp) {
      for (uint32_t left = shared.warp_jobs[warp]; left != 0; left &= left - 1) {
        const Job job = job_of(32 * warp + __ffs(static_cast<int>(left)) - 1);
        const int row = job.first_row + static_cast<int>(threadIdx.x % 32 / 4 * 2);
        multiply<kType>(params, job, row, shared);
        __syncthreads();
        wait_for_previous_kernel();
        let_next_kernel_start();
        add_and_store<kType>(params, job, row, shared);
        __syncthreads();
      }
    }
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (!params.schedule.is_dense() && blockIdx.x == 0 && threadIdx.x == 0) params.schedule.list.counters->tickets = 0;
}

auto kernel_for(DType dtype) {
  return dtype == DType::kBf16 ? patch_odd_rows<DType::kBf16> : patch_odd_rows<DType::kF16>;
}

}  // namespace

LaunchCode prepare_patch(DType dtype) { return reserve_shared_memory(kernel_for(dtype), 0); }

LaunchCode launch_patch(const GemmChain& work, int32_t tile_slots, const Problem& problem, const Device& device,
                        void* stream) {
  const GemmParams& product = work.products[0];
  const Params params{.schedule = work.schedule,
                      .product = product,
                      .row_scales = work.scales.rows,
                      .shape = {problem.format, problem.dtype, product.rows, product.k},
                      .tile_jobs = static_cast<uint32_t>(ceil_div(tile_slots, kJobSlots))};
  return launch_chained(kernel_for(problem.dtype), {int64_t{device.cores} * kCtasPerSm, kThreads}, device, stream,
                        params);
}

}  // namespace blockscale::cuda
