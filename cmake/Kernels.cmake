# Compiles kernel files for their own targets, and generates the table behind kernel_files().

# blockscale_cuda_source(FILE TARGETS 90a ...): compiles FILE into the core for those of its targets that this build
# has, and leaves them in `built`.
function(blockscale_cuda_source file)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "TARGETS;OPTIONS")
  set(built "")
  set(options ${arg_OPTIONS})
  foreach(target IN LISTS arg_TARGETS)
    if(BLOCKSCALE_HAS_CUDA AND target IN_LIST BLOCKSCALE_TARGETS)
      list(APPEND built ${target})
      set_property(GLOBAL APPEND PROPERTY BLOCKSCALE_SOURCES_${target} ${CMAKE_CURRENT_SOURCE_DIR}/${file})
      list(APPEND options -gencode=arch=compute_${target},code=sm_${target})
    endif()
  endforeach()
  if(built)
    target_sources(blockscale_core PRIVATE ${file})
    set_source_files_properties(${file} TARGET_DIRECTORY blockscale_core PROPERTIES COMPILE_OPTIONS "${options}")
  endif()
  set(built ${built} PARENT_SCOPE)
endfunction()

# blockscale_packing(FILE TARGETS ...): the same. A build without those targets gets the file's host code alone.
function(blockscale_packing file)
  blockscale_cuda_source(${file} ${ARGN})
  if(NOT built)
    target_sources(blockscale_core PRIVATE ${file})
    set_source_files_properties(${file} TARGET_DIRECTORY blockscale_core PROPERTIES LANGUAGE CXX)
  endif()
endfunction()

# blockscale_kernels(BACKEND/.../NAME.ext TARGETS cpu|90a ... [OPTIONS ...]): the same, plus a row of the table. The file
# defines BACKEND::NAME_kernels(). A table, because linkers drop static initialisers from archives.
function(blockscale_kernels file)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "TARGETS;OPTIONS")
  if(arg_TARGETS STREQUAL "cpu")
    target_sources(blockscale_core PRIVATE ${file})
    set(built cpu)
  else()
    blockscale_cuda_source(${file} TARGETS ${arg_TARGETS} OPTIONS ${arg_OPTIONS})
  endif()
  string(REGEX MATCH "^[^/]+" backend ${file})
  cmake_path(GET file STEM name)
  set(entry nullptr)
  if(built)
    set(entry ${backend}::${name}_kernels)
    set_property(GLOBAL APPEND_STRING PROPERTY BLOCKSCALE_KERNEL_DECLARATIONS
                 "namespace ${backend} { std::span<const Kernel> ${name}_kernels(); }\n")
  endif()
  list(JOIN arg_TARGETS " " targets)
  list(JOIN built " " built)
  set_property(GLOBAL APPEND_STRING PROPERTY BLOCKSCALE_KERNEL_ROWS
               "      {\"${file}\", \"${targets}\", \"${built}\", ${entry}},\n")
endfunction()

# The arguments are the sources that kernel_fingerprint() covers.
function(blockscale_write_kernel_table)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${ARGN})
  set(fingerprint "${CMAKE_CUDA_COMPILER_VERSION}")
  foreach(file IN LISTS ARGN)
    file(SHA256 ${file} hash)
    string(SHA256 fingerprint "${fingerprint}${hash}")
  endforeach()
  get_property(declarations GLOBAL PROPERTY BLOCKSCALE_KERNEL_DECLARATIONS)
  get_property(rows GLOBAL PROPERTY BLOCKSCALE_KERNEL_ROWS)
  configure_file(${PROJECT_SOURCE_DIR}/cmake/kernel_files.cpp.in kernel_files.cpp @ONLY)
  target_sources(blockscale_core PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/kernel_files.cpp)
endfunction()
