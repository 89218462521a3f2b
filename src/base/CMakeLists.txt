target_sources(blockscale_core PRIVATE parallel.cpp)
