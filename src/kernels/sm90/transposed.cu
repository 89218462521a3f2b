// 16-bit rows times packed bands, summed over the weights' rows: the backward passes on Hopper.
//
// As on the way forward, the weights are wgmma's A operand, decoded in registers, and the slots are B. A code word
// holds four k of a pair of rows, so four byte permutes turn two words into the transposed fragments of two MMAs, and
// nothing passes between threads. A task is a token tile times four chunks, 256 columns of the output. A stage is one
// band of those chunks. Roles: one producer thread names each task in its first stage, and fills the ring; two consumer
// warpgroups take two chunks each, and store from registers.
#include "kernels/cuda/backward/band_scaling.cuh"
#include "kernels/cuda/common/dispatch.cuh"
#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/common/reduce.cuh"
#include "kernels/cuda/common/ring.cuh"
#include "kernels/cuda/common/tensor_maps.h"
#include "kernels/sm90/wgmma.cuh"

namespace blockscale::sm90 {
namespace {

using namespace cuda::bands;

constexpr int kMaxSlots = 160;
constexpr int kWidthStep = 16;
constexpr int kBoxSlots = 32;
constexpr int kSlotBytes = 2 * kBandRows;
constexpr int kTaskChunks = 4;
constexpr int kConsumerWarps = 2 * kTaskChunks;
constexpr int kThreads = 32 * kConsumerWarps + 128;
constexpr int kStages = 6;

struct Params {
  tma::TensorMap input;
  cuda::TransposedParams product;
  int32_t bands;
  int32_t chunks;
  int32_t col_tasks;
};

struct Task {
  int32_t slots;  // It is 0 after the last task.
  int32_t first_slot;
  int32_t first_chunk;
  std::array<float, 2> multipliers;
};

template <Format kFormat>
struct Shared {
  struct alignas(1024) Stage {
    std::byte slots[kMaxSlots * kSlotBytes];
    std::byte chunks[kTaskChunks * chunk_bytes(kFormat)];
    Task task;
    uint64_t full;
    uint64_t empty;
  };
  Stage stages[kStages];
};

template <Format kFormat>
class Ring : public cuda::RingPosition<kStages> {
 public:
  using Stage = Shared<kFormat>::Stage;

  __device__ Task& task() const { return first()[stage()].task; }
  __device__ uint32_t slots() const { return shared_address(first()) + stage() * sizeof(Stage); }
  __device__ uint32_t chunks() const { return slots() + offsetof(Stage, chunks); }
  __device__ uint32_t full() const { return slots() + offsetof(Stage, full); }
  __device__ uint32_t empty() const { return slots() + offsetof(Stage, empty); }

 private:
  __device__ static Stage* first() {
    extern __shared__ __align__(1024) std::byte stages[];
    return reinterpret_cast<Stage*>(stages);
  }
};

// Rows past the tile's slots are other groups' or zeros, and the sum's tail is zeros.
template <Format kFormat>
__device__ __forceinline__ void load_stages(const Params& params) {
  const cuda::TransposedParams& product = params.product;
  const int64_t band_stride = int64_t{params.chunks} * chunk_bytes(kFormat);
  const int32_t tiles = product.schedule.tile_count();
  Ring<kFormat> ring;
  for (int64_t number = blockIdx.x; number < int64_t{tiles} * params.col_tasks; number += gridDim.x) {
    const auto index = static_cast<int32_t>(number / params.col_tasks);
    // The columns turn with the tile, or the same CTAs could get the narrow last ones every time.
    const auto first_chunk = static_cast<int32_t>((number + index) % params.col_tasks) * kTaskChunks;
    const cuda::TokenTile tile = product.schedule.tile(index, tiles);
    const std::byte* const group = product.weights + tile.group * product.group_bytes;
    const Task task{tile.slots, tile.first_slot, first_chunk, reinterpret_cast<const Header*>(group)->multipliers};
    const std::byte* from =
        group + bands_offset(kFormat, product.shape.rows, product.shape.has_bias) + first_chunk * chunk_bytes(kFormat);
    const int weight_bytes = min(kTaskChunks, params.chunks - first_chunk) * chunk_bytes(kFormat);
    const uint64_t policy = cache_policy(tile.group_tiles == 1);
#pragma unroll 1
    for (int band = 0; band < params.bands; ++band, from += band_stride, ring.advance()) {
      barrier_wait(ring.empty(), ring.parity() ^ 1);
      if (band == 0) ring.task() = task;
      barrier_arrive_expecting(ring.full(), weight_bytes + round_up(tile.slots, kBoxSlots) * kSlotBytes);
      copy_bulk(ring.chunks(), from, weight_bytes, ring.full(), policy);
#pragma unroll 1
      for (int slot = 0; slot < tile.slots; slot += kBoxSlots)
        copy_box(ring.slots() + slot * kSlotBytes, &params.input, band * kSlotBytes, tile.first_slot + slot,
                 ring.full());
    }
  }
  barrier_wait(ring.empty(), ring.parity() ^ 1);
  ring.task().slots = 0;
  barrier_arrive(ring.full());
}

// A warp has two steps of a chunk, 32 columns. Lane 4g + q reads word g % 4 of step g / 4, in pairs of rows q and q + 4
// of each eight. Its first MMA has that word's k = 2t and 2t + 1 as rows g and g + 8, and its second k = 2t + 8 and 9.
template <Format kFormat, DType kType>
class Consumer {
 public:
  __device__ Consumer(const Params& params, int warp) : params_(params), warp_(warp) {}

