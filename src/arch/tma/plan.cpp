#include "arch/tma/plan.h"

#include "arch/tma/steps.h"
#include "base/checked.h"

namespace blockscale::tma {

Plan make_plan(Request request) {
  Plan plan;
  plan.arch = &resolve(request);
  plan.request = std::move(request);
  divide_among_ctas(plan);
  plan.dimensions = dimensions_of(plan.request);
  plan.address_alignment = global_alignment(plan.request);
  cut_boxes(plan, lay_out(plan));

  // A barrier counts every slice that lands, and the first of a pair counts for both.
  if (!is_store(plan.request.transfer)) {
    const int64_t stage_bytes = plan.copy_bytes * std::ssize(plan.copies) * plan.slices;
    for (const Cta& cta : plan.ctas) plan.ctas[cta.barrier_rank].expected_bytes += stage_bytes;
  }
  return plan;
}

Copy Plan::copy(int64_t rank, int64_t index, int64_t tile_row, int64_t tile_col, int64_t batch) const {
  check_range(rank, 0, std::ssize(ctas) - 1, "the CTA's rank");
  check_range(index, 0, std::ssize(copies) - 1, "the copy's index");
  check_range(tile_row, 0, INT32_MAX, "the tile's row");
  check_range(tile_col, 0, INT32_MAX, "the tile's column");
  check_range(batch, 0, request.tensor.batches == 0 ? 0 : INT32_MAX, "the batch");
  const Cta& cta = ctas[rank];
  const std::array<int64_t, 4> positions{tile_row * tile_rows + cta.first_row, tile_col * tile_cols, batch, 0};
  Copy result{.smem_offset = copies[index].smem_offset + cta.start.smem_offset};
  for (size_t d = 0; d < dimensions.size(); ++d) {
    const Dimension& dimension = dimensions[d];
    const int64_t coordinate = positions[static_cast<int>(dimension.axis)] * dimension.multiplier / dimension.divisor +
                               copies[index].coordinates[d] + cta.start.coordinates[d];
    require(coordinate <= INT32_MAX, "coordinates", "the {} coordinate is {}, which does not fit 32 signed bits",
            name_of(dimension.axis), coordinate);
    result.coordinates[d] = static_cast<int32_t>(coordinate);
  }
  return result;
}

int driver_code(Type type) {
  switch (type) {
    case Type::kU16: return 1;
    case Type::kU32: return 2;
    case Type::kI32: return 3;
    case Type::kU64: return 4;
    case Type::kI64: return 5;
    case Type::kF16: return 6;
    case Type::kF32: return 7;
    case Type::kF64: return 8;
    case Type::kBf16: return 9;
    case Type::kTf32: return 11;
    case Type::kE2m1: return 13;
    case Type::kE2m1Padded: return 14;
    default: return 0;  // Every 8-bit type moves as bytes.
  }
}

int driver_code(Swizzle swizzle) { return static_cast<int>(swizzle) - static_cast<int>(Swizzle::kNone); }

}  // namespace blockscale::tma
