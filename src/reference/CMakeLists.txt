target_sources(blockscale_core PRIVATE layers.cpp routers.cpp)
