// Both operands block-scaled: B is laid out in slabs for this call alone, and A is staged as FP32, a batch at a time.
#include <cstring>

#include "kernels/cpu/pipeline.h"
#include "kernels/matmul_call.h"

namespace blockscale::cpu {
namespace {

constexpr int64_t kChunkBytes = kChunk * sizeof(float);
constexpr int64_t kBatchBytes = 16 << 20;

struct MatmulWorkspace {
  GroupLayout layout;
  int64_t batch_rows;
  std::byte* slabs;
  Run* runs;
  Staged a;
  int64_t bytes;
};

// K is padded with zeros to whole blocks, and to at least one.
MatmulWorkspace carve(Format format, int64_t m, int64_t n, int64_t k, std::byte* workspace) {
  const GroupLayout layout{{format, DType::kF32, n, round_up(std::max<int64_t>(k, 1), block_size(format))}};
  const int64_t run_bytes = kMaxRunRows * Staged{nullptr, layout.shape.k, kChunkBytes}.row_bytes();
  const int64_t rows = std::min(m, ceil_div(kBatchBytes, run_bytes) * kMaxRunRows);
  Carver carver(workspace);
  return {layout,
          rows,
          carver.take<std::byte>(layout.bytes()),
          carver.take<Run>(max_runs(rows, 1)),
          carver.take_staged(rows, layout.shape.k, kChunkBytes),
          carver.bytes()};
}

template <Format kFormat>
void pack_slab(const InputMatrix& b, const GroupLayout& layout, int64_t slab, std::byte* slabs) {
  constexpr int64_t kBlock = block_size(kFormat);
  const int64_t first = slab * kSlabRows;
  const int64_t width = layout.slab_width(slab);
  for (int64_t block = 0; block < layout.blocks(); ++block) {
    std::byte* const to = slabs + layout.block_offset(slab, block);
    const int64_t units = std::min(kBlock, b.length() - block * kBlock) / unit_codes(kFormat);
    if (units < block_units(kFormat)) std::memset(to, 0, block_bytes(kFormat, width));
    for (int64_t row = 0; row < width && units > 0; ++row) to[row] = std::byte{b.scale(first + row, block)};
    for (int64_t unit = 0; unit < units; ++unit) {
      const int64_t at = block * kBlock + unit * unit_codes(kFormat);
      if (b.columnwise) {
        std::memcpy(to + unit_offset(kFormat, width, unit, 0), b.codes_at(at, first), width);
        continue;
      }
      const uint8_t* from = b.codes_at(first, at);
      for (int64_t row = 0, stride = b.codes_stride_bytes; row < width; ++row) {
        std::memcpy(to + unit_offset(kFormat, width, unit, row), from + row * stride, unit_bytes(kFormat));
      }
    }
  }
}

// Elements times block scales, from `first` on, and zeros past the line's end.
template <Format kFormat>
std::array<float, kChunk> decode_chunk(const InputMatrix& a, int64_t line, int64_t first) {
  constexpr int64_t kBlock = block_size(kFormat);
  const int64_t count = std::min(kChunk, a.length() - first);
  std::array<uint8_t, kChunk> codes{};
  if (a.columnwise) {
    for (int64_t i = 0; i < count; ++i) codes[i] = a.codes[(first + i) * a.codes_stride_bytes + line];
  } else {
    for (int64_t i = 0; i < count; ++i) codes[i] = code_at(a.codes_at(line, 0), first + i, kFormat);
  }
  std::array<float, kChunk> values{};
  for (int64_t at = 0; at < count; at += kBlock) {
    const float scale = decode_scale(a.scale(line, (first + at) / kBlock), kFormat);
    for (int64_t i = 0; i < kBlock; ++i) values[at + i] = decode(codes[at + i], element_of(kFormat)) * scale;
  }
  return values;
}

void stage_batch(const InputMatrix& a, int64_t first_row, std::span<const Run> runs, const Staged& staged) {
  const auto decode_one = with_format(a.format, [](auto format) { return &decode_chunk<format()>; });
  for_each_part(std::ssize(runs), staged.chunks(), staged.chunks(), [&](int64_t index, int64_t chunk) {
    const Run& run = runs[index];
    for (int64_t row = 0; row < run.rows; ++row) {
      const auto values = decode_one(a, first_row + run.first_row + row, chunk * kChunk);
      std::memcpy(staged.at(run, chunk, row), values.data(), kChunkBytes);
    }
  });
}

void finish_row(const Routines& routines, const MatmulOperands& product, DType dtype, int64_t row, int64_t col,
                std::span<const float> sums) {
  std::array<float, kSlabRows> values;
  std::ranges::copy(sums, values.begin());
  const int64_t count = std::ssize(sums);
  for (int64_t i = 0; i < count && product.beta != 0; ++i) {
    values[i] += product.beta * load_float(product.c, dtype, row * product.c_stride + col + i);
  }
  for (int64_t i = 0; i < count && product.bias != nullptr; ++i) values[i] += product.bias[col + i];
  routines.store(values.data(), count, product.output, dtype, row * product.output_stride + col);
}

// It stages no more than `most_rows` at a time.
void multiply(const Routines& routines, const MatmulOperands& product, DType dtype, int64_t most_rows,
              std::byte* memory) {
  const MatmulWorkspace workspace =
      carve(product.b.format, std::min(product.m(), most_rows), product.n(), product.k(), memory);
  const GroupLayout& layout = workspace.layout;
  const auto pack_one = with_format(product.b.format, [](auto format) { return &pack_slab<format()>; });
  parallel_for(layout.slabs(), [&](int64_t slab, int) { pack_one(product.b, layout, slab, workspace.slabs); });
  const IeeeScope ieee;
  const Multipliers multipliers{product.factor(), product.factor()};
  std::memcpy(workspace.slabs + layout.multipliers_offset(), &multipliers, sizeof(multipliers));

  for (int64_t first = 0; first < product.m(); first += workspace.batch_rows) {
    const int64_t rows = std::min(workspace.batch_rows, product.m() - first);
    const std::span<const Run> runs(workspace.runs, append_runs(workspace.runs, 0, 0, rows));
    stage_batch(product.a, first, runs, workspace.a);
    multiply_runs(routines, layout, workspace.slabs, runs, workspace.a,
                  [&](const Run& run, int64_t slab, const float* results) {
                    for (int64_t row = 0; row < run.rows; ++row) {
                      finish_row(routines, product, dtype, first + run.first_row + row, slab * kSlabRows,
                                 {results + row * kSlabRows, static_cast<size_t>(layout.slab_width(slab))});
                    }
                  });
  }
}

// Its scales are linear. A column-wise matrix is cut between blocks.
InputMatrix some_rows(InputMatrix matrix, int64_t first, int64_t count) {
  matrix.codes = matrix.row_codes(first);
  matrix.scales += (matrix.columnwise ? first / kSummedGroupStep : first) * matrix.scales_stride_bytes;
  matrix.rows = count;
  return matrix;
}

void multiply_groups(const Routines& routines, const MatmulOperands& whole, DType dtype, int64_t most_rows,
                     std::byte* memory) {
  const bool cuts_rows = whole.split() == Split::kRows;
  const int64_t element_bytes = dtype_bytes(dtype);
  auto* const output = static_cast<std::byte*>(whole.output);
  int64_t first = 0;
  for (int64_t group = 0; group < whole.groups; ++group) {
    const int64_t size = round_up(std::max<int64_t>(whole.group_sizes[group], 0), cuts_rows ? 1 : kSummedGroupStep);
    const int64_t rows = std::min(size, whole.a.rows - first);
    const int64_t output_row = cuts_rows ? first : group * whole.m();
    MatmulOperands part = whole;
    part.groups = 0;
    part.a = some_rows(whole.a, first, rows);
    part.b = cuts_rows ? some_rows(whole.b, group * whole.b_rows(), whole.b_rows()) : some_rows(whole.b, first, rows);
    part.output = output + output_row * whole.output_stride * element_bytes;
    if (whole.beta != 0) part.c = static_cast<const std::byte*>(whole.c) + output_row * whole.c_stride * element_bytes;
    if (whole.bias != nullptr) part.bias += group * whole.n();
    if (part.m() != 0) multiply(routines, part, dtype, most_rows, memory);
    first += rows;
  }
  for (int64_t row = first; cuts_rows && row < whole.m(); ++row)
    std::memset(output + row * whole.output_stride * element_bytes, 0, whole.n() * element_bytes);
}

}  // namespace

int64_t matmul_workspace_bytes(const Problem& problem) {
  return carve(problem.format, problem.m, problem.n, problem.k, nullptr).bytes;
}

void run_matmul(const Routines& routines, const Problem& problem, const MatmulCall& call) {
  for (const MatmulOperands& product : call.products) {
    const int64_t most_rows = carve(product.b.format, product.m(), product.n(), product.k(), nullptr).batch_rows;
    (product.groups != 0 ? multiply_groups : multiply)(routines, product, problem.dtype, most_rows, call.workspace);
  }
}

}  // namespace blockscale::cpu
