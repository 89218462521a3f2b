#include "checkpoint/tools/weight_quantizer.h"

#include <limits>

#include "formats/ieee_scope.h"
#include "formats/scaling.h"
#include "ops/quantize.h"

namespace blockscale {
namespace {

enum Output : uint8_t { kCodes, kScales, kGlobalScale };

// Hands over contiguous, aligned rows: the file's own where they are, else a copy.
void for_each_chunk(const Strided& matrix, const std::function<void(int64_t first_row, const Strided&)>& visit) {
  std::vector<uint8_t> copy;
  const int64_t step = rows_per_chunk(matrix.row_bytes());
  for (int64_t row = 0; row < matrix.rows; row += step) {
    const Strided chunk = matrix.slice({row, 1, std::min(step, matrix.rows - row)});
    MappedFile::prefetch(chunk.extent());
    if (chunk.has_contiguous_rows() && chunk.row_stride_bytes == chunk.row_bytes() &&
        reinterpret_cast<uintptr_t>(chunk.data) % chunk.element_bytes == 0) {
      visit(row, chunk);
    } else {
      copy.resize(chunk.rows * chunk.row_bytes());
      chunk.copy_to(copy.data());
      visit(row, Strided::in_stack(copy.data(), 0, chunk.rows, chunk.cols, chunk.element_bytes));
    }
    MappedFile::release(chunk.extent());
  }
}

// Without their signs, floats are in the same order as their bits.
template <class Bits>
float largest_magnitude(const Strided& chunk, DType dtype) {
  const auto* values = reinterpret_cast<const Bits*>(chunk.data);
  Bits highest = 0;
  for (int64_t i = 0; i < chunk.rows * chunk.cols; ++i) {
    highest = std::max(highest, static_cast<Bits>(values[i] & std::numeric_limits<Bits>::max()));
  }
  return load_float(&highest, dtype, 0);
}

float amax_of(ScaleGroup& group) {
  if (group.amax) return *group.amax;
  float amax = 0;
  for (const PlainMatrix& member : group.members) {
    const DType dtype = member.tensor->float_dtype();
    for_each_chunk(member.values, [&](int64_t /*first_row*/, const Strided& chunk) {
      amax = std::max(amax, dtype == DType::kF32 ? largest_magnitude<int32_t>(chunk, dtype)
                                                 : largest_magnitude<int16_t>(chunk, dtype));
    });
  }
  group.amax = amax;
  return amax;
}

void write_quantized(const PlainMatrix& matrix, const Quantization& how, ScaleGroup& group, const Append& append) {
  const Format format = how.format;
  const DType dtype = matrix.tensor->float_dtype();
  QuantizeArgs args{.output = {.format = format, .cols = matrix.values.cols},
                    .recipe = recipe_for(how.dialect, format, dtype),
                    .dtype = dtype};
  float global_scale = 1;
  if (has_global_scale(format)) {
    const IeeeScope ieee;
    global_scale = nvfp4_global_scale(amax_of(group), args.recipe);
    args.output.global_scale.address = &global_scale;
    append(kGlobalScale, &global_scale, sizeof(global_scale));
  }

  static const Device kCpu = cpu_device();
  const int64_t blocks = args.output.cols / block_size(format);
  std::vector<uint8_t> codes;
  std::vector<uint8_t> scales;
  for_each_chunk(matrix.values, [&](int64_t first_row, const Strided& chunk) {
    codes.resize(chunk.rows * code_bytes(format, args.output.cols));
    scales.resize(chunk.rows * blocks);
    args.output.rows = chunk.rows;
    args.input = chunk.data;
    args.output.codes = codes.data();
    args.output.scales = scales.data();
    quantize(kCpu, args);
    const std::optional<int64_t> bad_row = first_row_with_nan_scale({.format = format,
                                                                     .rows = chunk.rows,
                                                                     .cols = args.output.cols,
                                                                     .scales = scales.data(),
                                                                     .scales_stride_bytes = blocks});
    if (bad_row) {
      fail_tensor(*matrix.tensor, "holds a NaN or an infinity{}",
                  matrix.tensor->shape.size() == 2 ? fmt::format(" in row {}", first_row + *bad_row) : "");
    }
    if (how.search != nullptr) *how.search += search_scales(args);
    append(kCodes, codes.data(), std::ssize(codes));
    append(kScales, scales.data(), std::ssize(scales));
  });
}

void list_quantized(const std::string& name, int64_t rows, int64_t cols, const Quantization& how,
                    const VisitTensor& visit) {
  const Format format = how.format;
  const Spelling& spelling = spelling_for(how.dialect, format);
  const char* fp8 = format == Format::kMxfp8E5m2 ? "F8_E5M2" : "F8_E4M3";
  visit({name + std::string(spelling.codes), is_fp4(format) ? "U8" : fp8, {rows, code_bytes(format, cols)}});
  visit({name + std::string(spelling.scales),
         scale_type_of(format) == ScaleType::kE4m3 ? "F8_E4M3" : "U8",
         {rows, cols / block_size(format)}});
  if (!has_global_scale(format)) return;
  visit({name + std::string(spelling.global_scale), "F32", global_scale_shape(how.dialect)});
}

}  // namespace

Piece quantized_piece(const std::string& name, const PlainMatrix& matrix, const Quantization& how,
                      const std::shared_ptr<ScaleGroup>& group) {
  group->members.push_back(matrix);
  return {[name, rows = matrix.values.rows, cols = matrix.values.cols, how](const VisitTensor& visit) {
            list_quantized(name, rows, cols, how, visit);
          },
          [member = group->members.size() - 1, how, group](const Append& append) {
            write_quantized(group->members[member], how, *group, append);
          }};
}

Piece quantized_stack(const Weight& stack, const Quantization& how) {
  return {[stack, how](const VisitTensor& visit) {
            const Spelling& spelling = spelling_for(how.dialect, how.format);
            const int64_t block = block_size(how.format);
            const int64_t blocks = stack.cols / block;
            visit({stack.name + std::string(spelling.codes),
                   "U8",
                   {stack.count(), stack.rows, blocks, code_bytes(how.format, block)}});
            visit({stack.name + std::string(spelling.scales), "U8", {stack.count(), stack.rows, blocks}});
          },
          [stack, how](const Append& append) {
            ScaleGroup unused;
            for (int64_t expert = 0; expert < stack.count(); ++expert) {
              write_quantized({stack.elements, stack.element_rows(expert)}, how, unused, append);
            }
          }};
}

}  // namespace blockscale
