// The planner's steps, in the order in which make_plan takes them.
#pragma once

#include <string_view>
#include <utility>
#include <vector>

#include "arch/tma/plan.h"
#include "base/error.h"

namespace blockscale::tma {

// Tiles of scales.
inline constexpr int64_t kScaleTileRows = 128;
inline constexpr int64_t kScaleTileBlocks = 4;
inline constexpr int64_t kScaleTileBytes = 512;

inline constexpr int64_t kChunkBytes = 16;  // The least that TMA moves, and what a swizzle permutes.
inline constexpr int64_t kSmemAlignment = 128;
inline constexpr int64_t kSwizzleRows = 8;  // After which the pattern repeats.
inline constexpr int64_t kPaddedRow = 128;  // Values in a box's row of e2m1_padded.

// docs/tma.md lists the rules by name.
template <class... Args>
void require(bool holds, std::string_view rule, fmt::format_string<Args...> sentence, Args&&... args) {
  if (holds) return;
  fail(Status::kInvalidArgument, "{} (TMA rule: {})", fmt::format(sentence, std::forward<Args>(args)...), rule);
}

constexpr bool is_padded(const Request& request) { return request.internal_type == Type::kE2m1Padded; }

// Of the tensor's address and strides.
constexpr int64_t global_alignment(const Request& request) { return is_padded(request) ? 32 : kChunkBytes; }

// Of one of the tensor's elements.
constexpr int64_t smem_bits(const Request& request) { return is_padded(request) ? 8 : bits_of(request.tensor.type); }

// Of one of the map's.
constexpr int64_t internal_smem_bits(const Request& request) {
  return is_padded(request) ? 8 : bits_of(request.internal_type);
}

// The columns of the scaled matrix under one tile of scales.
constexpr int64_t scale_tile_cols(Type type) { return kScaleTileBlocks * (type == Type::kUe4m3 ? 16 : 32); }

// request.cpp: fills in the defaults that need no layout, and checks the request against the architecture.
const Arch& resolve(Request& request);

// cluster.cpp: the tile, and who shares it. Leaves each CTA's `start` and `expected_bytes` for later.
void divide_among_ctas(Plan& plan);

// dimensions.cpp: the tensor's dimensions, the contiguous one first, each with a box of 1.
std::vector<Dimension> dimensions_of(const Request& request);

// A stretch of one axis that is evenly spaced in shared memory. It counts in the map's coordinates.
struct Run {
  Axis axis;
  int64_t extent;
  int64_t step;
  int64_t stride_bits;
};

// layout.cpp: fills in the layout and the swizzle, and gives the layout's runs from the innermost outwards.
std::vector<Run> lay_out(Plan& plan);

// box.cpp: the box, its slices, and the copies that fill a stage.
void cut_boxes(Plan& plan, std::vector<Run> runs);

}  // namespace blockscale::tma
