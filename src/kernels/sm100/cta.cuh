// B200, B300 and Thor: one thread fills the ring by TMA, one multiplies into tensor memory, and one or two warpgroups
// store a task's accumulators while the next one's grow beside them.
//
// With packed weights that thread loads only them, and another warpgroup loads the slots' rows. For 16-bit activations
// two or three more warpgroups decode the weights, a stage each in turn, and write them to tensor memory, where the MMA
// reads A.
//
// In a pair only the first CTA multiplies, for both. The second one's thread tells it when its own half is ready, since
// cp.async can arrive only on its own CTA's barriers.
#pragma once

#include "kernels/cuda/common/launch.cuh"
#include "kernels/cuda/weights/band_decode.cuh"
#include "kernels/sm100/tensor_memory.cuh"

namespace blockscale::sm100 {

template <class Job>
class Cta {
  using Pair = typename Job::Operands;
  using Task = typename Job::Task;
  using Memory = TensorMemory<Job>;

  static constexpr int kCtas = ctas_of(Job::kSharing);
  static constexpr int kGroup = mma_ctas_of(Job::kSharing);

  // The roles, by their first warps. Those that are warpgroups come first, so that each has all four quarters of the
  // lanes of tensor memory. Block-scaled MMAs are so quick that one warpgroup could not store as fast. With few lines
  // the decoders set the pace, and a third hides the others' waits.
  static constexpr int kStorers = Pair::kScaled && Job::kLines >= 128 ? 2 : 1;  // These two count warpgroups.
  static constexpr int kDecoders = Pair::kScaled ? 0 : Job::kLines == 32 ? 3 : 2;
  static constexpr int kRowWarp = 4 * kStorers;
  static constexpr int kDecoderWarp = kRowWarp + (Job::kLoadsRows ? 4 : 0);
  static constexpr int kMmaWarp = kDecoderWarp + 4 * kDecoders;
  static constexpr int kLoaderWarp = kMmaWarp + 1;

 public:
  // A decoder must see every phase of the stages that it takes.
  using Layout = RingLayout<Job, find_arch(100)->smem_per_block, kStorers, std::max(kDecoders, 1)>;
  using Params = typename Job::Params;
  static constexpr int kThreads = 32 * (kLoaderWarp + 1);
  // A CTA takes all of tensor memory before it waits for the previous kernel, so two must never share an SM.
  static_assert(2 * Layout::kBytes > find_arch(100)->smem_per_sm);

  __device__ static void run(const Params& params) {
    const int warp = uniform(static_cast<int>(threadIdx.x / 32));
    if (threadIdx.x == 0) init_barriers(params);
    if constexpr (kGroup > 1) meet();  // A pair allocates together, so both must have started.
    if (warp == kMmaWarp) allocate_columns<kGroup>(address_slot(), Memory::kColumns);
    meet();
    uint32_t address = 0;
    load_shared<1>(&address, address_slot());
    const Memory memory(address);
    cuda::wait_for_previous_kernel();
    cuda::let_next_kernel_start();
    Stages ring;  // Each role walks its own copy.
    if (warp < kRowWarp) {
      store(params, memory, warp / 4);
    } else if (warp < kDecoderWarp) {
      if constexpr (Job::kLoadsRows) load_rows(params, ring);
    } else if (warp < kMmaWarp) {
      if constexpr (!Pair::kScaled) decode(params, ring, memory, (warp - kDecoderWarp) / 4);
    } else if (warp == kMmaWarp && leads()) {
      as_issuer([&] { multiply(params, ring, memory); });
    } else if (elect_one()) {
      warp == kMmaWarp ? relay(params, ring) : load(params, ring);
    }
    meet();
    if (warp == kMmaWarp) free_columns<kGroup>(address, Memory::kColumns);
  }

  __device__ static bool leads() { return blockIdx.x % kGroup == 0; }

  // Waits for every thread of the cluster.
  __device__ static void meet() {
    __syncwarp();
    fence_before_barrier();
    __syncthreads();
    if constexpr (kCtas > 1) {
      cluster_arrive();
      cluster_wait();
    }
    fence_after_barrier();
  }

 private:
  using Stages = Ring<Layout>;
  static constexpr int kSlots = std::min(Memory::kWeightSlots, Layout::kStages);
  using Slots = cuda::RingPosition<kSlots>;

  // A task's MMAs wait until the storers release the accumulators of the one this far back. If the two sets share
  // columns, the storers take those first, and release them at once.
  static constexpr bool kOverlaps = Memory::kSharedColumns > 0;
  static constexpr uint32_t kTasksBack = kOverlaps ? 1 : 2;
  static constexpr int kTurnLines = 32 * kStorers;
  static_assert(!kOverlaps || Memory::kSharedColumns == kTurnLines);

