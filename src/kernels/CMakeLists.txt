# Every kernel file, with its targets. Between equal estimates the earlier line wins.
set(portable 80 90a 100f 110f 120f ptx)

set(waits "")
if(BLOCKSCALE_BOUNDED_WAITS)
  set(waits -DBLOCKSCALE_BOUNDED_WAITS)
endif()

# Layouts of packed weights
blockscale_packing(cuda/weights/band_packing.cu TARGETS ${portable})
blockscale_packing(cuda/weights/float_scale_packing.cu TARGETS ${portable})
blockscale_packing(cuda/weights/rounded_packing.cu TARGETS ${portable})
blockscale_packing(sm90/fp8_packing.cu TARGETS 90a)
blockscale_packing(blackwell/tile_packing.cu TARGETS 100f 110f 120f)

# Blackwell
blockscale_cuda_source(blackwell/restage.cu TARGETS 100f 110f 120f)
if(built)
  target_sources(blockscale_core PRIVATE blackwell/matmul.cpp blackwell/planner.cpp)
endif()
foreach(name decoded scaled matmul)
  blockscale_kernels(sm100/${name}.cu TARGETS 100f 110f OPTIONS ${waits})
  blockscale_kernels(sm120/${name}.cu TARGETS 120f OPTIONS ${waits})
endforeach()
blockscale_cuda_source(sm100/probes.cu TARGETS 100f 110f OPTIONS ${waits})
blockscale_cuda_source(sm120/probes.cu TARGETS 120f)
blockscale_kernels(blackwell/few_tokens.cu TARGETS 100f 110f 120f OPTIONS ${waits})
blockscale_kernels(blackwell/transposed.cu TARGETS 100f 110f 120f)

# Hopper
target_sources(blockscale_core PRIVATE cuda/common/tensor_maps.cpp sm90/planner.cpp sm90/gemm_planner.cpp)
blockscale_cuda_source(cuda/matmul/fold.cu TARGETS 90a)
foreach(name mxfp4 nvfp4 mxfp8 mxfp8_e5m2 float_scales mxfp4_fp8 nvfp4_fp8)
  blockscale_kernels(sm90/gemm_${name}.cu TARGETS 90a OPTIONS ${waits})
  blockscale_kernels(sm90/${name}.cu TARGETS 90a OPTIONS ${waits})
endforeach()
foreach(name few_tokens matmul transposed transposed_fp8)
  blockscale_kernels(sm90/${name}.cu TARGETS 90a OPTIONS ${waits})
endforeach()

# Any GPU
if(BLOCKSCALE_HAS_CUDA)
  target_sources(blockscale_core PRIVATE cuda/moe/pipeline.cpp cuda/backward/pipeline.cpp cuda/matmul/tiling.cpp
                                         cuda/common/launch.cpp sm80/planner.cpp)
endif()
blockscale_cuda_source(cuda/moe/sort.cu TARGETS ${portable})
blockscale_cuda_source(cuda/moe/combine.cu TARGETS ${portable})
blockscale_cuda_source(cuda/moe/patch.cu TARGETS ${portable})
blockscale_cuda_source(cuda/matmul/expand.cu TARGETS ${portable})
blockscale_cuda_source(cuda/moe/quantize_rows.cu TARGETS ${portable} OPTIONS --fmad=false)
blockscale_kernels(sm80/matmul.cu TARGETS ${portable})
blockscale_cuda_source(cuda/moe/partial_sums.cu TARGETS ${portable})
foreach(name mxfp4 nvfp4 mxfp8 mxfp8_e5m2 float_scales nvfp4_int8)
  blockscale_kernels(sm80/${name}.cu TARGETS ${portable})
endforeach()
blockscale_kernels(sm80/few_tokens.cu TARGETS ${portable})
blockscale_cuda_source(cuda/backward/slots.cu TARGETS ${portable})
blockscale_kernels(cuda/backward/rows.cu TARGETS ${portable})
blockscale_kernels(sm80/transposed.cu TARGETS ${portable})

# Quantizers and routers
blockscale_kernels(cuda/quantize/quantize.cu TARGETS ${portable} OPTIONS --fmad=false)
blockscale_kernels(cuda/quantize/dequantize.cu TARGETS ${portable})
blockscale_kernels(cuda/moe/route.cu TARGETS ${portable})
blockscale_kernels(cpu/quantize.cpp TARGETS cpu)
blockscale_kernels(cpu/dequantize.cpp TARGETS cpu)
blockscale_kernels(cpu/route.cpp TARGETS cpu)

# Norms. Their arithmetic follows float32 step by step.
blockscale_cuda_source(cuda/norm/scale_padding.cu TARGETS ${portable})
blockscale_kernels(cuda/norm/norm_bf16.cu TARGETS 90a 100f 110f 120f OPTIONS --fmad=false ${waits})
blockscale_kernels(cuda/norm/norm.cu TARGETS ${portable} OPTIONS --fmad=false)
blockscale_kernels(cuda/norm/plain_norm.cu TARGETS ${portable} OPTIONS --fmad=false)
blockscale_kernels(cuda/norm/norm_backward.cu TARGETS ${portable})
blockscale_kernels(cpu/norm.cpp TARGETS cpu)
blockscale_kernels(cpu/norm_backward.cpp TARGETS cpu)

# The CPU's matrix products
target_sources(blockscale_core PRIVATE cpu/gemm.cpp cpu/layout.cpp cpu/matmul.cpp cpu/moe.cpp)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  blockscale_kernels(cpu/avx512_vnni.cpp TARGETS cpu)
  blockscale_kernels(cpu/avx512_bf16.cpp TARGETS cpu)
  blockscale_kernels(cpu/avx512.cpp TARGETS cpu)
  blockscale_kernels(cpu/avx2.cpp TARGETS cpu)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  blockscale_kernels(cpu/neon_dot.cpp TARGETS cpu)
  blockscale_kernels(cpu/neon.cpp TARGETS cpu)
endif()
blockscale_kernels(cpu/portable.cpp TARGETS cpu)

target_sources(blockscale_core PRIVATE calibration.cpp first_use.cpp ranking.cpp registry.cpp)

# A first-use record holds only for the sources that it tested and timed, and so for all that those kernels compile in.
file(GLOB_RECURSE tested CONFIGURE_DEPENDS blackwell/* sm80/* sm100/* sm120/* cuda/*
     ../arch/*.h ../arch/tma/* ../formats/*)
file(GLOB headers CONFIGURE_DEPENDS *.h ../base/math.h)
blockscale_write_kernel_table(${tested} ${headers})
