#include "kernels/cuda/common/tensor_maps.h"

#include "arch/tma/encode.h"

namespace blockscale::cuda {
namespace {

tma::Request request_for(const MappedRows& rows, int lines, int line_bytes, const Device& device) {
  return {.sm = device.arch->sm,
          .operand = tma::Operand::kA,
          .tensor = {.type = rows.spread ? tma::Type::kE2m1Padded : tma::Type::kU8,
                     .rows = rows.rows,
                     .cols = rows.row_bytes * (rows.spread ? 2 : 1),
                     .batches = rows.batches,
                     .stride_bytes = rows.stride_bytes,
                     .batch_stride_bytes = rows.batch_stride_bytes},
          .tile = {lines, lines, line_bytes},
          .l2_promotion_bytes = 128};
}

}  // namespace

tma::TensorMap box_map(const MappedRows& rows, int lines, int line_bytes, const Device& device) {
  return tma::encode(tma::make_plan(request_for(rows, lines, line_bytes, device)), device, rows.data);
}

tma::TensorMap gather_map(const MappedRows& rows, int line_bytes, const Device& device) {
  tma::Request request = request_for(rows, 8, line_bytes, device);
  request.transfer = tma::Transfer::kGather4;
  request.tensor.batches = 0;
  return tma::encode(tma::make_plan(request), device, rows.data);
}

}  // namespace blockscale::cuda
