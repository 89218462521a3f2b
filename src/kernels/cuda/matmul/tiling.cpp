#include "kernels/cuda/matmul/tiling.h"

#include <algorithm>
#include <utility>

#include "arch/buffer.h"
#include "kernels/cuda/moe/counts.h"
#include "kernels/cuda/moe/sort.h"

namespace blockscale::cuda {
namespace {

// One product's part of the workspace.
struct Layout {
  Layout(const MatmulBackend& backend, const Problem& problem)
      : strip_rows(problem.split == Split::kSums ? backend.tile_k : kTileLines),
        a_line_tiles(ceil_div(problem.m, kTileLines)),
        b_line_tiles(ceil_div(problem.n, kTileLines)),
        k_tiles(std::max<int64_t>(ceil_div(problem.k, backend.tile_k), 1)) {
    if (problem.split == Split::kRows) a_line_tiles = strips = most_tiles(problem.m, problem.groups, strip_rows);
    if (problem.split == Split::kSums) k_tiles = strips = most_tiles(problem.k, problem.groups, strip_rows);
    a_tiles = a_line_tiles * k_tiles;
    b_tiles = (problem.split == Split::kRows ? problem.groups : 1) * b_line_tiles * k_tiles;
    take((a_tiles + b_tiles) * backend.tile_bytes);
    if (problem.split == Split::kNone) return;
    counters = take(sizeof(ScheduleCounters));
    list = take(strips * int64_t{sizeof(TokenTile)});
    progress = take(strips * int64_t{sizeof(int32_t)});
    firsts = take((problem.groups + 1) * int64_t{sizeof(int32_t)});
  }

  int64_t take(int64_t count) { return std::exchange(bytes, bytes + round_up(count, kBufferAlignment)); }

  int32_t strip_rows;
  int64_t a_line_tiles;
  int64_t b_line_tiles;
  int64_t k_tiles;
  int64_t strips = 0;  // No sizes give more.
  int64_t a_tiles = 0;
  int64_t b_tiles = 0;
  int64_t counters = 0;  // These four are offsets.
  int64_t list = 0;
  int64_t progress = 0;
  int64_t firsts = 0;
  int64_t bytes = 0;
};

GroupsParams listing_of(const MatmulOperands& product, DType dtype, const Layout& layout, std::byte* base) {
  const bool cuts_rows = product.split() == Split::kRows;
  const int64_t halves = dtype_bytes(dtype) / 2;
  return {
      .sizes = product.group_sizes,
      .groups = narrow(product.groups),
      .slots = narrow(product.a.rows),
      .max_tile_slots = layout.strip_rows,
      .list = {reinterpret_cast<ScheduleCounters*>(base + layout.counters),
               reinterpret_cast<TokenTile*>(base + layout.list), reinterpret_cast<int32_t*>(base + layout.progress)},
      .output = static_cast<uint16_t*>(product.output),
      .output_stride = product.output_stride * halves,
      .output_cols = cuts_rows ? narrow(product.n() * halves) : 0,
      .size_step = cuts_rows ? 1 : kSummedGroupStep,
      .first_tiles = reinterpret_cast<int32_t*>(base + layout.firsts)};
}

// `unused` moves past the products' part of the workspace.
LaunchCode run_batch(const MatmulBackend& backend, std::span<const MatmulOperands> products, DType dtype,
                     const Device& device, std::byte*& unused, void* stream) {
  TilingParams tiling{};
  MatmulBatch batch{.dtype = dtype};
  for (size_t index = 0; index < products.size(); ++index) {
    const MatmulOperands& product = products[index];
    const Split split = product.split();
    const Layout layout(backend, problem_of(product, dtype));
    std::byte* const a_tiles = std::exchange(unused, unused + layout.bytes);
    std::byte* const b_tiles = a_tiles + layout.a_tiles * backend.tile_bytes;
    Strips strips;
    if (split != Split::kNone) {
      const GroupsParams listing = listing_of(product, dtype, layout, a_tiles);
      if (const LaunchCode code = launch_list_groups(listing, device, stream)) return code;
      strips = {listing.list.tiles, listing.first_tiles, listing.groups, narrow(layout.strips)};
    }
    tiling.operands[2 * index] = {.matrix = product.a,
                                  .values = product.a_values,
                                  .member_rows = narrow(product.a.rows),
                                  .line_tiles = narrow(layout.a_line_tiles),
                                  .k_tiles = narrow(layout.k_tiles),
                                  .strips = strips,
                                  .tiles = a_tiles,
                                  .end_tile = tiling.tiles += layout.a_tiles};
    tiling.operands[2 * index + 1] = {.matrix = product.b,
                                      .values = product.b_values,
                                      .is_b = true,
                                      .member_rows = narrow(product.b_rows()),
                                      .line_tiles = narrow(layout.b_line_tiles),
                                      .k_tiles = narrow(layout.k_tiles),
                                      .strips = split == Split::kSums ? strips : Strips{},
                                      .tiles = b_tiles,
                                      .end_tile = tiling.tiles += layout.b_tiles};
    batch.tasks += ceil_div(layout.a_line_tiles * kTileLines, backend.task_side) *
                   ceil_div(product.n(), backend.task_side) * (split == Split::kSums ? product.groups : 1);
    TiledMatmul& tiled = batch.products[index];
    tiled = tiled_product(product, a_tiles, b_tiles, narrow(layout.k_tiles), batch.tasks);
    tiled.split = split;
    tiled.strips = strips;
  }
  if (tiling.tiles != 0) {
    if (const LaunchCode code = backend.make_tiles(tiling, device, stream)) return code;
  }
  return backend.multiply(batch, device, stream);
}

}  // namespace

int64_t tiled_bytes(const MatmulBackend& backend, const Problem& problem) { return Layout(backend, problem).bytes; }

LaunchCode tile_and_multiply(const MatmulBackend& backend, const Problem& problem, const Device& device,
                             const MatmulCall& call) {
  std::byte* unused = call.workspace;
  return for_each_batch(call.products, [&](std::span<const MatmulOperands> products) {
    return run_batch(backend, products, problem.dtype, device, unused, call.stream);
  });
}

}  // namespace blockscale::cuda
