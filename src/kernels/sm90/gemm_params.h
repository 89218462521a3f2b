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

  // Larger stages cost fewer instructions, but the first one takes longer to arrive.
  constexpr int stage_chunks(int slots) const {
    return std::max(tiling.chunks_in((48 << 10) / tiling.ctas_per_sm, format, slots), tiling.k_ways);
  }
  constexpr int stage_bytes(int slots) const {
    return round_up(stage_chunks(slots) * tiling.stage_bytes_per_chunk(format, slots), kSwizzleBytes);
  }
  constexpr int stages_beside(int output_bytes, int stage_bytes) const {
    return std::min((bytes() - head_bytes() - output_bytes) / stage_bytes, int{kMostStages});
  }

  // A tile's output goes through the buffer in halves, if all of it would leave too short a ring.
  constexpr int output_rounds(int slots) const {
    const int whole_bytes = tiling.bands() * slots * kOutputLineBytes;
    return slots % 16 == 0 && stages_beside(whole_bytes, stage_bytes(slots)) < kStages ? 2 : 1;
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
  constexpr explicit Divisor(uint32_t value = 1)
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

struct TaskPlace {
  int32_t token_tile;
  int32_t row_tile;
  int32_t first_chunk;
  int32_t chunks;
  bool is_part;  // The cluster's other CTAs have the rest of K.
};

// CTAs take the first `whole_tasks` in turn, which are whole waves. Then each cluster splits one more along K. Turn t
// of CTA c is the ticket t * ctas + c.
struct Order {
  Divisor row_tiles;
  Divisor cluster_ctas;
  uint32_t chunks = 0;
  uint32_t whole_tasks = 0;
  uint32_t ctas = 0;

  constexpr uint32_t number_of(uint32_t ticket) const {
    return ticket < whole_tasks ? ticket : whole_tasks + cluster_ctas.quotient(ticket - whole_tasks);
  }
  constexpr bool has_task(uint32_t ticket, uint32_t token_tiles) const {
    return number_of(ticket) < token_tiles * row_tiles.value();
  }

  // Tasks go through strips of four token tiles, so that a wave shares both its tokens and its weights in L2.
  constexpr TaskPlace task_at(uint32_t ticket, uint32_t token_tiles) const {
    const uint32_t number = number_of(ticket);
    const uint32_t first_tile = row_tiles.quotient(number) / 4 * 4;
    const uint32_t in_strip = number - first_tile * row_tiles.value();
    const uint32_t height = std::min(token_tiles - first_tile, 4U);
    const uint32_t row_tile = height == 3 ? in_strip / 3 : in_strip >> height / 2;
    const bool is_part = ticket >= whole_tasks && cluster_ctas.value() > 1;
    const uint32_t rank = cluster_ctas.remainder(ticket);
    const uint32_t first_chunk = is_part ? cluster_ctas.quotient(rank * chunks) : 0;
    const uint32_t end_chunk = is_part ? cluster_ctas.quotient((rank + 1) * chunks) : chunks;
    return {.token_tile = static_cast<int32_t>(first_tile + in_strip - row_tile * height),
            .row_tile = static_cast<int32_t>(row_tile),
            .first_chunk = static_cast<int32_t>(first_chunk),
            .chunks = static_cast<int32_t>(end_chunk - first_chunk),
            .is_part = is_part};
  }
};

struct Params {
  tma::TensorMap input;
  tma::TensorMap output;  // It is made only if `stores_boxes`.
  Phase phase;
  cuda::Schedule schedule;
  Order order;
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
