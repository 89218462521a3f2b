target_sources(blockscale_core PRIVATE buffer.cpp device.cpp targets.cpp
  tma/box.cpp tma/cluster.cpp tma/dimensions.cpp tma/encode.cpp tma/layout.cpp tma/plan.cpp tma/request.cpp)
if(BLOCKSCALE_HAS_CUDA)
  target_sources(blockscale_core PRIVATE cuda.cpp tma/driver.cpp)
  blockscale_cuda_source(cluster_limit.cu TARGETS ${BLOCKSCALE_TARGETS})
  list(JOIN BLOCKSCALE_TARGETS " " targets)
else()
  target_sources(blockscale_core PRIVATE no_cuda.cpp)
  set(targets "")
endif()
set_source_files_properties(targets.cpp TARGET_DIRECTORY blockscale_core PROPERTIES
  COMPILE_DEFINITIONS BLOCKSCALE_TARGETS="${targets}")
