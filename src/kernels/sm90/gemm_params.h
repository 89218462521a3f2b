// What a launch of the GEMM kernel is told: the order of its tasks, and the shape of its ring. Plain arithmetic, shared
// by the host and the device.
#pragma once

#include <bit>

#include "arch/table.h"
#include "arch/tma/tensor_map.h"
#include "kernels/sm90/params.h"

namespace blockscale::sm90::gemm {

inline constexpr int kMostStages = 8;
inline constexpr int kMostClusterCtas = 8;
inline constexpr int kGroupBoxSlots = 32;  // A group's tiles differ in width, so their tokens come in boxes this high.
inline constexpr int kOutputLineBytes = 2 * kBandRows;

// After the barriers, a CTA's shared memory is a buffer for its output and then the ring.
struct Memory {
  Tiling tiling;
  Format format;

  constexpr int head_bytes() const { return tiling.fp8 ? 5120 : 1024; }
  // CUDA keeps 1 KiB of each further block.
  constexpr int bytes() const { return static_cast<int>(kSm90.smem_per_block + 1024) / tiling.ctas_per_sm - 1024; }

  // Larger stages cost fewer instructions, but the first one takes longer to arrive. Instructions bound narrow MMAs on
  // FP4 with 16-bit activations.
  constexpr int stage_chunks(int slots) const {
    const int narrow_kib = tiling.ctas_per_sm == 1 ? 56 : 35;
    const bool narrow = is_fp4(format) && !tiling.fp8 && tiling.k_ways == 1 && slots <= 80;
    const int kib = narrow ? narrow_kib : 48 / tiling.ctas_per_sm;
    return std::max(tiling.chunks_in(kib << 10, format, slots), tiling.k_ways);
  }
  constexpr int stage_bytes(int slots) const {
    return round_up(stage_chunks(slots) * tiling.stage_bytes_per_chunk(format, slots), kSwizzleBytes);
  }
  constexpr int stages_beside(int output_bytes, int stage_bytes) const {
    return std::min((bytes() - head_bytes() - output_bytes) / stage_bytes, int{kMostStages});
  }

  // A tile's output goes through the buffer in halves, if that lengthens a short ring.
  constexpr int output_rounds(int slots) const {
    const int whole_bytes = tiling.bands() * slots * kOutputLineBytes;
    const int stages = stages_beside(whole_bytes, stage_bytes(slots));
    return slots % 16 == 0 && stages < kStages && stages < stages_beside(whole_bytes / 2, stage_bytes(slots)) ? 2 : 1;
  }
  // Where warpgroups split K, the buffer holds their partial sums instead.
  constexpr int output_bytes(int slots) const {
    if (tiling.k_ways > 1) return (tiling.warpgroups - tiling.bands()) * slots * kBandRows * int{sizeof(float)};
    return tiling.bands() * slots / output_rounds(slots) * kOutputLineBytes;
  }
};

// Divides numbers below 2^31 in two instructions. A division would add 100 cycles to the start of every task.
class Divisor {
 public:
  constexpr Divisor() : Divisor(1) {}
  constexpr explicit Divisor(uint32_t value)
      : value_(value),
        shift_(31 + std::bit_width(value - 1)),
        multiplier_(static_cast<uint32_t>(((uint64_t{1} << shift_) + value - 1) / value)) {}

  constexpr uint32_t value() const { return value_; }
  constexpr uint32_t quotient(uint32_t number) const {
    return static_cast<uint32_t>(uint64_t{number} * multiplier_ >> shift_);
  }
  constexpr uint32_t remainder(uint32_t number) const { return number - quotient(number) * value_; }

 private:
  uint32_t value_;
  uint32_t shift_;
  uint32_t multiplier_;
};

// What a CTA does in one turn. Past its last turn, there is no such task.
struct Piece {
  uint32_t task;
  uint32_t first_chunk;
  uint32_t end_chunk;
  bool is_part = false;  // The cluster's other CTAs have the rest of K.
};

struct TaskPlace {
  int32_t token_tile;
  int32_t row_tile;
  int32_t first_chunk;
  int32_t chunks;
  bool is_part;
};

// CTAs take the first `whole_tasks` in turn, which are whole waves. Turn t of CTA c is the ticket t * ctas + c. The
// other tasks are split along K: one over each cluster, or else as stream-K, in which each CTA has an even run of all
// their chunks.
//
// A CTA goes through its run's tasks from the last to the first. So it hands on the sums of a task that it does not
// finish before it waits for any, and it waits only for CTAs of a lower number, which are already running.
struct Order {
  Divisor row_tiles;
  Divisor cluster_ctas;
  Divisor chunks;
  Divisor ctas;
  Divisor streamed_chunks;  // At least one for each CTA.
  uint32_t whole_tasks = 0;
  bool streams = false;

