file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/gpu_timer\\.cpp$")
add_library(blockscale_harness STATIC ${sources})
target_link_libraries(blockscale_harness PUBLIC blockscale_core ${CMAKE_DL_LIBS})
# Describing problems takes no time worth optimising.
set_source_files_properties(calibrating.cpp case.cpp known_answers.cpp self_test.cpp this_build.cpp
                            PROPERTIES COMPILE_OPTIONS -Og)
set_source_files_properties(cpu_timer.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

if(BLOCKSCALE_HAS_CUDA)
  target_sources(blockscale_harness PRIVATE gpu_timer.cpp)
  blockscale_cuda_source(gpu_probes.cu TARGETS ${BLOCKSCALE_TARGETS})
endif()
