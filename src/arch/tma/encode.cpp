#include "arch/tma/encode.h"

#include <bit>

#include "arch/cuda.h"
#include "arch/tma/driver.h"
#include "arch/tma/steps.h"

namespace blockscale::tma {

TensorMap encode(const Plan& plan, const Device& device, const void* address) {
  require(address != nullptr && reinterpret_cast<uintptr_t>(address) % plan.address_alignment == 0, "address alignment",
          "the tensor is at {}, but needs a nonzero multiple of {} bytes", address, plan.address_alignment);
  // The map is for the caller's kernel, so it does not matter whether ours run from PTX.
  const Arch* const chip = device.is_cpu() ? nullptr : nearest_arch(device.arch->sm);
  require(chip != nullptr && chip->target == plan.arch->target, "architecture",
          "the plan is for sm_{}, which {} is not", plan.arch->sm, device.name);
  const Request& request = plan.request;
  const auto promotion = static_cast<uint64_t>(request.l2_promotion_bytes);
  cuda::TiledMap fields{.address = address,
                        .data_type = driver_code(request.internal_type),
                        .swizzle = driver_code(request.swizzle),
                        .l2_promotion = static_cast<int>(std::bit_width(promotion / 64)),
                        .fill_nan = request.fill_nan};
  for (const Dimension& dimension : plan.dimensions) {
    fields.extents[fields.rank] = dimension.extent;
    fields.strides_bytes[fields.rank] = dimension.stride_bytes;
    fields.box[fields.rank++] = dimension.box;
  }
  TensorMap map;
  const cuda::DeviceScope scope(device.ordinal);
  cuda::encode_tiled(fields, &map);
  clear_small_tensor_bit(plan, map);
  return map;
}

void clear_small_tensor_bit(const Plan& plan, TensorMap& map) {
  constexpr int64_t kSmallBytes = 128 << 10;
  constexpr int kBit = 85;
  int64_t span_bytes = plan.dimensions[0].extent * bits_of(plan.request.internal_type) / 8;
  for (const Dimension& dimension : plan.dimensions) span_bytes += (dimension.extent - 1) * dimension.stride_bytes;
  if (plan.arch->sm >= 100 && span_bytes < kSmallBytes) map.words[kBit / 64] &= ~(uint64_t{1} << kBit % 64);
}

}  // namespace blockscale::tma
