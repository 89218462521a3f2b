// The largest box that is contiguous in shared memory, its slices, and the copies that fill a stage with it.
#include <algorithm>

#include "arch/tma/steps.h"

namespace blockscale::tma {
namespace {

constexpr int64_t kMaxBox = 256;
constexpr int64_t kGatheredRows = 4;

// The largest factor of a run that a box can take, if possible one that leaves the next box aligned.
int64_t largest_factor(const Run& run, int64_t alignment) {
  int64_t largest = 0;
  for (int64_t factor = kMaxBox; factor >= 1; --factor) {
    if (run.extent % factor != 0) continue;
    if (factor * run.stride_bits % (8 * alignment) == 0) return factor;
    largest = std::max(largest, factor);
  }
  return largest;
}

// Moves the box's runs out of `runs`. A box takes each axis once, from its start, and has no gaps.
std::vector<Run> take_box(std::vector<Run>& runs, int64_t alignment) {
  std::vector<Run> box;
  while (!runs.empty()) {
    Run& run = runs.front();
    if (!box.empty() && (run.step != 1 || run.stride_bits != box.back().extent * box.back().stride_bits)) break;
    box.push_back(run);
    if (run.extent > kMaxBox) {
      const int64_t factor = largest_factor(run, alignment);
      box.back().extent = factor;
      run = {run.axis, run.extent / factor, factor, factor * run.stride_bits};
      break;
    }
    runs.erase(runs.begin());
  }
  return box;
}

// Shrinks the box to the first of its equal, contiguous slices. The runs returned count the slices.
std::vector<Run> take_slices(std::vector<Run>& box, int64_t slices) {
  std::vector<Run> runs;
  int64_t left = slices;
  for (auto side = box.rbegin(); side != box.rend() && left > 1; ++side) {
    const int64_t parts = std::min(left, side->extent);
    require(side->extent % parts == 0 && left % parts == 0, "slices",
            "{} CTAs share the box, but its {} extent of {} does not split {} ways", slices, name_of(side->axis),
            side->extent, left);
    side->extent /= parts;
    runs.insert(runs.begin(), {side->axis, parts, side->extent, side->extent * side->stride_bits});
    left /= parts;
  }
  require(left == 1, "slices", "{} CTAs share the box, but it has only {} elements", slices, slices / left);
  return runs;
}

// The map's box is one row, and an instruction moves four.
Run take_gathers(std::vector<Run>& box, Transfer transfer) {
  const int64_t rows = box.size() > 1 ? box[1].extent : 1;
  require(rows % kGatheredRows == 0, "four rows",
          "{} moves four rows to consecutive places, but a CTA's slice has runs of {}", name_of(transfer), rows);
  box[1].extent = 1;
  return {Axis::kRow, rows / kGatheredRows, kGatheredRows, kGatheredRows * box[1].stride_bits};
}

void check_box_row(const Request& request, int64_t elements) {
  const int64_t width = width_bytes(request.swizzle);
  if (is_padded(request)) {
    require(elements == kPaddedRow, "padded FP4", "the box's row has {} values, but e2m1_padded needs exactly {}",
            elements, kPaddedRow);
    require(width == 0 || width == kPaddedRow, "padded FP4", "e2m1_padded takes the 128-byte swizzle or none, not {}",
            width);
  }
  const int64_t bits = elements * internal_smem_bits(request);
  require(bits % (8 * kChunkBytes) == 0, "box row", "the box's row has {} bits, which is not a multiple of {} bytes",
          bits, kChunkBytes);
  require(width == 0 || bits == 8 * width, "swizzle width",
          "the box's row has {} bytes, but the {}-byte swizzle needs exactly that many", bits / 8, width);
}

void check_starts(const std::vector<Run>& runs, int64_t alignment, std::string_view what) {
  for (const Run& run : runs) {
    if (run.extent == 1) continue;
    require(run.stride_bits % (8 * kSmemAlignment) == 0, "destination alignment",
            "{} lie {} bytes apart in shared memory, which is not a multiple of {}", what, run.stride_bits / 8,
            kSmemAlignment);
    require(run.stride_bits % (8 * alignment) == 0, "swizzle period",
            "{} lie {} bytes apart in shared memory, but the swizzle repeats every {}", what, run.stride_bits / 8,
            alignment);
  }
}

// A box fills shared memory in the order of the map's dimensions.
void order_dimensions(std::vector<Dimension>& dimensions, const std::vector<Run>& box) {
  auto place = dimensions.begin();
  for (const Run& side : box) {
    const auto found = std::ranges::find(dimensions, side.axis, &Dimension::axis);
    found->box = side.extent;
    std::rotate(place++, found, found + 1);
  }
}

// Every place that the runs reach, the first run fastest.
std::vector<Copy> places_of(const std::vector<Run>& runs, const std::vector<Dimension>& dimensions) {
  std::vector<Copy> places(1);
  for (const Run& run : runs) {
    const auto dimension = std::ranges::find(dimensions, run.axis, &Dimension::axis) - dimensions.begin();
    const size_t earlier = places.size();
    for (size_t index = 0; index < earlier * (run.extent - 1); ++index) {
      Copy next = places[index];
      next.smem_offset += run.stride_bits / 8;
      next.coordinates[dimension] += static_cast<int32_t>(run.step);
      places.push_back(next);
    }
  }
  return places;
}

}  // namespace

void cut_boxes(Plan& plan, std::vector<Run> runs) {
  const Request& request = plan.request;
  std::vector<Run> box = take_box(runs, plan.smem_alignment);
  const std::vector<Run> slices = take_slices(box, plan.slices);
  check_box_row(request, box[0].extent);
  check_starts(slices, plan.smem_alignment, "the CTAs' slices");
  check_starts(runs, plan.smem_alignment, "the boxes");

  int64_t elements = 1;
  if (moves_four_rows(request.transfer)) {
    runs.insert(runs.begin(), take_gathers(box, request.transfer));
    check_starts({runs[0]}, kSmemAlignment, "the groups of four rows");
    elements = kGatheredRows;
  }
  for (const Run& side : box) elements *= side.extent;
  plan.copy_bytes = elements * bits_of(request.internal_type) / 8;  // Padding is not signalled.

  order_dimensions(plan.dimensions, box);
  plan.copies = places_of(runs, plan.dimensions);
  const std::vector<Copy> starts = places_of(slices, plan.dimensions);
  for (Cta& cta : plan.ctas) cta.start = starts[cta.slice];
}

}  // namespace blockscale::tma
