#include "arch/tma/driver.h"

#include "arch/driver_function.h"

namespace blockscale::cuda {

void encode_tiled(const TiledMap& fields, void* map) {
  static auto* const encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  constexpr std::array<uint32_t, 5> kEveryElement{1, 1, 1, 1, 1};
  const auto attempt = [&] {
    return encode(static_cast<CUtensorMap*>(map), static_cast<CUtensorMapDataType>(fields.data_type), fields.rank,
                  const_cast<void*>(fields.address), fields.extents.data(), fields.strides_bytes.data() + 1,
                  fields.box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
                  static_cast<CUtensorMapSwizzle>(fields.swizzle),
                  static_cast<CUtensorMapL2promotion>(fields.l2_promotion),
                  static_cast<CUtensorMapFloatOOBfill>(fields.fill_nan));
  };
  CUresult code = attempt();
  if (code == CUDA_ERROR_INVALID_CONTEXT) {  // This thread has not used the GPU yet.
    int ordinal = 0;
    check(cudaGetDevice(&ordinal), "asking for the current GPU");
    check(cudaSetDevice(ordinal), "making a GPU current");
    code = attempt();
  }
  if (code == CUDA_SUCCESS) return;
  const char* name = nullptr;
  driver_function<decltype(cuGetErrorName)>("cuGetErrorName")(code, &name);
  fail(Status::kCuda, "encoding a tensor map failed: {}", name != nullptr ? name : std::to_string(code));
}

}  // namespace blockscale::cuda
