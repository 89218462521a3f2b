// Turns Blackwell's tensor maps into ones that move as many bytes on Hopper. The linker sends tma::encode here.
#include "arch/tma/encode.h"

namespace blockscale::stand_ins {

tma::TensorMap real_encode(const tma::Plan& plan, const Device& device,
                           const void* address) asm("__real__ZN10blockscale3tma6encodeERKNS0_4PlanERKNS_6DeviceEPKv");
tma::TensorMap encode(const tma::Plan& plan, const Device& device,
                      const void* address) asm("__wrap__ZN10blockscale3tma6encodeERKNS0_4PlanERKNS_6DeviceEPKv");

tma::TensorMap encode(const tma::Plan& plan, const Device& device, const void* address) {
  tma::Plan for_hopper = plan;
  Device hopper = device;
  for_hopper.arch = hopper.arch = &kSm90;
  if (moves_four_rows(plan.request.transfer)) for_hopper.dimensions[1].box = 4;
  if (plan.request.internal_type == tma::Type::kE2m1Padded) {
    for_hopper.request.internal_type = tma::Type::kU8;
    for_hopper.request.swizzle = tma::Swizzle::k64B;
    for_hopper.dimensions[0].extent /= 2;
    for_hopper.dimensions[0].box /= 2;
  }
  return real_encode(for_hopper, hopper, address);
}

}  // namespace blockscale::stand_ins
