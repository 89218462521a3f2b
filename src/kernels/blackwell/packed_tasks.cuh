// The tasks of a product with packed weights, and the order in which a CTA takes them.
#pragma once

#include "kernels/blackwell/operands.h"
#include "kernels/cuda/common/tensor_maps.h"

namespace blockscale::blackwell {

// How the slots' rows come. Rows that lie in order need no gather4.
enum class RowCopy : uint8_t { kBoxes, kGather4, kCpAsync };

// One copy by TMA, or one cp.async of a whole warp, takes this many adjacent lines.
constexpr int lines_per_copy(RowCopy copy, int line_bytes) {
  return copy == RowCopy::kBoxes ? 32 : copy == RowCopy::kGather4 ? 4 : 32 * 16 / line_bytes;
}

struct PackedParams {
  tma::TensorMap weights;  // Only block-scaled MMAs read their weights through a map.
  tma::TensorMap input;    // It is unused if the rows come by cp.async.
  cuda::Schedule schedule;
  cuda::GemmParams product;
  cuda::InputScales scales;
  RowCopy row_copy;
};

struct PackedTask {
  int group;
  int first_slot;
  int row;     // Past the end for the last CTA of a cluster, if the rows do not divide evenly.
  int stages;  // It is 0 once the CTA has had all its tasks.
  int lines;

  __device__ const std::byte* weights(const PackedParams& params) const {
    return params.product.weights + group * params.product.group_bytes;
  }

  // A line past the last slot has that slot's row.
  __device__ int input_row(const PackedParams& params, int line) const {
    const int slot = first_slot + min(line, lines - 1);
    return params.product.input_rows != nullptr ? params.product.input_rows[slot] : slot;
  }
};

// Tasks run down raster groups of tiles, so that those that run at once share their operands in L2. The CTAs of a
// cluster take adjacent rows of the weights.
template <int kStageK, int kCtas>
class PackedTasks {
 public:
  __device__ explicit PackedTasks(const PackedParams& params)
      : params_(params), tiles_(params.schedule.tile_count()), upcoming_(fetch()) {}

  // Each tile is requested one task early, so that its latency passes while the task before it runs.
  __device__ PackedTask next() {
    const PackedTask task = upcoming_;
    upcoming_ = fetch();
    return task;
  }

 private:
  __device__ PackedTask fetch() {
    constexpr int kRasterTiles = 16;
    const uint32_t row_tasks = ceil_div(params_.product.rows, kCtas * kTaskRows);
#pragma unroll 1
    for (; first_tile_ < tiles_; first_tile_ += kRasterTiles) {
      const uint32_t height = min(kRasterTiles, tiles_ - first_tile_);
      if (in_raster_group_ < height * row_tasks) {
        const cuda::TokenTile tile =
            params_.schedule.tile(first_tile_ + static_cast<int32_t>(in_raster_group_ % height), tiles_);
        const auto row = static_cast<int>((in_raster_group_ / height * kCtas + blockIdx.x % kCtas) * kTaskRows);
        in_raster_group_ += gridDim.x / kCtas;
        return {tile.group, tile.first_slot, row, ceil_div(params_.product.k, kStageK), tile.slots};
      }
      in_raster_group_ -= height * row_tasks;
    }
    return {};
  }

  const PackedParams& params_;
  int32_t tiles_;
  int32_t first_tile_ = 0;  // The current raster group starts here.
  uint32_t in_raster_group_ = blockIdx.x / kCtas;
  PackedTask upcoming_;
};

}  // namespace blockscale::blackwell
