add_library(blockscale SHARED boundary.cpp library.cpp operations.cpp plans.cpp)
add_library(blockscale::blockscale ALIAS blockscale)
target_include_directories(blockscale INTERFACE
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
target_link_libraries(blockscale PRIVATE blockscale_core)

# Only blockscale_* is exported, so that our fmt and CUDA runtime cannot meet another library's. It stays loaded, since
# its threads and its fork handler outlive any call.
set(exports ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
target_link_options(blockscale PRIVATE LINKER:--version-script=${exports},--no-undefined,--as-needed,-z,nodelete)
set_target_properties(blockscale PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${exports})
