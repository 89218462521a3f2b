// 16-bit rows times packed weights, summed over the weights' rows, on any GPU from Ampere on and from any layout.
//
// A task is a token tile times 128 of the weights' columns. For each 64 of their rows, the CTA decodes the weights into
// shared memory, where ldmatrix transposes them. A warp takes 64 slots by 32 columns.
// One barrier a stage both publishes it and frees the other.
#pragma once

#include "kernels/cuda/backward/readers.cuh"
#include "kernels/cuda/common/mma.cuh"

namespace blockscale::cuda {

template <class Reader, DType kType>
class TransposedTask {
 public:
  static constexpr int kThreads = 256;
  static constexpr int kSlots = 128;
  static constexpr int kCols = 128;
  static constexpr int kRows = 64;
  static constexpr int kSlotBytes = kSlots * kRows * 2;
  static constexpr int kHalfBytes = kRows * 128;  // The weights are two swizzled tiles of 64 columns.
  static constexpr int kStageBytes = kSlotBytes + 2 * kHalfBytes;
  static constexpr int kSmemBytes = 2 * kStageBytes;

  __device__ TransposedTask(const TransposedParams& params, const TokenTile& tile, int first_col, std::byte* stages)
      : params_(params),
        tile_(tile),
        first_col_(first_col),
        stages_(stages),
        reader_(params.shape, params.weights + tile.group * params.group_bytes) {}

  __device__ void run() {
    const auto rows = static_cast<int>(params_.shape.rows);
    fetch(0);
    decode(0);
#pragma unroll 1
    for (int row = 0; row < rows; row += kRows) {
      wait_for_copies();
      __syncthreads();
      if (row + kRows < rows) fetch(row + kRows);
      multiply(shared_address(stage_of(row)));
      if (row + kRows < rows) decode(row + kRows);
    }
    store();
    __syncthreads();
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x); }
  __device__ static int warp_slot() { return thread() / 128 * 64; }
  __device__ static int warp_col() { return thread() / 32 % 4 * 32; }
  __device__ std::byte* stage_of(int row) const { return stages_ + row / kRows % 2 * kStageBytes; }

  // A thread decodes 16 columns of a pair of rows.
  __device__ static int own_row() { return thread() / 8 * 2; }
  __device__ static int own_step() { return thread() % 8; }
  __device__ bool has_weights(int row) const {
    return row + own_row() < params_.shape.rows && first_col_ + 16 * own_step() < params_.shape.k;
  }

  // Slots past the tile's are not copied: what they compute is never stored. The sum's tail is zeros.
  __device__ void fetch(int row) {
    const int piece = thread() % 8;
    const int bytes = min(max(2 * (static_cast<int>(params_.shape.rows) - row - 8 * piece), 0), 16);
    const std::byte* const from = params_.input + (bytes != 0 ? 2 * (row + 8 * piece) : 0);
#pragma unroll
    for (int slot = thread() / 8, pass = 0; pass < kSlots * 8 / kThreads; ++pass, slot += kThreads / 8) {
      if (slot >= tile_.slots) continue;
      copy_up_to_16_bytes(shared_address(stage_of(row)) + swizzled_offset(slot, piece),
                          from + (tile_.first_slot + slot) * params_.input_stride_bytes, bytes);
    }
    if (has_weights(row)) reader_.load(row + own_row(), first_col_ / 16 + own_step());
  }

  // Of each 32 columns, pair 4t + i goes to place t of the MMA's block i, so that a thread's sums are 8 adjacent
  // columns.
  __device__ void decode(int row) {
    RowPair rows{};
    if (has_weights(row)) reader_.decode(rows);
    std::byte* const half = stage_of(row) + kSlotBytes + own_step() / 4 * kHalfBytes + own_step() % 2 * 8;
#pragma unroll
    for (int index = 0; index < 8; ++index) {
      const int i = index % 4;
      *reinterpret_cast<uint2*>(half + swizzled_offset(own_row() + index / 4, own_step() % 4 / 2 * 4 + i)) = {
          rows[index / 4][i], rows[index / 4][4 + i]};
    }
  }

