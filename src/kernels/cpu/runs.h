// What the GEMM and the MoE layer share: rows of activations cut into runs, and the tasks that threads take.
//
// A task is a run times a few slabs. Each output is summed by one task, in an order that only K decides, so a row's
// bits depend on neither the thread count nor the rest of the batch.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>

#include "base/parallel.h"
#include "formats/ieee_scope.h"
#include "formats/layer.h"
#include "kernels/cpu/layout.h"
#include "kernels/cpu/thread_team.h"

namespace blockscale::cpu {

// Rows are staged in chunks of this many columns. It equals kSlabRows, so a slab's results are one chunk.
inline constexpr int64_t kChunk = kSlabRows;
// Enough to make decoding a small share of the work, and few enough that a run's sums stay in the nearest caches.
inline constexpr int64_t kMaxRunRows = 96;

// Consecutive staged rows that meet the same group's weights.
struct Run {
  int32_t group;
  int32_t first_row;
  int32_t rows;
};

constexpr int64_t max_runs(int64_t rows, int64_t groups) { return rows / kMaxRunRows + std::min(rows, groups); }

// Cuts a group's rows into nearly equal runs at `runs`, and returns their end.
inline Run* append_runs(Run* runs, int64_t group, int64_t first_row, int64_t rows) {
  for (int64_t left = ceil_div(rows, kMaxRunRows); left > 0; --left) {
    const int64_t taken = rows / left;
    *runs++ = {static_cast<int32_t>(group), static_cast<int32_t>(first_row), static_cast<int32_t>(taken)};
    first_row += taken;
    rows -= taken;
  }
  return runs;
}

// A matrix in which each run is [chunk][row]: the order in which a product reads it. staging.h says what a chunk holds.
struct Staged {
  std::byte* data = nullptr;
  int64_t cols = 0;
  int64_t chunk_bytes = 0;

  int64_t chunks() const { return ceil_div(cols, kChunk); }
  int64_t chunk_cols(int64_t chunk) const { return std::min(kChunk, cols - chunk * kChunk); }
  int64_t row_bytes() const { return chunks() * chunk_bytes; }
  std::byte* at(const Run& run, int64_t chunk, int64_t row = 0) const {
    return data + run.first_row * row_bytes() + (chunk * run.rows + row) * chunk_bytes;
  }
};

// Writes results[row][kSlabRows] = input[row] * slab^T * global scale + bias, for the rows of one run.
struct SlabProduct {
  GroupLayout layout;
  const std::byte* group = nullptr;
  int64_t slab = 0;
  const std::byte* input = nullptr;
  int rows = 0;
  float* results = nullptr;
};

// All that is compiled for an instruction set and a format.
struct Routines {
  int64_t chunk_bytes;
  // Makes a chunk of input[first], input[first + 1], ...
  void (*stage)(const void* input, DType dtype, int64_t first, int64_t cols, std::byte* chunk);
  void (*multiply)(const SlabProduct&);
  // Stages the activation of a gate/up slab's results, as `cols` columns from `first_col` on in each row's chunk.
  void (*activate)(const KernelActivation&, const float* results, int64_t rows, int64_t first_col, int64_t cols,
                   std::byte* chunks);
  // Rounds `count` values into output[first], output[first + 1], ...
  void (*store)(const float* values, int64_t count, void* output, DType dtype, int64_t first);
};

using RunResults = std::array<float, kMaxRunRows * kSlabRows>;

// Calls body(item, part) for every pair, on all threads. A task is at most `max_span` consecutive parts of one item.
template <class Body>
void for_each_part(int64_t items, int64_t parts, int64_t max_span, const Body& body) {
  constexpr int64_t kTasksPerThread = 8;
  const int64_t span = std::clamp(items * parts / (kTasksPerThread * thread_count()), int64_t{1}, max_span);
  const int64_t spans = ceil_div(parts, span);
  const auto task = [&](int64_t index, int /*thread*/) {
    const IeeeScope ieee;
    const int64_t first = index % spans * span;
    for (int64_t part = first; part < std::min(parts, first + span); ++part) body(index / spans, part);
  };
  ThreadTeam::for_each(items * spans, std::cref(task));  // A std::function holds a reference without allocating.
}

// A plain matrix of activations. Staged row r comes from its row source_rows[r], or from row r if that is null.
struct Source {
  const void* data = nullptr;
  DType dtype = DType::kBf16;
  int64_t stride = 0;
  const int32_t* source_rows = nullptr;
};

inline void stage(const Routines& routines, const Source& input, std::span<const Run> runs, const Staged& staged) {
  for_each_part(std::ssize(runs), staged.chunks(), staged.chunks(), [&](int64_t index, int64_t chunk) {
    const Run& run = runs[index];
    for (int64_t row = 0; row < run.rows; ++row) {
      const int64_t source =
          input.source_rows == nullptr ? run.first_row + row : input.source_rows[run.first_row + row];
      routines.stage(input.data, input.dtype, source * input.stride + chunk * kChunk, staged.chunk_cols(chunk),
                     staged.at(run, chunk, row));
    }
  });
}

// Multiplies every run by its group, and calls finish(run, slab, results) on the thread that made the results.
template <class Finish>
void multiply_runs(const Routines& routines, const GroupLayout& layout, const std::byte* groups,
                   std::span<const Run> runs, const Staged& input, const Finish& finish) {
  constexpr int64_t kTaskWeightBytes = 512 << 10;  // Long enough a stream to amortise its cold start.
  const int64_t max_span = ceil_div(kTaskWeightBytes, kSlabRows * layout.row_bytes());
  const int64_t group_bytes = layout.bytes();
  for_each_part(std::ssize(runs), layout.slabs(), max_span, [&](int64_t index, int64_t slab) {
    const Run& run = runs[index];
    alignas(64) RunResults results;
    routines.multiply({layout, groups + run.group * group_bytes, slab, input.at(run, 0), run.rows, results.data()});
    finish(run, slab, results.data());
  });
}

// Hands out the arrays of a workspace. Over a null workspace it only adds up their sizes.
class Carver {
 public:
  explicit Carver(std::byte* workspace) : workspace_(workspace) {}

  template <class T>
  T* take(int64_t count) {
    T* const array = workspace_ == nullptr ? nullptr : reinterpret_cast<T*>(workspace_ + bytes_);
    bytes_ += round_up(count * int64_t{sizeof(T)}, 64);
    return array;
  }
  Staged take_staged(int64_t rows, int64_t cols, int64_t chunk_bytes) {
    return {take<std::byte>(rows * Staged{nullptr, cols, chunk_bytes}.row_bytes()), cols, chunk_bytes};
  }
  int64_t bytes() const { return bytes_; }

 private:
  std::byte* workspace_;
  int64_t bytes_ = 0;
};

}  // namespace blockscale::cpu