  __device__ static uint32_t acc_full(uint32_t task) { return Stages::own_barrier(task % 2); }
  __device__ static uint32_t acc_released(uint32_t task) { return Stages::own_barrier(2 + task % 2); }
  __device__ static uint32_t address_slot() { return Stages::own_barrier(4); }
  __device__ static uint32_t decoded(int stage) { return Stages::own_barrier(5 + stage); }
  // The last barrier that a stage passes before its MMAs. The decoders have waited for the full one. In a pair, the
  // first CTA's also waits for the second.
  __device__ static uint32_t ready(const Stages& ring) { return Pair::kScaled ? ring.full() : decoded(ring.stage()); }

  // A warp reaches only these 32 lanes, which are lines of A.
  __device__ static int warp_row() { return static_cast<int>(threadIdx.x % 128 / 32 * 32); }

  __device__ static void init_barriers(const Params& params) {
    const int relays = leads() ? kGroup - 1 : 0;
    Stages::init(Job::kFullArrivals + (Pair::kScaled ? relays : 0), kCtas / kGroup);
    for (const uint32_t task : {0, 1}) {
      barrier_init(acc_full(task), 1);
      barrier_init(acc_released(task), 128 * kStorers * kGroup);
    }
    for (int stage = 0; stage < Layout::kStages && !Pair::kScaled; ++stage) barrier_init(decoded(stage), 128 + relays);
    publish_barriers();
    fence_async_proxy();
    Job::prefetch_maps(params);
  }

  __device__ static void load(const Params& params, Stages& ring) {
    load_tasks<Job>(params, ring);
    // The CTA must outlive the arrivals that are still on their way to it.
    ring.fill(Layout::kStages * Pair::kChunks, [](bool) {});
  }

  __device__ static void load_rows(const Params& params, Stages& ring) {
    Job::for_each_row_loader(params, [&](const Task& task, auto& rows) {
      ring.fill(task.chunks, [&](bool whole) { rows.issue(ring, whole); });
    });
  }

  // A short stage's second chunk is decoded too, whatever it holds. No MMA reads it.
  __device__ static void decode(const Params& params, Stages& ring, Memory memory, int decoder) {
    using cuda::bands::kBandRows;
    Slots slot;
    slot.skip(decoder);
    ring.skip(decoder);
    Stages last_user = ring;  // This stage had the slot before.
    last_user.step_back(kSlots);
    int stage = decoder;  // Within the task. The turns run on from one task into the next.
    Job::for_each_task(params, [&](const Task& task) {
      const int stages = ceil_div(task.chunks, Pair::kChunks);
#pragma unroll 1
      for (; stage < stages; stage += kDecoders) {
        const bool slot_is_free =
            kSlots == Layout::kStages || barrier_has_passed(last_user.empty(), last_user.parity());
        ring.wait_until_full();
        cuda::bands::PackedChunk<Pair::kA, Pair::kType, 2> chunks[Pair::kChunks];
#pragma unroll
        for (int chunk = 0; chunk < Pair::kChunks; ++chunk) {
          chunks[chunk].load(ring.a() + warp_row() / kBandRows * Pair::kBandBytes + chunk * Pair::kChunkBytes,
                             warp_row() % kBandRows / 2 + static_cast<int>(threadIdx.x % 32 / 4 * 2));
        }
#pragma unroll
        for (int chunk = 0; chunk < Pair::kChunks; ++chunk) {
          Fragment steps[2][Pair::kChunkSteps];
#pragma unroll
          for (int index = 0; index < 2 * Pair::kChunkSteps; ++index)
            chunks[chunk].decode(index % 2, index / 2, steps[index % 2][index / 2]);
          // Wide accumulators leave tensor memory few slots, so only the stores may lie between one's MMAs and the
          // next.
          if (chunk == 0) wait_for_slot(slot_is_free, last_user, steps);
#pragma unroll
          for (int half = 0; half < 2; ++half)
            store_fragments(memory.weights(slot.stage(), chunk) + tensor_address(warp_row() + half * 16, 0),
                            steps[half]);
        }
        wait_for_fragments();
        fence_before_barrier();
        barrier_arrive(decoded(ring.stage()));
        ring.skip(kDecoders);
        last_user.skip(kDecoders);
        slot.skip(kDecoders);
      }
      stage -= stages;
    });
  }

