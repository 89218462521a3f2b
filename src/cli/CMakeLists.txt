add_executable(blockscale_command
  answer.cpp
  batch.cpp
  bench.cpp
  conversion.cpp
  cpu_meter.cpp
  dequantize.cpp
  device_flag.cpp
  doctor.cpp
  inspect.cpp
  layer_check.cpp
  layer_input.cpp
  main.cpp
  models.cpp
  output.cpp
  progress.cpp
  quantize.cpp
  run.cpp
  self_test.cpp
  trial.cpp
  verify.cpp
)
set_target_properties(blockscale_command PROPERTIES OUTPUT_NAME blockscale)
target_link_libraries(blockscale_command PRIVATE blockscale_core)
# Parsing flags takes no time worth having, and optimising CLI11 takes plenty.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
set_source_files_properties(cpu_meter.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

if(BLOCKSCALE_HAS_CUDA)
  target_sources(blockscale_command PRIVATE gpu_meter.cpp)
  blockscale_cuda_source(gpu_probes.cu TARGETS ${BLOCKSCALE_TARGETS})
endif()
