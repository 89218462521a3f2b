# The shim between PyTorch and the C API, and the install component `python`: the package, as a wheel holds it.

find_package(Python3 REQUIRED COMPONENTS Interpreter)
execute_process(
  COMMAND ${Python3_EXECUTABLE} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_dir OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
if(NOT EXISTS ${torch_dir}/include/torch/csrc/stable/library.h)
  message(FATAL_ERROR "BLOCKSCALE_PYTHON needs PyTorch 2.11 or later, which ${Python3_EXECUTABLE} does not have.")
endif()

file(GLOB sources CONFIGURE_DEPENDS shim/*.cpp)
add_library(blockscale_torch MODULE ${sources})
target_include_directories(blockscale_torch SYSTEM PRIVATE ${torch_dir}/include)
# With this, only the stable ABI compiles, and the result loads in any later PyTorch.
target_compile_definitions(blockscale_torch PRIVATE TORCH_TARGET_VERSION=0x020b000000000000)
target_compile_options(blockscale_torch PRIVATE
  -std=c++20 -O2 -Wall -Wextra -Wshadow -Wno-missing-field-initializers $<$<BOOL:${BLOCKSCALE_WERROR}>:-Werror>)
target_link_libraries(blockscale_torch PRIVATE blockscale ${torch_dir}/lib/libtorch_cpu.so ${CMAKE_DL_LIBS})
# PyTorch's library is loaded already, so only ours needs a path.
set_target_properties(blockscale_torch PROPERTIES INSTALL_RPATH $ORIGIN BUILD_WITH_INSTALL_RPATH ON)

add_custom_target(blockscale_python)
add_dependencies(blockscale_python blockscale_torch blockscale_command)

set(component COMPONENT python EXCLUDE_FROM_ALL)
install(DIRECTORY blockscale DESTINATION . ${component} PATTERN __pycache__ EXCLUDE)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/blockscale DESTINATION blockscale/include ${component})
install(TARGETS blockscale_torch DESTINATION blockscale/lib ${component})
# A wheel cannot hold links, so the library is there once, under the name that programs ask for.
install(PROGRAMS $<TARGET_FILE:blockscale> RENAME libblockscale.so.${PROJECT_VERSION_MAJOR}
        DESTINATION blockscale/lib ${component})
configure_file(blockscaleConfig.cmake.in blockscaleConfig.cmake @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/blockscaleConfig.cmake ${PROJECT_BINARY_DIR}/blockscaleConfigVersion.cmake
        DESTINATION blockscale/lib/cmake/blockscale ${component})
if(SKBUILD)
  install(TARGETS blockscale_command DESTINATION ${SKBUILD_SCRIPTS_DIR} ${component})
endif()
