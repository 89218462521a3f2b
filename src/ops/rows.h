// The steps around grouped products. blockscale/rows.h documents the arguments.
#pragma once

#include "arch/device.h"
#include "formats/dtype.h"
#include "kernels/rows_call.h"

namespace blockscale {

struct RowsShape {
  DType dtype = DType::kBf16;
  int64_t rows = 0;
  int64_t width = 0;
};

// In each call a stride of 0 means contiguous.
void gather_rows(const Device& device, const RowsShape& shape, RowsCall call);
void combine_rows(const Device& device, const RowsShape& shape, RowsCall call);
// `activation` takes the place of the call's own.
void activate(const Device& device, const RowsShape& shape, const ExpertActivation& activation, ActivationCall call);

}  // namespace blockscale
