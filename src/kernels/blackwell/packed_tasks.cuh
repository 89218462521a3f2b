// The tasks of a product with packed weights, and the order in which a CTA takes them.
#pragma once

#include "kernels/blackwell/ring.cuh"
#include "kernels/cuda/moe/partial_sums.h"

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
  int32_t row_bytes;  // The input's rows are this long.
  int32_t chunks;
  int32_t part_chunks;  // Every part of K but the last has this many, which are whole stages.
  int32_t raster_tiles;
  cuda::PartialSums sums;
  const uint8_t* input_blocks;
  const float* row_scales;  // NVFP4's global scales are these if they are given, and else `static_scales.input`.
  StaticScales static_scales;
  uint8_t* output_blocks;  // These two are for OutputKind::kBlockCodes.
  int32_t output_count;
  RowCopy row_copy;
};

struct PackedTask {
  static constexpr bool a_columnwise = false;  // NOLINT(readability-identifier-naming): a matmul's tasks vary in these.
  static constexpr bool b_columnwise = false;  // NOLINT(readability-identifier-naming)

  int group;
  int first_slot;
  int row;     // Past the end for the last CTA of a cluster, if the rows do not divide evenly.
  int chunks;  // It is 0 once the CTA has had all its tasks.
  int lines;
  int part;

  __device__ int first_chunk(const PackedParams& params) const { return part * params.part_chunks; }

  __device__ const std::byte* weights(const PackedParams& params) const { return params.product.group_at(group); }

  // A line past the last slot has that slot's row.
  __device__ int input_row(const PackedParams& params, int line) const {
    return params.product.input_row(first_slot + min(line, lines - 1));
  }
};

// Tasks run down raster groups of tiles, so that those that run at once share their operands in L2. The CTAs of a
// cluster take adjacent rows of the weights.
template <Sharing kSharing>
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
  static constexpr int kCtas = ctas_of(kSharing);

  __device__ PackedTask fetch() {
    const uint32_t parts = params_.sums.parts;
    const uint32_t tile_tasks = ceil_div(params_.product.rows, kCtas * kTaskRows) * parts;
#pragma unroll 1
    for (; first_tile_ < tiles_; first_tile_ += params_.raster_tiles) {
      const uint32_t height = min(params_.raster_tiles, tiles_ - first_tile_);
      if (in_raster_group_ < height * tile_tasks) {
        const cuda::TokenTile tile =
            params_.schedule.tile(first_tile_ + static_cast<int32_t>(in_raster_group_ % height), tiles_);
        const uint32_t in_tile = in_raster_group_ / height;
        const auto part = static_cast<int>(in_tile % parts);
        in_raster_group_ += gridDim.x / kCtas;
        return {.group = tile.group,
                .first_slot = tile.first_slot,
                .row = (static_cast<int>(in_tile / parts) * kCtas + rank_in_cluster<kSharing>()) * kTaskRows,
                .chunks = min(params_.part_chunks, params_.chunks - part * params_.part_chunks),
                .lines = tile.slots,
                .part = part};
      }
      in_raster_group_ -= height * tile_tasks;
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
