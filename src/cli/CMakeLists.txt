add_executable(blockscale_command
  answer.cpp
  batch.cpp
  bench.cpp
  cases.cpp
  child_process.cpp
  conversion.cpp
  cpu_meter.cpp
  cutlass_syntax.cpp
  dequantize.cpp
  device_flag.cpp
  doctor.cpp
  explain.cpp
  flag_values.cpp
  inspect.cpp
  known_answers.cpp
  layer_check.cpp
  layer_input.cpp
  main.cpp
  models.cpp
  output.cpp
  profiler/arena.cpp
  profiler/checks.cpp
  profiler/csv.cpp
  profiler/cublas.cpp
  profiler/floors.cpp
  profiler/gemm_workload.cpp
  profiler/interrupt.cpp
  profiler/kernel_filter.cpp
  profiler/moe_workload.cpp
  profiler/norm_workload.cpp
  profiler/page.cpp
  profiler/plot.cpp
  profiler/quantize_workload.cpp
  profiler/recorder.cpp
  profiler/route_workload.cpp
  profiler/row.cpp
  profiler/table.cpp
  profiler/workload.cpp
  progress.cpp
  prove.cpp
  quantize.cpp
  run.cpp
  self_test.cpp
  this_build.cpp
  tma.cpp
  trial.cpp
  verify.cpp
)
set_target_properties(blockscale_command PROPERTIES OUTPUT_NAME blockscale)
target_link_libraries(blockscale_command PRIVATE blockscale_core ${CMAKE_DL_LIBS})
# Parsing flags takes no time worth having, and optimising CLI11 takes plenty.
set_source_files_properties(main.cpp PROPERTIES COMPILE_OPTIONS -O0)
# Nor does writing text.
set_source_files_properties(bench.cpp cases.cpp doctor.cpp explain.cpp known_answers.cpp prove.cpp
  profiler/csv.cpp profiler/page.cpp profiler/plot.cpp
  profiler/recorder.cpp profiler/row.cpp profiler/table.cpp tma.cpp PROPERTIES COMPILE_OPTIONS -Og)
set_source_files_properties(cpu_meter.cpp PROPERTIES COMPILE_OPTIONS -ffp-contract=fast)

if(BLOCKSCALE_HAS_CUDA)
  target_sources(blockscale_command PRIVATE gpu_meter.cpp)
  blockscale_cuda_source(gpu_probes.cu TARGETS ${BLOCKSCALE_TARGETS})
endif()
