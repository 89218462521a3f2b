#include "arch/tma_model.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "base/math.h"
#include "formats/format.h"

namespace blockscale::test {
namespace {

using enum tma::Operand;
using enum tma::Type;
using tma::Request;
using tma::Swizzle;
using tma::Transfer;

// Everything is counted in nibbles, so that FP4 needs no case of its own.
int nibble_at(const Bytes& bytes, int64_t index) { return bytes.at(index / 2) >> (index % 2 * 4) & 0xF; }

void set_nibble(Bytes& bytes, int64_t index, int value) {
  uint8_t& byte = bytes.at(index / 2);
  byte = index % 2 == 0 ? (byte & 0xF0) | value : (byte & 0x0F) | value << 4;
}

int64_t nibbles_of(tma::Type type) { return bits_of(type) / 4; }

// Where the index-th nibble of a stage lands, once padded and swizzled.
int64_t landing(const Request& request, int64_t index) {
  if (request.internal_type == kE2m1Padded) index = index / 16 * 32 + index % 16;
  const int64_t byte = index / 2;
  const int64_t chunks = std::max<int64_t>(width_bytes(request.swizzle) / 16, 1);
  return 2 * (byte ^ (byte / 128 % chunks * 16)) + index % 2;
}

// The tensor as the request describes it. Scales count in blocks, and their padding belongs to them.
struct Matrix {
  explicit Matrix(const Request& request) : tensor(request.tensor), scales(is_scale(request.operand)) {
    if (scales) {
      block = tensor.type == kUe4m3 ? 16 : 32;
      tensor.rows = round_up(tensor.rows, 128);
      tensor.cols = round_up(ceil_div(tensor.cols, block), 4);
    }
    const int64_t line = scales ? 128 * tensor.cols : tensor.column_major ? tensor.rows : tensor.cols;
    if (tensor.stride_bytes == 0) tensor.stride_bytes = line * bits_of(tensor.type) / 8;
    const int64_t lines = tensor.rows * tensor.cols / line;
    if (tensor.batch_stride_bytes == 0) tensor.batch_stride_bytes = lines * tensor.stride_bytes;
    tensor.batches = std::max<int64_t>(tensor.batches, 1);
    bytes = lines * tensor.stride_bytes + (tensor.batches - 1) * tensor.batch_stride_bytes;
  }

  int64_t first_nibble(int64_t row, int64_t col, int64_t batch) const {
    const int64_t base = 2 * batch * tensor.batch_stride_bytes;
    if (scales) return base + 2 * (row / 128 * tensor.stride_bytes + tiled_scale_offset(row % 128, col, tensor.cols));
    if (tensor.column_major) std::swap(row, col);
    return base + 2 * row * tensor.stride_bytes + col * nibbles_of(tensor.type);
  }

