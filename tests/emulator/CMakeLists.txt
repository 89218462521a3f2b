# The same tests over an interpreter of PTX, which takes the place of the CUDA runtime. `make test-emulated` runs them.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(blockscale_emulated_tests EXCLUDE_FROM_ALL ${sources} $<TARGET_OBJECTS:blockscale_tests>)
target_include_directories(blockscale_emulated_tests PRIVATE ..)
target_compile_definitions(blockscale_emulated_tests PRIVATE BLOCKSCALE_PTX_DIR="${CMAKE_CURRENT_BINARY_DIR}")
get_target_property(libraries blockscale_tests LINK_LIBRARIES)
target_link_libraries(blockscale_emulated_tests PRIVATE ${libraries})

# What the emulator lacks, such as tensor maps, falls to the real runtime, and fails there for want of a GPU.
target_link_options(blockscale_emulated_tests PRIVATE LINKER:--allow-multiple-definition)

# emulated_ptx_TARGET compiles every kernel file that has that target.
foreach(target IN LISTS BLOCKSCALE_TARGETS)
  get_property(files GLOBAL PROPERTY BLOCKSCALE_SOURCES_${target})
  file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${target})
  set(outputs "")
  foreach(file IN LISTS files)
    get_source_file_property(options ${file} TARGET_DIRECTORY blockscale_core COMPILE_OPTIONS)
    list(FILTER options EXCLUDE REGEX "^-gencode")
    file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR}/src/kernels ${file})
    string(MAKE_C_IDENTIFIER ${name} name)
    set(output ${CMAKE_CURRENT_BINARY_DIR}/${target}/${name}.ptx)
    add_custom_command(OUTPUT ${output} DEPENDS ${file} DEPFILE ${output}.d COMMENT "Making ${target}/${name}.ptx"
      COMMAND ${CMAKE_CUDA_COMPILER} -ptx -arch=compute_${target} -std=c++20 --expt-relaxed-constexpr -DNDEBUG ${options}
              -I${PROJECT_SOURCE_DIR}/src -MD -MF ${output}.d -o ${output} ${file})
    list(APPEND outputs ${output})
  endforeach()
  add_custom_target(emulated_ptx_${target} DEPENDS ${outputs})
endforeach()
