target_sources(blockscale_core PRIVATE atomic_file.cpp cpu_quota.cpp mapped_file.cpp parallel.cpp)
if(NOT BLOCKSCALE_SYSTEM_DEPS)
  target_sources(blockscale_core PRIVATE fmt_library.cpp)
endif()