  tma::Tensor tensor;
  bool scales;
  int64_t block = 1;
  int64_t bytes = 0;
};

// The layout's offset for each row, or each column.
std::vector<int64_t> offsets_of(const std::vector<tma::Mode>& modes) {
  int64_t count = 1;
  for (const tma::Mode mode : modes) count *= mode.extent;
  std::vector<int64_t> offsets(count);
  for (int64_t index = 0; index < count; ++index) {
    int64_t rest = index;
    for (const tma::Mode mode : modes) {
      offsets[index] += rest % mode.extent * mode.stride;
      rest /= mode.extent;
    }
  }
  return offsets;
}

bool follows_n(const Request& request) { return request.operand == kB || request.operand == kSfb; }
int64_t tile_rows(const Request& request) { return request.tile[follows_n(request) ? 1 : 0]; }
int64_t tile_cols(const Request& request) { return request.tile[request.operand == kC ? 1 : 2]; }

// One instruction.
int64_t obey_copy(const tma::Plan& plan, const tma::Copy& copy, Bytes& tensor, Bytes& stage) {
  const Request& request = plan.request;
  std::vector<tma::Dimension> dimensions = plan.dimensions;
  if (moves_four_rows(request.transfer)) {  // With the list of rows 0, 1, 2, ...
    EXPECT_EQ(dimensions.size(), 2);
    EXPECT_EQ(dimensions[1].box, 1);
    dimensions[1].box = 4;
  }
  EXPECT_EQ(copy.smem_offset % 128, 0);
  const int64_t nibbles = nibbles_of(request.internal_type);
  EXPECT_EQ(copy.coordinates[0] * nibbles % 32, 0);
  int64_t elements = 1;
  for (const tma::Dimension& dimension : dimensions) {
    EXPECT_TRUE(dimension.box >= 1 && dimension.box <= 256);
    elements *= dimension.box;
  }
  const int64_t start = request.internal_type == kE2m1Padded ? copy.smem_offset : 2 * copy.smem_offset;
  for (int64_t element = 0; element < elements; ++element) {
    int64_t rest = element;
    int64_t source = 0;
    bool inside = true;
    for (size_t d = 0; d < dimensions.size(); ++d) {
      const int64_t coordinate = copy.coordinates[d] + rest % dimensions[d].box;
      rest /= dimensions[d].box;
      inside = inside && coordinate < dimensions[d].extent;
      source += coordinate * (d == 0 ? nibbles : 2 * dimensions[d].stride_bytes);
    }
    for (int64_t nibble = 0; nibble < nibbles; ++nibble) {
      const int64_t place = landing(request, start + element * nibbles + nibble);
      if (!is_store(request.transfer)) {
        set_nibble(stage, place, inside ? nibble_at(tensor, source + nibble) : 0);
      } else if (inside) {
        set_nibble(tensor, source + nibble, nibble_at(stage, place));
      }
    }
  }
  return elements * nibbles / 2;
}

}  // namespace

std::vector<TmaCase> hopper_cases() {
  const tma::Layout plain_rows{.rows = {{32, 64}}, .cols = {{64, 1}}};
  const tma::Layout padded_rows{.rows = {{8, 128}}, .cols = {{64, 1}}};
  const tma::Layout atoms_along_k{.rows = {{8, 64}, {4, 1024}}, .cols = {{64, 1}, {2, 512}}};
  const tma::Layout k_tiles_first{.rows = {{32, 16}, {4, 4}, {2, 1024}}, .cols = {{4, 1}, {2, 512}}};
  return {
      {"load", {90, kA, {kBf16, 100, 200}, {64, 64, 64}}},
      {"load_two_strips", {90, kB, {kF16, 70, 200}, {64, 48, 128}}},
      {"load_in_a_cluster", {90, kA, {kE4m3, 100, 144}, {32, 32, 128}, {2, 2}, 1, Transfer::kLoad}},
      {"load_tall_tile", {90, kA, {kE5m2, 300, 128}, {264, 8, 128}}},
      {"load_without_swizzle", {90, kA, {kF32, 20, 24}, {16, 16, 12}}},
      {"load_plain_rows",
       {.sm = 90,
        .operand = kA,
        .tensor = {kU8, 40, 80},
        .tile = {32, 32, 64},
        .layout = plain_rows,
        .swizzle = Swizzle::kNone}},
      {"load_padded_rows",
       {.sm = 90,
        .operand = kA,
        .tensor = {kU8, 12, 80},
        .tile = {8, 8, 64},
        .layout = padded_rows,
        .swizzle = Swizzle::kNone}},
      {"load_atoms_along_k",
       {.sm = 90,
        .operand = kA,
        .tensor = {kBf16, 40, 136},
        .tile = {32, 32, 128},
        .layout = atoms_along_k,
        .swizzle = Swizzle::k128B}},
      {"multicast_a_2x4", {90, kA, {kE4m3, 300, 144}, {128, 128, 128}, {2, 4}}},
      {"multicast_b_2x4", {90, kB, {kE4m3, 300, 144}, {128, 128, 128}, {2, 4}}},
      {"multicast_a_4x2", {90, kA, {kBf16, 200, 136}, {64, 64, 128}, {4, 2}}},
      {"multicast_b_4x2", {90, kB, {kBf16, 200, 136}, {64, 96, 128}, {4, 2}}},
      {"multicast_to_itself", {90, kA, {kF16, 100, 64}, {64, 64, 64}, {2, 1}}},
      {"multicast_fp4_swizzle_64", {90, kB, {kE2m1, 100, 160}, {64, 64, 128}, {2, 1}}},
      {"multicast_fp4_swizzle_32", {90, kA, {kE2m1, 100, 160}, {64, 64, 64}, {1, 2}}},
      {"multicast_as_words",
       {.sm = 90,
        .operand = kA,
        .tensor = {kE4m3, 100, 272},
        .tile = {64, 64, 256},
        .cluster = {1, 2},
        .internal_type = kU32,
        .l2_promotion_bytes = 128}},
      {"multicast_as_bytes",
       {.sm = 90,
        .operand = kB,
        .tensor = {kF32, 50, 72},
        .tile = {32, 32, 64},
        .cluster = {2, 2},
        .internal_type = kU8,
        .l2_promotion_bytes = 256}},
      {"multicast_column_major", {90, kA, {kBf16, 200, 70, 0, true}, {128, 64, 32}, {1, 2}}},
      {"multicast_batches", {90, kB, {kE4m3, 50, 144, 3, false, 160, 8192}, {64, 32, 128}, {2, 1}}},
      {"multicast_batches_between_rows", {90, kA, {kF16, 40, 64, 2, false, 256, 128}, {32, 32, 64}, {1, 2}}},
      {"multicast_half_a_scale_tile", {90, kSfa, {kUe8m0, 200, 288}, {128, 128, 128}, {1, 2}}},
      {"multicast_scale_tiles_4_ways", {90, kSfa, {kUe4m3, 200, 288, 2}, {128, 128, 128}, {2, 4}}},
      {"multicast_two_rows_of_scale_tiles", {90, kSfb, {kUe4m3, 600, 320}, {128, 256, 256}, {2, 1}}},
      {"multicast_scales_of_192_rows", {90, kSfb, {kUe8m0, 600, 256}, {128, 192, 128}, {4, 2}}},
      {"multicast_scales_k_tiles_first",
       {.sm = 90,
        .operand = kSfb,
        .tensor = {kUe8m0, 300, 384},
        .tile = {128, 256, 256},
        .cluster = {2, 1},
        .layout = k_tiles_first}},
      {"store", {90, kC, {kBf16, 100, 200}, {64, 128, 64}}},
      {"store_in_a_cluster", {90, kC, {kF32, 70, 52, 2, false, 256}, {32, 32, 64}, {2, 2}}},
      {"store_column_major", {90, kC, {kF16, 72, 50, 0, true}, {32, 32, 64}}},
      {"store_scales", {90, kSfa, {kUe4m3, 200, 192}, {128, 128, 128}, {}, 1, Transfer::kStore}},
  };
}

std::vector<TmaJob> jobs_of(const tma::Plan& plan) {
  const Request& request = plan.request;
  const auto [along_m, along_n] = request.cluster;
  const int64_t tiles_m = along_m / request.ctas_per_mma;
  const bool is_c = request.operand == kC;
  std::vector<TmaJob> jobs;
  for (int64_t batch = 0; batch < std::max<int64_t>(request.tensor.batches, 1); ++batch) {
    for (int64_t row = 0; row * tile_rows(request) < request.tensor.rows;
         row += follows_n(request) ? along_n : tiles_m) {
      for (int64_t col = 0; col * tile_cols(request) < request.tensor.cols; col += is_c ? along_n : 1) {
        for (int rank = 0; rank < along_m * along_n; ++rank) {
          const int64_t m = rank % along_m / request.ctas_per_mma;
          const int64_t n = rank / along_m;
          jobs.push_back({rank, row + (follows_n(request) ? n : m), col + (is_c ? n : 0), batch});
        }
      }
    }
  }
  return jobs;
}

Bytes random_tensor(const Request& request) {
  Bytes bytes(Matrix(request).bytes);
  std::mt19937 random(bytes.size());
  std::ranges::generate(bytes, [&] { return static_cast<uint8_t>(random()); });
  return bytes;
}

Bytes expected_stage(const tma::Plan& plan, const Bytes& tensor, const TmaJob& job) {
  const Request& request = plan.request;
  const Matrix matrix(request);
  const int64_t half = request.operand == kSfb ? 0 : job.rank % request.ctas_per_mma;
  int64_t first_row = job.tile_row * tile_rows(request) + half * tile_rows(request) / 2;
  int64_t first_col = job.tile_col * tile_cols(request) / matrix.block;
  const std::vector<int64_t> rows = offsets_of(request.layout.rows);
  const std::vector<int64_t> cols = offsets_of(request.layout.cols);
  const int64_t rows_end = first_row + tile_rows(request) / (request.operand == kSfb ? 1 : request.ctas_per_mma);
  const int64_t cols_end = ceil_div((job.tile_col + 1) * tile_cols(request), matrix.block);
  if (matrix.scales) {
    first_row -= first_row % 128;
    first_col -= first_col % 4;
  }
  EXPECT_GE(first_row + std::ssize(rows), rows_end);
  EXPECT_GE(first_col + std::ssize(cols), cols_end);

  const int64_t nibbles = nibbles_of(request.tensor.type);
  Bytes stage(plan.smem_bytes, kUntouched);
  for (int64_t row = 0; row < std::ssize(rows); ++row) {
    for (int64_t col = 0; col < std::ssize(cols); ++col) {
      const bool inside = first_row + row < matrix.tensor.rows && first_col + col < matrix.tensor.cols;
      const int64_t source = matrix.first_nibble(first_row + row, first_col + col, job.batch);
      for (int64_t nibble = 0; nibble < nibbles; ++nibble) {
        set_nibble(stage, landing(request, (rows[row] + cols[col]) * nibbles + nibble),
                   inside ? nibble_at(tensor, source + nibble) : 0);
      }
    }
  }
  return stage;
}

Bytes without_gaps(const Request& request, const Bytes& tensor) {
  const Matrix matrix(request);
  Bytes kept(tensor.size(), kUntouched);
  for (int64_t batch = 0; batch < matrix.tensor.batches; ++batch) {
    for (int64_t element = 0; element < matrix.tensor.rows * matrix.tensor.cols; ++element) {
      const int64_t first = matrix.first_nibble(element / matrix.tensor.cols, element % matrix.tensor.cols, batch);
      for (int64_t index = first; index < first + nibbles_of(request.tensor.type); ++index) {
        set_nibble(kept, index, nibble_at(tensor, index));
      }
    }
  }
  return kept;
}

int64_t obey_copies(const tma::Plan& plan, const TmaJob& job, Bytes& tensor, Bytes& stage) {
  int64_t bytes = 0;
  for (int64_t index = 0; index < std::ssize(plan.copies); ++index) {
    bytes += obey_copy(plan, plan.copy(job.rank, index, job.tile_row, job.tile_col, job.batch), tensor, stage);
  }
  return bytes;
}

}  // namespace blockscale::test
