// The work that a GPU back end is handed: one or two matrix products over rows that are grouped by expert.
//
// A slot is one row of that work: a (token, expert) pair of a layer, or a row of a GEMM. Slots are sorted by group,
// and each group's slots are cut into token tiles.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/math.h"
#include "formats/activation.h"
#include "formats/input_quant.h"
#include "kernels/linear_combination.h"
#include "kernels/packing.h"

namespace blockscale::cuda {

inline constexpr int kSlotStep = 8;  // The narrowest MMA has this many columns.

inline constexpr int kFewColumns = 4;  // This many slots share one pass of the few-token kernel over an expert.

// A chunk of FP8 takes more of that kernel's registers.
constexpr int few_ctas_per_sm(Format format) { return is_fp4(format) ? 3 : 2; }

struct alignas(16) TokenTile {
  int32_t group;
  int32_t first_slot;
  int32_t slots;
  int32_t group_tiles;  // How many tiles read this group's weights.
};

// The size of all but the last of a group's tiles: as few tiles as hold it, and as even as the MMA's step allows.
constexpr int32_t even_tile_slots(int32_t group_slots, int32_t max_tile_slots) {
  return round_up(ceil_div(group_slots, ceil_div(group_slots, max_tile_slots)), kSlotStep);
}

// No routing gives more tiles than this.
constexpr int64_t most_tiles(int64_t slots, int64_t groups, int64_t max_tile_slots) {
  return slots / max_tile_slots + (slots < groups ? slots : groups);
}

struct ScheduleCounters {
  int32_t tiles;
  uint32_t tickets;  // Starts at 0.
};

// In the workspace, written by the kernel that runs first.
struct TileList {
  ScheduleCounters* counters = nullptr;
  TokenTile* tiles = nullptr;
  int32_t* progress = nullptr;  // One per tile, starting at 0, for a back end that runs both products in one launch.
};

// A dense GEMM has no list: its tiles follow from its rows.
struct Schedule {
  TileList list;
  int32_t dense_slots = 0;
  int32_t dense_tile_slots = 0;

  constexpr bool is_dense() const { return dense_slots != 0; }
  constexpr int32_t tile_count() const {
    return is_dense() ? ceil_div(dense_slots, dense_tile_slots) : list.counters->tiles;
  }
  constexpr TokenTile tile(int32_t index, int32_t count) const {
    if (!is_dense()) return list.tiles[index];
    const int32_t first = index * dense_tile_slots;
    return {0, first, index + 1 < count ? dense_tile_slots : dense_slots - first, count};
  }
};

enum class OutputKind : uint8_t {
  k16Bit,      // The values are only rounded to the activations' type, so they can be stored as vectors.
  kGeneral,    // They pass through a linear combination, into any float type.
  kFp8Codes,   // They are rounded to the activations' type, then quantized to E4M3 under one scale.
  kBlockCodes  // They are rounded so too, then quantized block by block as the input was.
};

// How a layer's first product makes its hidden values. With a gate, each pair of rows gives one column.
enum class HiddenPath : uint8_t { kNone, kSigmoidGate, kAnyGate, kUngated };

constexpr HiddenPath hidden_path_of(const ExpertActivation& activation) {
  if (!activation.gated) return HiddenPath::kUngated;
  return activation.is_sigmoid_gate() ? HiddenPath::kSigmoidGate : HiddenPath::kAnyGate;
}

// What becomes of a product's scaled and biased accumulators. epilogue.cuh carries it out.
struct Epilogue {
  OutputKind kind = OutputKind::k16Bit;
  HiddenPath hidden = HiddenPath::kNone;
  KernelActivation activation;
  const float* slot_weights = nullptr;  // They multiply the values before the activation. Null means 1.
  LinearCombination linear;             // Its type is the activations' unless the kind is kGeneral.
  float code_scale = 0;                 // The scale of kFp8Codes, a power of two.
  bool transposes_codes = false;        // They go in the order of K that rounded_layout.h reads.
};

// output[slot] = epilogue(input[row of slot] * weights[group of slot]^T + bias). The input is of a 16-bit type unless
// it has InputScales.
struct GemmParams {
  const std::byte* weights = nullptr;
  int64_t group_bytes = 0;
  const std::byte* input = nullptr;
  int64_t input_stride_bytes = 0;
  const int32_t* input_rows = nullptr;  // Each slot's row of the input. Null means the slot itself.
  std::byte* output = nullptr;
  int64_t output_stride_bytes = 0;
  int32_t rows = 0;  // The weights have this many. A gated output has half as many columns.
  int32_t k = 0;
  int32_t input_count = 0;  // The input has this many rows.
  bool has_bias = false;
  Epilogue epilogue;
  OddRowOffsets odd_rows;

  constexpr int32_t input_row(int32_t slot) const { return input_rows != nullptr ? input_rows[slot] : slot; }
  constexpr const std::byte* group_at(int32_t group) const { return weights + group * group_bytes; }

  // Whether the output is 16-bit, and each of its rows is whole aligned pieces of that size.
  bool takes_stores_of(int64_t bytes) const {
    return epilogue.kind == OutputKind::k16Bit &&
           (reinterpret_cast<intptr_t>(output) | output_stride_bytes | int64_t{2} * rows) % bytes == 0;
  }
};

// The scales of an input that has been quantized. Rows with blocks are padded with zeros to a multiple of kCodedK.
// INT8 has one block of that length, whose scale is a float.
struct InputScales {
  static constexpr int kCodedK = 128;

  uint8_t* blocks = nullptr;  // [kCodedK values][row][block], so that a stage of adjacent rows is contiguous.
  float* rows = nullptr;      // Each row has NVFP4's global scale here, or FP8's only one.

  // Where the scale of the block that starts at `col` lies, among those of `count` rows.
  static constexpr int64_t block_offset(int64_t row, int col, int64_t count, int block) {
    return ((int64_t{col / kCodedK} * count + row) * kCodedK + col % kCodedK) / block;
  }
};

struct GemmChain {
  Schedule schedule;
  std::array<GemmParams, 2> products;  // The second reads the first's output.
  int product_count = 1;
  InputScales scales;                // They belong to the first product's input.
  std::byte* scratch = nullptr;      // A dense GEMM's back end has what it asked for here.
  StaticScales static_scales;        // Its `input` is the first product's.
  uint8_t* hidden_blocks = nullptr;  // With kBlockCodes, the first product writes the second's block scales here.
};

}  // namespace blockscale::cuda
