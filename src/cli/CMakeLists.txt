file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_executable(blockscale_command ${sources})
set_target_properties(blockscale_command PROPERTIES OUTPUT_NAME blockscale)
target_link_libraries(blockscale_command PRIVATE blockscale_harness)
# The command only parses flags and writes text, and optimising that would take longer than it ever runs.
target_compile_options(blockscale_command PRIVATE -Og)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
