target_sources(blockscale_core PRIVATE cpu_quota.cpp parallel.cpp)
target_sources(blockscale_core PRIVATE atomic_file.cpp mapped_file.cpp)
