# The same tests and command over an interpreter of PTX, which takes the place of the CUDA runtime. `make test-emulated` runs them.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(blockscale_emulator OBJECT EXCLUDE_FROM_ALL ${sources})
target_include_directories(blockscale_emulator PRIVATE ..)
target_compile_definitions(blockscale_emulator PRIVATE BLOCKSCALE_PTX_DIR="${CMAKE_CURRENT_BINARY_DIR}")
list(JOIN BLOCKSCALE_TARGETS " " targets)
set_source_files_properties(runtime.cpp PROPERTIES COMPILE_DEFINITIONS BLOCKSCALE_TARGETS="${targets}")
target_link_libraries(blockscale_emulator PRIVATE blockscale_core)
# What the emulator lacks falls to the real runtime, and fails there for want of a GPU.
target_link_options(blockscale_emulator INTERFACE LINKER:--allow-multiple-definition)

foreach(name tests command)
  add_executable(blockscale_emulated_${name} EXCLUDE_FROM_ALL $<TARGET_OBJECTS:blockscale_${name}>)
  get_target_property(libraries blockscale_${name} LINK_LIBRARIES)
  target_link_libraries(blockscale_emulated_${name} PRIVATE blockscale_emulator ${libraries})
endforeach()

# Makes `name` compile the files that follow to PTX, where the emulator looks for that target's.
function(blockscale_emulated_ptx name target includes)
  set(folder ${PROJECT_BINARY_DIR}/tests/emulator/${target})
  file(MAKE_DIRECTORY ${folder})
  set(outputs "")
  foreach(file IN LISTS ARGN)
    get_source_file_property(options ${file} TARGET_DIRECTORY blockscale_core COMPILE_OPTIONS)
    list(FILTER options EXCLUDE REGEX "^-gencode|NOTFOUND")
    file(RELATIVE_PATH stem ${PROJECT_SOURCE_DIR}/src/kernels ${file})
    string(MAKE_C_IDENTIFIER ${stem} stem)
    set(output ${folder}/${stem}.ptx)
    add_custom_command(OUTPUT ${output} DEPENDS ${file} DEPFILE ${output}.d COMMENT "Making ${target}/${stem}.ptx"
      COMMAND ${CMAKE_CUDA_COMPILER} -ptx -arch=compute_${target} -std=c++20 --expt-relaxed-constexpr -DNDEBUG ${options}
              ${includes} -I${PROJECT_SOURCE_DIR}/src -MD -MF ${output}.d -o ${output} ${file})
    list(APPEND outputs ${output})
  endforeach()
  add_custom_target(${name} DEPENDS ${outputs})
endfunction()

foreach(target IN LISTS BLOCKSCALE_TARGETS)
  get_property(files GLOBAL PROPERTY BLOCKSCALE_SOURCES_${target})
  string(REPLACE ptx 80 target ${target})  # The two are the same PTX.
  if(NOT TARGET emulated_ptx_${target})
    blockscale_emulated_ptx(emulated_ptx_${target} ${target} "" ${files})
  endif()
endforeach()
