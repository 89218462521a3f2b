cmake_minimum_required(VERSION 3.25)
project(blockscale VERSION 0.1.0 LANGUAGES C CXX)

option(BLOCKSCALE_TESTS "Build the tests" OFF)
option(BLOCKSCALE_BOUNDED_WAITS "Make a GPU wait that never ends trap, for tests" OFF)
option(BLOCKSCALE_SYSTEM_DEPS "Find the header libraries on this system, and download nothing" OFF)
option(BLOCKSCALE_WERROR "Treat warnings as errors" OFF)
set(BLOCKSCALE_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, or AUTO (if there is an nvcc)")
set(BLOCKSCALE_TARGETS "80;90a;100f;110f;120f" CACHE STRING "The GPU targets to build")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

include(GNUInstallDirs)
include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/Kernels.cmake)

# Everything below the front ends. The shared library, the command and the tests each link it statically.
add_library(blockscale_core STATIC)
target_link_libraries(blockscale_core PUBLIC blockscale_options blockscale_headers OpenMP::OpenMP_CXX)
if(BLOCKSCALE_HAS_CUDA)
  target_link_libraries(blockscale_core PUBLIC CUDA::cudart_static)
endif()

add_subdirectory(src)
include(cmake/Install.cmake)

if(BLOCKSCALE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