  __device__ __forceinline__ void multiply(uint32_t stage) {
    const int lane = thread() % 32;
    const uint32_t weights = stage + kSlotBytes + warp_col() / 64 * kHalfBytes;
#pragma unroll
    for (int step = 0; step < kRows / 16; ++step) {
      uint4 b[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        b[j] = load_transposed_matrices(
            weights + swizzled_offset(16 * step + lane % 16, warp_col() % 64 / 8 + 2 * j + lane / 16));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int slot = warp_slot() + 16 * i;
        const uint4 a = load_matrices(stage + swizzled_offset(slot + lane % 16, 2 * step + lane / 16));
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          mma_16x8x16<kType>(acc_[i][2 * j], {a.x, a.y, a.z, a.w}, {b[j].x, b[j].y});
          mma_16x8x16<kType>(acc_[i][2 * j + 1], {a.x, a.y, a.z, a.w}, {b[j].z, b[j].w});
        }
      }
    }
  }

  __device__ void store() const {
    const int col = first_col_ + warp_col() + thread() % 4 * 8;
    if (col >= params_.shape.k) return;
    const float multiplier = reader_.multiplier();
#pragma unroll
    for (int eighth = 0; eighth < 8; ++eighth) {
      const int slot = warp_slot() + 8 * eighth + thread() % 32 / 4;
      std::array<float, 8> values;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = acc_[eighth / 2][i / 2][eighth % 2 * 2 + i % 2] * multiplier;
      std::byte* const row = params_.output + (tile_.first_slot + slot) * params_.output_stride_bytes;
      if (slot < tile_.slots) store_run<true>(reinterpret_cast<uint16_t*>(row) + col, narrow_run<kType>(values));
    }
  }

  const TransposedParams& params_;
  const TokenTile tile_;
  const int first_col_;
  std::byte* const stages_;
  Reader reader_;
  float acc_[4][4][4]{};
};

// With the registers of two CTAs to a core, the main loop would spill.
template <class T>
__global__ void __launch_bounds__(T::kThreads, 1) transposed_product(const __grid_constant__ TransposedParams params) {
  extern __shared__ __align__(128) std::byte stages[];
  wait_for_previous_kernel();
  let_next_kernel_start();
  const uint32_t col_tasks = ceil_div(static_cast<uint32_t>(params.shape.k), T::kCols);
  const int32_t tiles = params.schedule.tile_count();
  // The grid is whole tiles.
  for (auto tile = static_cast<int32_t>(blockIdx.x / col_tasks); tile < tiles;
       tile += static_cast<int32_t>(gridDim.x / col_tasks))
    T(params, params.schedule.tile(tile, tiles), static_cast<int>(blockIdx.x % col_tasks) * T::kCols, stages).run();
}

template <class Reader, DType kType, const Packing& kPacking>
struct TransposedEntry {
  using Task = TransposedTask<Reader, kType>;

  static LaunchCode launch(const TransposedParams& params, const Device& device, void* stream) {
    const int64_t col_tasks = ceil_div(params.shape.k, Task::kCols);
    const int64_t tiles = std::min<int64_t>(params.most_tiles, std::numeric_limits<int32_t>::max() / col_tasks);
    return launch_chained(transposed_product<Task>, {tiles * col_tasks, Task::kThreads, Task::kSmemBytes}, device,
                          stream, params);
  }
  static constexpr TransposedBackend kBackend{Task::kSlots, Reader::term_offsets, launch};

  static Kernel describe(std::string_view name, Format format) {
    return cuda::describe<kBackend, kPacking>(
        {.name = name,
         .needs =
             {.formats = {format}, .dtypes = {kType}, .features = {Feature::kMmaSync}, .smem_bytes = Task::kSmemBytes},
         .tier = Tier::kPortable,
         .prepare = [](const Problem&) { return reserve_shared_memory(transposed_product<Task>, Task::kSmemBytes); }});
  }
};

}  // namespace blockscale::cuda
