// Reading a checkpoint's block-scaled weights.
#include <algorithm>
#include <cstring>

#include "base/checked.h"
#include "capi/boundary.h"
#include "checkpoint/model/checkpoint.h"

using namespace blockscale;
using namespace blockscale::capi;

struct blockscale_checkpoint {
  explicit blockscale_checkpoint(const char* path) : files(path), names(files.quantized_weight_names()) {
    for (const std::string& name : names) c_names.push_back(name.c_str());
    c_names.push_back(nullptr);
  }

  Checkpoint files;
  std::vector<std::string> names;
  std::vector<const char*> c_names;
};

namespace {

Weight block_scaled_weight(const blockscale_checkpoint* checkpoint, const char* name) {
  const blockscale_checkpoint& opened = required(checkpoint, "checkpoint");
  if (!std::ranges::binary_search(opened.names, std::string_view(&required(name, "name")))) {
    fail(Status::kInvalidArgument, "{}: has no quantized weight '{}'", opened.files.shards().path().string(), name);
  }
  Weight weight = opened.files.weight(name);
  if (!weight.format) fail(Status::kUnsupported, "{} is not block-scaled", where(*weight.elements));
  return weight;
}

void check_window(const Weight& weight, const blockscale_read_args& call, const RowRange& rows,
                  const OutputMatrix& output) {
  if (output.format != weight.format) {
    fail(Status::kInvalidArgument, "output is {}, but '{}' is {}", name_of(output.format), weight.name,
         name_of(*weight.format));
  }
  check_range(call.index, 0, weight.count() - 1, "index");
  check_range(rows.first, 0, weight.rows, "first_row");
  check_range(rows.step, 1, std::max<int64_t>(weight.rows, 1), "row_step");
  if (rows.count > 0)
    check_range(rows.first + (rows.count - 1) * rows.step, 0, weight.rows - 1, "the last row to read");
  check_range(call.first_col, 0, weight.cols, "first_col");
  check_range(call.first_col + output.cols, 0, weight.cols, "the end of the columns to read");
  if (call.first_col != 0) check_blocked_length(call.first_col, output.format, "first_col");
}

}  // namespace

blockscale_status blockscale_checkpoint_open(const char* path, blockscale_checkpoint** checkpoint) {
  return create(checkpoint, "checkpoint", [&] { return &required(path, "path"); });
}

void blockscale_checkpoint_close(blockscale_checkpoint* checkpoint) { delete checkpoint; }

blockscale_status blockscale_checkpoint_names(const blockscale_checkpoint* checkpoint, const char* const** names) {
  return guard([&] { required(names, "names") = required(checkpoint, "checkpoint").c_names.data(); });
}

blockscale_status blockscale_checkpoint_describe(const blockscale_checkpoint* checkpoint, const char* name,
                                                 blockscale_stored_weight* weight) {
  return guard([&] {
    const size_t size = read_sized(weight, "weight").size;
    const Weight found = block_scaled_weight(checkpoint, name);
    const blockscale_stored_weight stored{
        .size = size,
        .format = static_cast<blockscale_format>(*found.format),
        .global_scale_divides = has_global_scale(*found.format) && found.spelling->global_scale_divides ? 1 : 0,
        .stack = found.stack.empty() ? 0 : found.count(),
        .rows = found.rows,
        .cols = found.cols,
        .codes_tensor = found.elements->name.c_str(),
        .scales_tensor = found.scales->name.c_str(),
        .global_scale_tensor = found.global_scale != nullptr ? found.global_scale->name.c_str() : nullptr,
        // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): each name is a literal.
        .dialect = name_of(checkpoint->files.dialect_of(found)).data(),
        .tile_rows = found.tile ? found.tile->rows : 1,
        .tile_cols = found.tile ? found.tile->cols : block_size(*found.format)};
    std::memcpy(weight, &stored, std::min(size, sizeof stored));
  });
}

blockscale_status blockscale_checkpoint_read(const blockscale_checkpoint* checkpoint,
                                             const blockscale_read_args* args) {
  return guard([&] {
    const blockscale_read_args call = read_sized(args, "args");
    const Weight weight = block_scaled_weight(checkpoint, call.name);
    const LinearOutput output = output_of(read_sized(call.output, "output"));
    const OutputMatrix& shape = output.matrix();
    const RowRange rows{call.first_row, call.row_step != 0 ? call.row_step : 1, shape.rows};
    check_window(weight, call, rows, shape);

    std::vector<std::vector<uint8_t>> storage;
    const ScaledMatrix source = weight.read(call.index, rows, storage);
    for (int64_t row = 0; row < shape.rows; ++row) {
      std::copy_n(source.row_codes(row) + code_bytes(shape.format, call.first_col),
                  code_bytes(shape.format, shape.cols), output.codes(row, 0));
      std::copy_n(source.scales_at(row, call.first_col), shape.row_scale_bytes(), output.scales(row, 0));
    }
    shape.global_scale.write(source.global_scale.multiplier());
    MappedFile::release(weight.element_rows(call.index).slice(rows).extent());
    if (weight.scales != weight.elements) MappedFile::release(weight.scales->bytes);
  });
}
