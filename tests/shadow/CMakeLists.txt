# The same tests, with the Blackwell kernels compiled for an H100. Headers in kernels/ take the place of the three that
# hold Blackwell's own instructions. BLOCKSCALE_SHADOW_SM chooses the architecture that the H100 plays.
if(NOT "90a" IN_LIST BLOCKSCALE_TARGETS)
  return()
endif()
file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/kernels/sm1[02]0/*.cu ${PROJECT_SOURCE_DIR}/src/kernels/blackwell/*.cu)
add_library(blockscale_shadow OBJECT EXCLUDE_FROM_ALL hopper.cpp ${kernels})
target_include_directories(blockscale_shadow BEFORE PRIVATE . ..)
target_link_libraries(blockscale_shadow PRIVATE blockscale_core)
target_compile_options(blockscale_shadow PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:-gencode=arch=compute_90a,code=sm_90a>")
# The models are slow, so a wait is given longer.
target_compile_definitions(blockscale_shadow PRIVATE BLOCKSCALE_BOUNDED_WAITS BLOCKSCALE_MOST_TRIES="0x40000000")
# cuda::properties and tma::encode.
target_link_options(blockscale_shadow INTERFACE LINKER:--wrap=_ZN10blockscale4cuda10propertiesEi
  LINKER:--wrap=_ZN10blockscale3tma6encodeERKNS0_4PlanERKNS_6DeviceEPKv)

get_target_property(libraries blockscale_tests LINK_LIBRARIES)
foreach(name shadow emulated_shadow)
  add_executable(blockscale_${name}_tests EXCLUDE_FROM_ALL $<TARGET_OBJECTS:blockscale_tests>)
  target_link_libraries(blockscale_${name}_tests PRIVATE blockscale_shadow ${libraries})
endforeach()

# So that the shadows themselves can be checked without a GPU. Their PTX lies beside Hopper's.
target_link_libraries(blockscale_emulated_shadow_tests PRIVATE blockscale_emulator)
blockscale_emulated_ptx(emulated_ptx_shadow 90a "-I${CMAKE_CURRENT_SOURCE_DIR};-I${PROJECT_SOURCE_DIR}/tests" ${kernels})
add_dependencies(blockscale_emulated_shadow_tests emulated_ptx_shadow emulated_ptx_90a)
