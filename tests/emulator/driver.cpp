// The driver's launch, and its encoder of tensor maps, for bytes and padded FP4 in up to three dimensions.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>
#include <string_view>

#include "models/tensor_map.h"

namespace {

// NOLINTNEXTLINE(readability-function-size): the driver's signature.
CUresult encode_tiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* address,
                      const cuuint64_t* extents, const cuuint64_t* strides, const cuuint32_t* box,
                      const cuuint32_t* /*element_strides*/, CUtensorMapInterleave /*interleave*/,
                      CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/,
                      CUtensorMapFloatOOBfill /*fill*/) {
  constexpr int kPaddedFp4 = 14;
  const bool padded = static_cast<int>(type) == kPaddedFp4;
  if ((type != CU_TENSOR_MAP_DATA_TYPE_UINT8 && !padded) || rank > 3) return CUDA_ERROR_NOT_SUPPORTED;
  blockscale::models::MapFields fields{.address = static_cast<const uint8_t*>(address),
                                       .extents = {1, 1, 1},
                                       .box = {1, 1, 1},
                                       .rank = rank,
                                       .swizzle_bytes = 16U << swizzle,
                                       .padded = padded};
  const uint64_t alignment = padded ? 32 : 16;
  bool valid = reinterpret_cast<uintptr_t>(address) % alignment == 0 && box[0] % 16 == 0 &&
               (swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || box[0] == fields.swizzle_bytes) &&
               (!padded || (extents[0] % 128 == 0 && box[0] == 128));
  for (uint32_t axis = 0; axis < rank; ++axis) {
    fields.extents[axis] = extents[axis];
    fields.box[axis] = box[axis];
    fields.strides_bytes[axis] = axis > 0 ? strides[axis - 1] : 0;
    valid = valid && extents[axis] - 1 < uint64_t{1} << 32 && box[axis] - 1 < 256 &&
            fields.strides_bytes[axis] % alignment == 0;
  }
  std::memcpy(map, &fields, sizeof(fields));
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// A kernel's handle is its host function.
CUresult launch_kernel(const CUlaunchConfig* config, CUfunction kernel, void** arguments, void** /*extra*/) {
  const cudaLaunchConfig_t same{.gridDim = dim3(config->gridDimX),
                                .blockDim = dim3(config->blockDimX),
                                .dynamicSmemBytes = config->sharedMemBytes,
                                .stream = config->hStream,
                                .attrs = reinterpret_cast<cudaLaunchAttribute*>(config->attrs),
                                .numAttrs = config->numAttrs};
  return static_cast<CUresult>(cudaLaunchKernelExC(&same, kernel, arguments));
}

CUresult function_attribute(int* value, CUfunction_attribute attribute, CUfunction kernel) {
  if (attribute != CU_FUNC_ATTRIBUTE_PTX_VERSION) return CUDA_ERROR_NOT_SUPPORTED;
  cudaFuncAttributes attributes{};
  const cudaError_t code = cudaFuncGetAttributes(&attributes, kernel);
  *value = attributes.ptxVersion;
  return static_cast<CUresult>(code);
}

CUresult context_id(CUcontext /*context*/, unsigned long long* id) { return *id = 1, CUDA_SUCCESS; }

CUresult error_name(CUresult /*code*/, const char** name) { return *name = "a refusal of the emulator", CUDA_SUCCESS; }

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
extern "C" cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                                        unsigned long long /*flags*/,
                                                        cudaDriverEntryPointQueryResult* /*status*/) {
  const std::map<std::string_view, void*> functions{{"cuTensorMapEncodeTiled", reinterpret_cast<void*>(encode_tiled)},
                                                    {"cuLaunchKernelEx", reinterpret_cast<void*>(launch_kernel)},
                                                    {"cuFuncGetAttribute", reinterpret_cast<void*>(function_attribute)},
                                                    {"cuCtxGetId", reinterpret_cast<void*>(context_id)},
                                                    {"cuGetErrorName", reinterpret_cast<void*>(error_name)}};
  *function = functions.at(name);
  return cudaSuccess;
}
