// The TMA planner: which copies each CTA of a cluster issues for one operand, and the tensor map that they use.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "arch/table.h"
#include "arch/tma/request.h"

namespace blockscale::tma {

inline constexpr int kMaxRank = 5;

// Innermost first.
using Coordinates = std::array<int32_t, kMaxRank>;

// kScaleTile runs over the 512 bytes of a tile of scales. The values are the C API's.
enum class Axis : int32_t { kRow, kCol, kBatch, kScaleTile };

constexpr std::string_view name_of(Axis axis) {
  return std::to_array<std::string_view>({"row", "column", "batch", "scale tile"})[static_cast<int>(axis)];
}

// One dimension of the tensor map. Position p along its axis has the coordinate p * multiplier / divisor.
struct Dimension {
  Axis axis = Axis::kRow;
  int64_t extent = 0;
  int64_t stride_bytes = 0;  // 0 for the innermost, which has none.
  int64_t box = 1;
  int64_t multiplier = 1;
  int64_t divisor = 1;
};

// One instruction. For gather4 and scatter4, coordinate 1 is the first of four places in the caller's list of rows.
struct Copy {
  int64_t smem_offset = 0;  // Bytes from the stage's start, the same in every receiver.
  Coordinates coordinates{};
};

struct Cta {
  int rank = 0;  // Runs fastest along M.
  int m = 0;     // Its MMA tile, within the cluster's.
  int n = 0;
  int64_t first_row = 0;  // Of its share, within the MMA tile.
  int slice = 0;
  uint16_t multicast_mask = 0;  // The ranks that receive its copies.
  uint16_t release_mask = 0;    // The ranks whose loads of A or B reach it or its partner.
  int barrier_rank = 0;         // Whose barrier counts the bytes that it receives.
  int64_t expected_bytes = 0;   // On its own barrier.
  Copy start;                   // Of its slice, within each box.
};

struct Plan {
  const Arch* arch = nullptr;
  Request request;  // With every default filled in.
  std::vector<Dimension> dimensions;
  int64_t tile_rows = 0;  // The MMA tile, as this operand sees it.
  int64_t tile_cols = 0;
  int64_t smem_bytes = 0;  // Of one stage in one CTA.
  int64_t smem_alignment = 0;
  int64_t address_alignment = 0;
  int64_t copy_bytes = 0;  // What one copy signals to each receiver.
  int slices = 1;
  int release_count = 1;  // The MMAs that must finish with a stage before it is refilled.
  bool portable_cluster = true;
  std::vector<Copy> copies;  // Of slice 0 of the first tile.
  std::vector<Cta> ctas;

  // The index-th copy that a CTA issues for the MMA tile at (tile_row, tile_col) of a batch.
  Copy copy(int64_t rank, int64_t index, int64_t tile_row = 0, int64_t tile_col = 0, int64_t batch = 0) const;
};

// Pure, and needs no GPU. An error ends with the name of the rule that was broken.
Plan make_plan(Request request);

// The numbers of CUtensorMapDataType and CUtensorMapSwizzle.
int driver_code(Type type);
int driver_code(Swizzle swizzle);

}  // namespace blockscale::tma
