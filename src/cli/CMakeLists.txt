add_executable(blockscale_command
  main.cpp
  output.cpp
)
set_target_properties(blockscale_command PROPERTIES OUTPUT_NAME blockscale)
target_link_libraries(blockscale_command PRIVATE blockscale_core)
# Parsing flags takes no time worth having, and optimising CLI11 takes plenty.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
