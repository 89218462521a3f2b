target_sources(blockscale_core PRIVATE buffer.cpp device.cpp
  tma/box.cpp tma/cluster.cpp tma/dimensions.cpp tma/encode.cpp tma/layout.cpp tma/plan.cpp tma/request.cpp)
if(BLOCKSCALE_HAS_CUDA)
  target_sources(blockscale_core PRIVATE cuda.cpp tma/driver.cpp)
else()
  target_sources(blockscale_core PRIVATE no_cuda.cpp)
endif()