  // The tilings that never stream leave that out, since it would delay their first load.
  template <bool kMayStream = true>
  constexpr Piece piece_at(uint32_t ticket) const {
    if (ticket < whole_tasks) return {ticket, 0, chunks.value()};
    if (kMayStream && streams) [[unlikely]]
      return streamed_piece_at(ticket);
    const uint32_t rank = cluster_ctas.remainder(ticket);
    return {whole_tasks + cluster_ctas.quotient(ticket - whole_tasks), cluster_ctas.quotient(rank * chunks.value()),
            cluster_ctas.quotient((rank + 1) * chunks.value()), cluster_ctas.value() > 1};
  }
  constexpr bool exists(const Piece& piece, uint32_t token_tiles) const {
    return piece.task < token_tiles * row_tiles.value();
  }

  // Tasks go through strips of four token tiles, so that a wave shares both its tokens and its weights in L2.
  constexpr TaskPlace place_of(const Piece& piece, uint32_t token_tiles) const {
    const uint32_t first_tile = row_tiles.quotient(piece.task) / 4 * 4;
    const uint32_t in_strip = piece.task - first_tile * row_tiles.value();
    const uint32_t height = std::min(token_tiles - first_tile, 4U);
    const uint32_t row_tile = height == 3 ? in_strip / 3 : in_strip >> height / 2;
    return {.token_tile = static_cast<int32_t>(first_tile + in_strip - row_tile * height),
            .row_tile = static_cast<int32_t>(row_tile),
            .first_chunk = static_cast<int32_t>(piece.first_chunk),
            .chunks = static_cast<int32_t>(piece.end_chunk - piece.first_chunk),
            .is_part = piece.is_part};
  }

  // Whether that CTA's run ends within a task.
  constexpr bool hands_on(uint32_t cta) const { return chunks.remainder(run_start(cta + 1)) != 0; }
  // A CTA finishes the task in which its run starts with the sums of those from this one on, if any come before it.
  constexpr uint32_t first_helper(uint32_t cta) const {
    const uint32_t task_start = chunks.quotient(run_start(cta)) * chunks.value();
    if (run_start(cta + 1) < task_start + chunks.value()) return cta;
    return streamed_chunks.quotient((task_start + 1) * ctas.value() - 1);
  }

 private:
  constexpr uint32_t run_start(uint32_t cta) const { return ctas.quotient(cta * streamed_chunks.value()); }

  constexpr Piece streamed_piece_at(uint32_t ticket) const {
    const uint32_t start = run_start(ctas.remainder(ticket));
    const uint32_t end = run_start(ctas.remainder(ticket) + 1);
    const uint32_t turn = ctas.quotient(ticket - whole_tasks);
    const uint32_t last = chunks.quotient(end - 1);
    const uint32_t task_start = (last - turn) * chunks.value();
    return {chunks.quotient(start) + turn <= last ? whole_tasks + last - turn : ~0U,
            std::max(start, task_start) - task_start, std::min(end - task_start, chunks.value())};
  }
};

// Stream-K's part of the workspace. Nothing clears that beforehand, so a CTA's flag is raised by a number that was
// drawn at random, and whoever has seen it takes it away.
struct HandOver {
  static constexpr int kMostCtas = 132;
  static constexpr int kFlagsBytes = round_up(kMostCtas * int{sizeof(uint64_t)}, 256);

  std::byte* memory = nullptr;
  uint64_t raised = 0;

  static constexpr int64_t bytes(const Tiling& tiling, int64_t slots) {
    return kFlagsBytes + kMostCtas * tiling.bands() * kBandRows * slots * int64_t{sizeof(float)};
  }
};

struct Params {
  tma::TensorMap input;
  tma::TensorMap output;  // It is made only if `stores_boxes`.
  Phase phase;
  cuda::Schedule schedule;
  Order order;
  HandOver hand_over;
  const float* slot_scales;  // Only E4M3 tokens have these.
  int32_t dense_tiles;
  int32_t box_slots;
  std::array<uint8_t, 256 / cuda::kSlotStep + 1> stage_chunks;  // By width.
  int32_t stages;
  int32_t stage_bytes;
  int32_t ring_offset;
  bool stores_boxes;

  // The width of a tile's MMAs. A dense GEMM's last tile is padded with zeros, since its ring is cut for one width.
  constexpr int32_t width_of(int32_t slots) const {
    return schedule.is_dense() ? box_slots : round_up(slots, kGroupBoxSlots);
  }
  constexpr int32_t token_tiles() const { return schedule.is_dense() ? dense_tiles : schedule.tile_count(); }
};

}  // namespace blockscale::sm90::gemm
