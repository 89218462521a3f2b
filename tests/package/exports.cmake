# The shared library exports just what blockscale.h declares, and loads on a machine without CUDA.
cmake_minimum_required(VERSION 3.25)

file(READ ${SOURCE_DIR}/include/blockscale/blockscale.h header)
string(REGEX MATCHALL "\nBLOCKSCALE_API [^(]+" declared "${header}")
list(TRANSFORM declared REPLACE ".* " "")
list(SORT declared)

execute_process(COMMAND ${NM} --dynamic --defined-only ${LIBRARY} OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n]+" exported "${symbols}")
list(TRANSFORM exported REPLACE ".* " "")
list(SORT exported)
if(NOT "blockscale_moe_run" IN_LIST exported OR NOT exported STREQUAL declared)
  message(FATAL_ERROR "The library exports\n  ${exported}\nbut the header declares\n  ${declared}")
endif()

execute_process(COMMAND ${READELF} --dynamic ${LIBRARY} OUTPUT_VARIABLE section COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "NEEDED[^\n]+" needed "${section}")
list(FILTER needed EXCLUDE REGEX "\\[(ld-linux.*|lib(c|m|dl|rt|pthread|gcc_s|gomp|stdc\\+\\+))\\.so")
if(needed)
  message(FATAL_ERROR "The library needs more than glibc and GCC's run-time libraries: ${needed}")
endif()