  __device__ __forceinline__ static void wait_for_slot(bool is_free, const Stages& last_user,
                                                       Fragment (&decoded)[2][Pair::kChunkSteps]) {
    if constexpr (kSlots < Layout::kStages) {
      // Or the compiler would sink the decoding below the wait.
#pragma unroll
      for (int i = 0; i < 8 * Pair::kChunkSteps; ++i) asm volatile("" : "+r"(decoded[i % 2][i / 8][i / 2 % 4]));
      if (!is_free) barrier_wait(last_user.empty(), last_user.parity());
    }
    fence_after_barrier();
  }

  __device__ static void wait_until_ready(const Params& params, const Stages& ring) {
    barrier_wait(ready(ring), ring.parity());
    if (Job::threads_copy(params)) fence_async_proxy();
    fence_after_barrier();
  }

  __device__ static void relay(const Params& params, Stages& ring) {
    if constexpr (kGroup > 1) {
      Job::for_each_task(params, [&](const Task& task) {
        ring.walk(task.chunks, [&](bool) {
          wait_until_ready(params, ring);
          fence_before_barrier();
          barrier_arrive_remotely(in_cta(ready(ring), 0), true);
        });
      });
    }
  }

  // The first tasks' numbers wrap, to the parity that a new barrier passes.
  __device__ static void wait_for_accumulators(uint32_t task) {
    barrier_wait(acc_released(task - kTasksBack), (task - kTasksBack) / 2 % 2);
  }

  __device__ static void multiply(const Params& params, Stages& ring, Memory memory) {
    uint32_t count = 0;
    Slots slot;
    Job::for_each_task(params, [&](const Task& task) {
      const uint32_t index = count++;
      const MmaShape shape{static_cast<uint32_t>(mma_lines(Job::kSharing, task.lines)), kGroup, task.a_columnwise,
                           task.b_columnwise};
      wait_for_accumulators(index);
      bool adds = false;
      ring.walk(task.chunks, [&](bool whole) {
        wait_until_ready(params, ring);
        if constexpr (Pair::kScaled) {
          memory.multiply_scaled(ring, memory.acc(index), shape, whole, adds);
        } else {
          memory.multiply_decoded(ring, slot.stage(), memory.acc(index), shape, whole, adds);
          slot.advance();
        }
        arrive_when_done<kCtas, kGroup>(ring.empty());
        adds = true;
      });
      arrive_when_done<kGroup, kGroup>(acc_full(index));
    });
    // It must also outlive the second CTA's last releases.
    for (uint32_t later = 0; later < kTasksBack && kGroup > 1; ++later) wait_for_accumulators(count + later);
  }

  // Each warpgroup takes 32 lines at a turn.
  __device__ static void store(const Params& params, Memory memory, int warpgroup) {
    using Storer = typename Job::Storer;
    constexpr int kTurns = Job::kLines / kTurnLines;
    uint32_t count = 0;
    Job::for_each_task(params, [&](const Task& task) {
      const uint32_t index = count++;
      const bool descends = kOverlaps && index % 2 == 0;
      const int step = descends ? -kTurnLines : kTurnLines;
      int line = 32 * warpgroup + (descends ? Job::kLines - kTurnLines : 0);
      const Storer storer(params, task, warp_row());
      float scales[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) scales[turn] = storer.scales_from(line + turn * step);
      barrier_wait(acc_full(index), index / 2 % 2);
      fence_after_barrier();
      const int turns = kOverlaps ? kTurns : ceil_div(task.lines, kTurnLines);
#pragma unroll 1
      for (int turn = 0; turn < turns; ++turn, line += step) {
        std::conditional_t<Storer::kTakesRows, float[32], Accumulators<32>> acc;
        __syncwarp();
        load_accumulators(acc, memory.acc(index) + tensor_address(warp_row(), line));
        fence_before_barrier();
        release(index, turn == (kOverlaps ? 0 : turns - 1));
        if constexpr (Storer::kTakesRows) {
          if (line < task.lines) storer.store_row(line, acc);
        } else {
          if (line < task.lines) storer.template store<32>(line, acc, scales, Stages::room(warpgroup));
        }
#pragma unroll
        for (int i = 1; i < kTurns; ++i) scales[i - 1] = scales[i];
      }
    });
  }

  __device__ static void release(uint32_t task, bool releases) {
    if constexpr (kGroup > 1) {
      barrier_arrive_remotely(in_cta(acc_released(task), 0), releases);
    } else {
      barrier_arrive(acc_released(task), releases);
    }
  }
};

}  // namespace blockscale::sm100
