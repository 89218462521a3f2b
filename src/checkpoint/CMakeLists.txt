target_sources(blockscale_core PRIVATE impostors.cpp json.cpp)