  __device__ __forceinline__ void run() {
    for (;;) {
      barrier_wait(ring_.full(), ring_.parity());
      const Task task = ring_.task();
      const int slots = uniform(task.slots);
      if (slots == 0) return;
      if (uniform(task.first_chunk) + warp_ / 4 * 2 >= params_.chunks) {
        skip();
        continue;
      }
      const Scaling scaling(task.multipliers);
      Accumulators acc;
      cuda::with_constant<kBoxSlots / kWidthStep, kMaxSlots / kWidthStep>(ceil_div(slots, kWidthStep), [&](auto steps) {
        multiply<decltype(steps)::value * kWidthStep>(scaling, acc);
      });
      store(task, slots, scaling.value(), acc);
    }
  }

 private:
  using Scaling = SharedMultiplier<kFormat, kType>;
  using Accumulators = float[2][kMaxSlots / 2];
  using Half = Fragment[2][2];  // [step of 16 rows][MMA]

  __device__ static int g() { return static_cast<int>(threadIdx.x % 32 / 4); }
  __device__ static int q() { return static_cast<int>(threadIdx.x % 4); }
  __device__ int own_step() const { return warp_ % 2 * 2 + g() / 4; }

  __device__ void skip() {
#pragma unroll 1
    for (int band = 0; band < params_.bands; ++band, ring_.advance()) {
      barrier_wait(ring_.full(), ring_.parity());
      barrier_arrive(ring_.empty());
    }
  }

  // Half a band is decoded while the other half is on the tensor cores. multiply.cuh says why the loop has this shape.
  template <int N>
  __device__ __forceinline__ void multiply(const Scaling& scaling, Accumulators& acc) {
#pragma unroll
    for (int index = 0; index < N; ++index) pin(acc[index % 2][index / 2] = 0);
    Half halves[2];
    decode(scaling, load(0), halves[0]);
    int left = params_.bands;
#pragma unroll 1
    do {
      issue<N>(0, halves[0], acc);
      decode(scaling, load(1), halves[1]);
      issue<N>(1, halves[1], acc);
      const uint32_t finished = ring_.empty();
      ring_.advance();
      if (--left > 0) {
        barrier_wait(ring_.full(), ring_.parity());
        const Words next = load(0);
        wgmma_wait<1>();
        decode(scaling, next, halves[0]);
      }
      wgmma_wait<0>();
      barrier_arrive(finished);
    } while (left > 0);
#pragma unroll
    for (int index = 0; index < N; ++index) pin(acc[index % 2][index / 2]);
  }

  // This thread's four pairs of rows in half a band.
  struct Words {
    uint32_t codes[4][planes(kFormat)];
    uint32_t scales[4];
  };

  __device__ __forceinline__ Words load(int half) const {
    const uint32_t chunk = ring_.chunks() + warp_ / 2 * chunk_bytes(kFormat);
    const uint32_t codes = chunk + codes_offset(q(), g() % 4) + 4 * own_step();
    const uint32_t scales = chunk + scales_offset(kFormat, q()) + own_step() * 16 / block_size(kFormat) / 2 * 4;
    Words words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int pairs = 16 * half + 4 * i;
#pragma unroll
      for (int plane = 0; plane < planes(kFormat); ++plane)
        load_shared<1>(&words.codes[i][plane], codes + codes_offset(pairs, 0) + plane * kPlaneBytes);
      load_shared<1>(&words.scales[i], scales + pairs * pair_scale_bytes(kFormat));
    }
    return words;
  }

