# Makes the wheel from a finished build, and compiles nothing. `make install-python` uses it.
cmake_minimum_required(VERSION 3.25)
project(blockscale_prebuilt LANGUAGES NONE)

add_custom_target(blockscale_python)
install(CODE "execute_process(COMMAND \"${CMAKE_COMMAND}\" --install \"${BLOCKSCALE_BUILD_DIR}\" --component python
                              --prefix \"\${CMAKE_INSTALL_PREFIX}\" COMMAND_ERROR_IS_FATAL ANY)" COMPONENT python)
install(PROGRAMS ${BLOCKSCALE_BUILD_DIR}/bin/blockscale DESTINATION ${SKBUILD_SCRIPTS_DIR} COMPONENT python)
