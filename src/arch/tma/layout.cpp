// One stage in shared memory: the usual layouts, and any layout's evenly spaced runs.
#include <algorithm>
#include <numeric>

#include "arch/tma/steps.h"
#include "base/checked.h"
#include "base/math.h"

namespace blockscale::tma {
namespace {

constexpr int64_t kMaxMode = 1 << 24;  // Far past any shared memory, and products cannot overflow.

// What a CTA holds, in elements or, for scales, in rows and blocks.
struct Share {
  int64_t rows;
  int64_t cols;
};

// The most tiles of scales that a stretch touches, when it may start at any multiple of its length.
int64_t tiles_touched(int64_t length, int64_t side) { return ceil_div(side - std::gcd(length, side) + length, side); }

Share share_of(const Plan& plan) {
  const Request& request = plan.request;
  const int64_t rows = plan.tile_rows / (request.operand == Operand::kSfb ? 1 : request.ctas_per_mma);
  if (!is_scale(request.operand)) return {rows, plan.tile_cols};
  return {kScaleTileRows * tiles_touched(rows, kScaleTileRows),
          kScaleTileBlocks * tiles_touched(plan.tile_cols, scale_tile_cols(request.tensor.type))};
}

// Row tiles come first, as tcgen05.cp takes them.
Layout usual_scale_layout(Share share) {
  const int64_t row_tiles = share.rows / kScaleTileRows;
  return {.rows = {{32, 16}, {4, 4}, {row_tiles, kScaleTileBytes}},
          .cols = {{kScaleTileBlocks, 1}, {share.cols / kScaleTileBlocks, row_tiles * kScaleTileBytes}}};
}

int64_t contiguous_side(const Request& request, Share share) {
  return request.tensor.column_major ? share.rows : share.cols;
}

Swizzle widest_swizzle(const Request& request, Share share) {
  if (is_scale(request.operand)) return Swizzle::kNone;
  if (is_padded(request)) return Swizzle::k128B;
  const int64_t side_bits = contiguous_side(request, share) * smem_bits(request);
  for (const Swizzle swizzle : {Swizzle::k128B, Swizzle::k64B, Swizzle::k32B}) {
    if (side_bits % (8 * width_bytes(swizzle)) == 0) return swizzle;
  }
  return Swizzle::kNone;
}

// Strips as wide as the swizzle, one after another.
Layout usual_layout(const Request& request, Share share) {
  const int64_t width =
      is_padded(request) ? kPaddedRow : 8 * std::max(width_bytes(request.swizzle), kChunkBytes) / smem_bits(request);
  const int64_t side = contiguous_side(request, share);
  const int64_t lines = share.rows * share.cols / side;
  const std::string_view rule = request.swizzle == Swizzle::kNone ? "box row" : "swizzle width";
  require(side % width == 0, is_padded(request) ? "padded FP4" : rule,
          "the tile's contiguous side is {} values of {}, but must be a multiple of {}", side,
          name_of(request.tensor.type), width);
  Layout layout{.rows = {{lines, width}}, .cols = {{width, 1}, {side / width, lines * width}}};
  if (request.tensor.column_major) std::swap(layout.rows, layout.cols);
  return layout;
}

// Without its modes of extent 1, and with those that continue one another joined.
std::vector<Mode> simplified(const std::vector<Mode>& modes, Axis axis, int64_t held) {
  std::vector<Mode> joined;
  int64_t covered = 1;
  for (const Mode mode : modes) {
    check_range(mode.extent, 1, kMaxMode, "an extent of the layout");
    if (mode.extent == 1) continue;
    check_range(mode.stride, 0, kMaxMode * kMaxMode, "a stride of the layout");
    covered = checked_product({covered, mode.extent}, "the layout");
    if (!joined.empty() && mode.stride == checked_product({joined.back().extent, joined.back().stride}, "the layout")) {
      joined.back().extent *= mode.extent;
    } else {
      joined.push_back(mode);
    }
  }
  require(covered == held, "layout shape", "the layout has {} {}s, but a CTA holds {}", covered, name_of(axis), held);
  return joined;
}

// Leaves the modes that count whole tiles.
void strip_scale_tile(Layout& layout) {
  const Layout tile = usual_scale_layout({kScaleTileRows, kScaleTileBlocks});
  require(layout.rows.size() >= 2 && layout.rows[0] == tile.rows[0] && layout.rows[1] == tile.rows[1] &&
              layout.cols[0] == tile.cols[0],
          "scale layout",
          "scales move in whole tiles, so the layout's rows must begin (32,4):(16,4) and its columns 4:1");
  layout.rows.erase(layout.rows.begin(), layout.rows.begin() + 2);
  layout.cols.erase(layout.cols.begin());
}

void append_runs(std::vector<Run>& runs, const std::vector<Mode>& modes, Axis axis, int64_t bits) {
  int64_t step = 1;
  for (const Mode mode : modes) {
    runs.push_back({axis, mode.extent, step, mode.stride * bits});
    step *= mode.extent;
  }
}

// In bits.
int64_t footprint(const std::vector<Run>& runs, int64_t bits) {
  int64_t covered = bits;
  for (const Run& run : runs) {
    require(run.stride_bits >= covered, "layout overlap",
            "the layout's stride {} falls within the {} elements below it", run.stride_bits / bits, covered / bits);
    covered += checked_product({run.extent - 1, run.stride_bits}, "the layout");
    if (covered > 8 * kMaxMode) break;
  }
  return covered;
}

// From the tensor's elements to the map's.
void rescale(std::vector<Run>& runs, const Request& request, const Dimension& innermost) {
  const bool starts_alike =
      !runs.empty() && runs[0].axis == innermost.axis && runs[0].step == 1 && runs[0].stride_bits == smem_bits(request);
  require(starts_alike, "contiguous side",
          "the {} number runs fastest in global memory, so its first mode in the layout needs a stride of 1",
          name_of(innermost.axis));
  const int64_t row_bits = runs[0].extent * smem_bits(request);
  require(row_bits % (8 * kChunkBytes) == 0, "box row",
          "the layout keeps {} values of {} together, which is not a multiple of {} bytes", runs[0].extent,
          name_of(request.tensor.type), kChunkBytes);
  for (Run& run : runs) {
    if (run.axis == innermost.axis) run.step = run.step * innermost.multiplier / innermost.divisor;
  }
  runs[0] = {innermost.axis, row_bits / internal_smem_bits(request), 1, internal_smem_bits(request)};
}

}  // namespace

std::vector<Run> lay_out(Plan& plan) {
  Request& request = plan.request;
  const Share share = share_of(plan);
  const bool scales = is_scale(request.operand);
  if (request.swizzle == Swizzle::kWidest) {
    require(request.layout.empty() || scales, "swizzle width", "a layout of your own needs its swizzle too, or none");
    request.swizzle = widest_swizzle(request, share);
  }
  require(!scales || request.swizzle == Swizzle::kNone, "scale layout", "tiled scales are not swizzled");
  if (request.layout.empty()) request.layout = scales ? usual_scale_layout(share) : usual_layout(request, share);
  request.layout = {simplified(request.layout.rows, Axis::kRow, share.rows),
                    simplified(request.layout.cols, Axis::kCol, share.cols)};

  const int64_t bits = smem_bits(request);
  Layout layout = request.layout;
  std::vector<Run> runs;
  if (scales) {
    strip_scale_tile(layout);
    runs.push_back({Axis::kScaleTile, kScaleTileBytes, 1, bits});
  }
  append_runs(runs, layout.rows, Axis::kRow, bits);
  append_runs(runs, layout.cols, Axis::kCol, bits);
  std::ranges::sort(runs, {}, &Run::stride_bits);

  plan.smem_bytes = ceil_div(footprint(runs, bits), 8);
  require(plan.smem_bytes <= plan.arch->smem_per_block, "shared memory",
          "one stage needs {} bytes of shared memory or more; sm_{} has {}", plan.smem_bytes, plan.arch->sm,
          plan.arch->smem_per_block);
  plan.smem_alignment = std::max(kSmemAlignment, kSwizzleRows * width_bytes(request.swizzle));
  rescale(runs, request, plan.dimensions[0]);
  return runs;
}

}  // namespace blockscale::tma
