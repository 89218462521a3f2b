# Times Blackwell's kernels on Hopper. Headers in kernels/ take the place of those that hold Blackwell's own
# instructions. docs/internals/blackwell.md describes it.
if(NOT BLOCKSCALE_HAS_CUDA OR NOT "90a" IN_LIST BLOCKSCALE_TARGETS OR NOT "100f" IN_LIST BLOCKSCALE_TARGETS
   OR NOT "120f" IN_LIST BLOCKSCALE_TARGETS)
  return()
endif()
set(kernels blackwell/restage.cu blackwell/tile_packing.cu)
foreach(name decoded scaled matmul)
  list(APPEND kernels sm100/${name}.cu sm120/${name}.cu)
endforeach()
list(TRANSFORM kernels PREPEND ${PROJECT_SOURCE_DIR}/src/kernels/)

add_executable(blockscale_stand_ins EXCLUDE_FROM_ALL main.cpp spans.cpp tensor_maps.cpp ${kernels})
target_include_directories(blockscale_stand_ins BEFORE PRIVATE . ..)
target_link_libraries(blockscale_stand_ins PRIVATE blockscale_harness)
target_compile_options(blockscale_stand_ins PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a>")
if(BLOCKSCALE_BOUNDED_WAITS)
  target_compile_definitions(blockscale_stand_ins PRIVATE BLOCKSCALE_BOUNDED_WAITS)
endif()
# tma::encode.
target_link_options(blockscale_stand_ins PRIVATE LINKER:--wrap=_ZN10blockscale3tma6encodeERKNS0_4PlanERKNS_6DeviceEPKv)
