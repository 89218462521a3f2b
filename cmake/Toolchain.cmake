# Compilers and their options. Sets BLOCKSCALE_HAS_CUDA and defines the target blockscale_options.

include(${CMAKE_CURRENT_LIST_DIR}/Targets.cmake)

find_program(BLOCKSCALE_CCACHE ccache)
if(BLOCKSCALE_CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${BLOCKSCALE_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${BLOCKSCALE_CCACHE})
endif()

if(BLOCKSCALE_WERROR)
  list(PREPEND CMAKE_CUDA_COMPILER_LAUNCHER ${PROJECT_SOURCE_DIR}/tools/no-serial-wgmma.sh)
endif()

set(BLOCKSCALE_HAS_CUDA OFF)
if(BLOCKSCALE_CUDA)
  # CMake would read CUDAARCHS itself, and refuse most spellings.
  if(NOT "$ENV{CUDAARCHS}" STREQUAL "")
    set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}" CACHE STRING "CUDA architectures")
    unset(ENV{CUDAARCHS})
  endif()
  include(CheckLanguage)
  check_language(CUDA)
  if(CMAKE_CUDA_COMPILER)
    if(NOT BLOCKSCALE_CUDA STREQUAL "AUTO")  # Whoever insists on CUDA gets it, with or without a GPU.
      set(BLOCKSCALE_THIS_MACHINE OFF)
    endif()
    blockscale_choose_targets()
  endif()
  if(CMAKE_CUDA_COMPILER AND BLOCKSCALE_TARGETS)
    # CMake 3.25 knows neither family targets nor C++20 for CUDA, so both are passed as plain options.
    set(CMAKE_CUDA_ARCHITECTURES OFF)
    enable_language(CUDA)
    find_package(CUDAToolkit REQUIRED)
    blockscale_keep_known_targets()
    set(BLOCKSCALE_HAS_CUDA ON)
    message(STATUS "blockscale: GPU targets ${BLOCKSCALE_TARGETS}")
  endif()
  if(NOT BLOCKSCALE_HAS_CUDA AND NOT BLOCKSCALE_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "BLOCKSCALE_CUDA is on, but no nvcc was found. "
                        "Put one on PATH, or set CUDACXX.")
  endif()
endif()
if(NOT BLOCKSCALE_HAS_CUDA)
  message(STATUS "blockscale: a CPU-only build")
endif()

find_package(OpenMP REQUIRED COMPONENTS CXX)

set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

add_library(blockscale_options INTERFACE)
target_include_directories(blockscale_options INTERFACE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(blockscale_options INTERFACE
  BLOCKSCALE_VERSION="${PROJECT_VERSION}" BLOCKSCALE_HAS_CUDA=$<BOOL:${BLOCKSCALE_HAS_CUDA}>)
# Quantizers follow float32 step by step, so the host compiler may not fuse a multiply and an add unasked.
target_compile_options(blockscale_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-std=c++20;-ffp-contract=off;-Wall;-Wextra;-Wshadow;-Wno-missing-field-initializers>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-std=c++20;--expt-relaxed-constexpr;-Xfatbin=-compress-all>")
if(BLOCKSCALE_WERROR)
  target_compile_options(blockscale_options INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Werror>" "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
endif()
