# Objects, which the tests link too.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(blockscale_capi OBJECT ${sources})
target_link_libraries(blockscale_capi PUBLIC blockscale_core)

add_library(blockscale SHARED)
add_library(blockscale::blockscale ALIAS blockscale)
target_include_directories(blockscale INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(blockscale PRIVATE blockscale_capi)

# Only blockscale_* is exported, so that our fmt and CUDA runtime cannot meet another library's. It stays loaded, since
# its threads and its fork handler outlive any call.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(blockscale PRIVATE LINKER:--version-script=${exports},--no-undefined,--as-needed,-z,nodelete)
set_target_properties(blockscale PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${exports})
