target_sources(blockscale_tests PRIVATE tma_model.cpp)

# Real copies, on the targets that have multicast.
set(targets ${BLOCKSCALE_TARGETS})
list(FILTER targets INCLUDE REGEX "^(90a|100f|110f)$")
if(BLOCKSCALE_HAS_CUDA AND targets)
  add_library(blockscale_tma_copies OBJECT tma_copies.cu)
  target_include_directories(blockscale_tma_copies PRIVATE ..)
  target_link_libraries(blockscale_tma_copies PRIVATE blockscale_options)
  foreach(target IN LISTS targets)
    target_compile_options(blockscale_tma_copies PRIVATE -gencode=arch=compute_${target},code=sm_${target})
  endforeach()
  list(JOIN targets " " targets)
  set_source_files_properties(tma_on_gpu.cpp TARGET_DIRECTORY blockscale_tests PROPERTIES
    COMPILE_DEFINITIONS BLOCKSCALE_TMA_TARGETS="${targets}")
  target_sources(blockscale_tests PRIVATE tma_on_gpu.cpp)
  target_link_libraries(blockscale_tests PRIVATE blockscale_tma_copies)
endif()

add_test(NAME targets COMMAND ${CMAKE_COMMAND} -DSOURCE_DIR=${PROJECT_SOURCE_DIR} -DWORK=${CMAKE_CURRENT_BINARY_DIR}
         -P ${CMAKE_CURRENT_SOURCE_DIR}/targets.cmake)