  __device__ __forceinline__ void decode(const Scaling& scaling, const Words& words, Half& half) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t factors = scaling.factors(words.scales[i], own_step() * 16 / block_size(kFormat) % 2);
      const auto elements = spread_step<kFormat, kType>(words.codes[i][0], words.codes[i][planes(kFormat) - 1]);
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        const int mma = index / 2;
        const uint32_t of_rows =
            __byte_perm(elements[2 * mma], elements[2 * mma + 1], index % 2 == 0 ? 0x5410 : 0x7632);
        pin(half[i / 2][mma][i % 2 * 2 + index % 2] = multiply_halves<kType>(of_rows, factors));
      }
    }
  }

  template <int N>
  __device__ __forceinline__ void issue(int which, const Half& half, Accumulators& acc) const {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      const uint64_t slots = swizzled_descriptor(ring_.slots() / 16 + 2 * (2 * which + step));
#pragma unroll
      for (int mma = 0; mma < 2; ++mma) Wgmma<N>::template run<kType, false>(acc[mma], half[step][mma], slots);
    }
    wgmma_commit();
  }

  // Lanes of adjacent words swap a pair of columns, so that each has four adjacent ones and a warp writes whole
  // sectors.
  __device__ __forceinline__ void store(const Task& task, int slots, float multiplier, const Accumulators& acc) const {
    const cuda::TransposedParams& product = params_.product;
    const bool is_odd = g() % 2 != 0;
    const int col = task.first_chunk * kChunkK + 32 * warp_ + g() / 4 * 16 + g() % 2 * 8 + g() % 4 / 2 * 4;
    const int own_slots = col < product.shape.k ? slots - 2 * q() : 0;
    std::byte* const output = product.output + (task.first_slot + 2 * q()) * product.output_stride_bytes + 2 * col;
#pragma unroll
    for (int j = 0; j < kMaxSlots / 8; ++j) {
      if (j % 2 == 0 && 8 * j >= slots) break;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const auto pair_of = [&](int mma) {
          return cuda::pack_pair<kType>(acc[mma][4 * j + i] * multiplier, acc[mma][4 * j + 2 + i] * multiplier);
        };
        const uint32_t first = pair_of(0);
        const uint32_t second = pair_of(1);
        const uint32_t received = cuda::exchange(is_odd ? first : second, 4);
        store_if<8>(8 * j + i < own_slots, output + (8 * j + i) * product.output_stride_bytes,
                    is_odd ? received : first, is_odd ? second : received);
      }
    }
  }

  const Params& params_;
  const int warp_;
  Ring<kFormat> ring_;
};

template <Format kFormat, DType kType>
__global__ void __launch_bounds__(kThreads, 1) transposed_bands(const __grid_constant__ Params params) {
  if (threadIdx.x == 0) {
    Ring<kFormat> ring;
    for (int stage = 0; stage < kStages; ++stage, ring.advance()) {
      barrier_init(ring.full(), 1);
      barrier_init(ring.empty(), 32 * kConsumerWarps);
    }
    fence_async_proxy();
  }
  __syncthreads();
  cuda::wait_for_previous_kernel();
  cuda::let_next_kernel_start();

  const int warp = uniform(static_cast<int>(threadIdx.x / 32));
  if (warp < kConsumerWarps) {
    grow_registers<232>();
    Consumer<kFormat, kType>(params, warp).run();
  } else {
    shrink_registers<40>();
    if (warp == kConsumerWarps && elect_one()) load_stages<kFormat>(params);
  }
}

template <Format kFormat, DType kType>
struct Entry {
  static constexpr int64_t kSmemBytes = sizeof(Shared<kFormat>);
  static_assert(kSmemBytes <= kSm90.smem_per_block);

  static LaunchCode launch(const cuda::TransposedParams& product, const Device& device, void* stream) {
    const auto chunks = static_cast<int32_t>(ceil_div(product.shape.k, kChunkK));
    // A single row comes with a stride of its own length.
    const cuda::MappedRows rows{product.input, product.slots, 2 * product.shape.rows,
                                round_up(product.input_stride_bytes, 16)};
    const Params params{cuda::box_map(rows, kBoxSlots, kSlotBytes, device), product,
                        static_cast<int32_t>(ceil_div(product.shape.rows, kBandRows)), chunks,
                        ceil_div(chunks, kTaskChunks)};
    const cuda::Grid grid{std::min<int64_t>(int64_t{product.most_tiles} * params.col_tasks, device.cores), kThreads,
                          kSmemBytes};
    return cuda::launch_chained(transposed_bands<kFormat, kType>, grid, device, stream, params);
  }
  static constexpr cuda::TransposedBackend kBackend{kMaxSlots, term_offsets, launch};

  static Kernel describe(std::string_view name) {
    return cuda::describe<kBackend, kPacking>(
        {.name = name,
         .needs = {.formats = {kFormat}, .dtypes = {kType}, .features = {Feature::kWgmma}, .smem_bytes = kSmemBytes},
         .prepare = [](const Problem&) {
           return cuda::reserve_shared_memory(transposed_bands<kFormat, kType>, kSmemBytes);
         }});
  }
};

}  // namespace

std::span<const Kernel> transposed_kernels() {
  using enum Format;
  using enum DType;
  static const std::array kKernels{Entry<kMxfp4, kBf16>::describe("sm90_mxfp4_bf16_backward"),
                                   Entry<kMxfp4, kF16>::describe("sm90_mxfp4_f16_backward"),
                                   Entry<kNvfp4, kBf16>::describe("sm90_nvfp4_bf16_backward"),
                                   Entry<kNvfp4, kF16>::describe("sm90_nvfp4_f16_backward"),
                                   Entry<kMxfp8E4m3, kBf16>::describe("sm90_mxfp8_bf16_backward"),
                                   Entry<kMxfp8E4m3, kF16>::describe("sm90_mxfp8_f16_backward")};
  return kKernels;
}

}  // namespace blockscale::sm90
