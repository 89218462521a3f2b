// Makes an H100 answer as a Blackwell, and encodes the tensor maps for it. The linker sends two functions here.
#include <cstdlib>
#include <cstring>

#include "arch/cuda.h"
#include "arch/tma/encode.h"
#include "base/error.h"
#include "models/tensor_map.h"

namespace blockscale::shadow {

cuda::Properties real_properties(int ordinal) asm("__real__ZN10blockscale4cuda10propertiesEi");
cuda::Properties properties(int ordinal) asm("__wrap__ZN10blockscale4cuda10propertiesEi");
tma::TensorMap real_encode(const tma::Plan& plan, const Device& device,
                           const void* address) asm("__real__ZN10blockscale3tma6encodeERKNS0_4PlanERKNS_6DeviceEPKv");
tma::TensorMap encode(const tma::Plan& plan, const Device& device,
                      const void* address) asm("__wrap__ZN10blockscale3tma6encodeERKNS0_4PlanERKNS_6DeviceEPKv");

cuda::Properties properties(int ordinal) {
  cuda::Properties chip = real_properties(ordinal);
  const char* const played = std::getenv("BLOCKSCALE_SHADOW_SM");
  if (chip.sm != kSm90.sm || played == nullptr)
    fail(Status::kUnsupported, "a shadow build needs sm_90, and BLOCKSCALE_SHADOW_SM");
  chip.sm = std::stoi(played);
  return chip;
}

// A map for a copy that Hopper has is a real one. The others are only the model's fields.
tma::TensorMap encode(const tma::Plan& plan, const Device& device, const void* address) {
  const bool padded = plan.request.internal_type == tma::Type::kE2m1Padded;
  if (!padded && !moves_four_rows(plan.request.transfer)) {
    tma::Plan for_hopper = plan;
    Device hopper = device;
    for_hopper.arch = hopper.arch = &kSm90;
    return real_encode(for_hopper, hopper, address);
  }
  models::MapFields fields{.address = static_cast<const uint8_t*>(address),
                           .extents = {1, 1, 1},
                           .box = {1, 1, 1},
                           .swizzle_bytes = static_cast<uint32_t>(width_bytes(plan.request.swizzle)),
                           .padded = padded};
  for (const tma::Dimension& dimension : plan.dimensions) {
    fields.extents.at(fields.rank) = dimension.extent;
    fields.strides_bytes.at(fields.rank) = dimension.stride_bytes;
    fields.box.at(fields.rank++) = dimension.box;
  }
  tma::TensorMap map;
  std::memcpy(map.words.data(), &fields, sizeof(fields));
  return map;
}

}  // namespace blockscale::shadow
