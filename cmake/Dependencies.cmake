# The header libraries, as the target blockscale_headers.

add_library(blockscale_headers INTERFACE)

if(BLOCKSCALE_SYSTEM_DEPS)
  # Slower to compile than src/base/fmt_library.cpp, but right for any release.
  target_compile_definitions(blockscale_headers INTERFACE FMT_HEADER_ONLY)
  foreach(header fmt/format.h rapidjson/reader.h CLI/CLI.hpp indicators/progress_bar.hpp)
    string(MAKE_C_IDENTIFIER "BLOCKSCALE_${header}_DIR" folder)
    find_path(${folder} ${header} REQUIRED)
    target_include_directories(blockscale_headers SYSTEM INTERFACE ${${folder}})
  endforeach()
else()
  set(BLOCKSCALE_DEPS_DIR ${PROJECT_BINARY_DIR}/deps CACHE PATH "Where the header libraries are installed")
  find_package(Python3 REQUIRED COMPONENTS Interpreter)
  execute_process(COMMAND ${Python3_EXECUTABLE} ${PROJECT_SOURCE_DIR}/tools/deps.py ${BLOCKSCALE_DEPS_DIR}
                  RESULT_VARIABLE failed)
  if(failed)
    message(FATAL_ERROR "Could not install fmt, RapidJSON, CLI11 and indicators. "
                        "To build offline, install them yourself and pass -DBLOCKSCALE_SYSTEM_DEPS=ON.")
  endif()
  # Headers only: the prefix's lib/ holds another libstdc++.
  target_include_directories(blockscale_headers SYSTEM INTERFACE ${BLOCKSCALE_DEPS_DIR}/include)
endif()
