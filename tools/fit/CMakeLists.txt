# The tool that fits Hopper's cost models. docs/internals/selection.md describes it.
add_executable(blockscale_fit main.cpp fit.cpp measure.cpp samples.cpp)
target_include_directories(blockscale_fit PRIVATE ..)
target_compile_options(blockscale_fit PRIVATE -O1)
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
target_link_libraries(blockscale_fit PRIVATE blockscale_harness)
