target_sources(blockscale_core PRIVATE atomic_file.cpp cpu_quota.cpp json.cpp mapped_file.cpp parallel.cpp text.cpp)
if(NOT BLOCKSCALE_SYSTEM_DEPS)
  target_sources(blockscale_core PRIVATE fmt_library.cpp)
endif()
