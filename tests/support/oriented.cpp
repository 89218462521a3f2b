#include "support/oriented.h"

namespace blockscale::test {

HostMatrix::HostMatrix(Format format, bool columnwise, ScaleLayout layout, int64_t rows, int64_t cols)
    : shape{.format = format, .rows = rows, .cols = cols, .scale_layout = layout, .columnwise = columnwise},
      scale_cols(scale_bytes(layout, shape.lines(), shape.blocks())),
      codes(rows * code_bytes(format, cols)),
      scales(scale_cols) {
  if (layout != ScaleLayout::kLinear) return;
  scale_rows = columnwise ? shape.blocks() : rows;
  scale_cols = columnwise ? cols : shape.blocks();
}

DeviceMatrix::DeviceMatrix(const Device& device, HostMatrix matrix, Placement of_codes, Placement of_scales)
    : host(std::move(matrix)),
      codes_(device, host.shape.rows, code_bytes(host.shape.format, host.shape.cols), of_codes),
      scales_(device, host.scale_rows, host.scale_cols, of_scales),
      global_scale_(device, DType::kF32, 1, 1) {
  global_scale_.write(Values{host.global_scale});
}

void DeviceMatrix::upload() const {
  if (host.codes.empty()) return;
  codes_.write(host.codes);
  scales_.write(host.scales);
}

HostMatrix DeviceMatrix::download(std::string_view name) const {
  HostMatrix matrix = host;
  matrix.codes = codes_.read(name);
  matrix.scales = scales_.read(name);
  return matrix;
}

}  // namespace blockscale::test
