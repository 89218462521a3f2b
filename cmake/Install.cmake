# Installs the shared library, its headers and the command, and describes them to find_package(blockscale).

include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/blockscale)
install(TARGETS blockscale EXPORT blockscale)
install(TARGETS blockscale_command)
install(DIRECTORY include/blockscale TYPE INCLUDE)
install(FILES LICENSE TYPE DOC)

# Users of the library need nothing else, so the exported target is the whole configuration.
install(EXPORT blockscale NAMESPACE blockscale:: FILE blockscaleConfig.cmake DESTINATION ${package_dir})
write_basic_package_version_file(blockscaleConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/blockscaleConfigVersion.cmake DESTINATION ${package_dir})
