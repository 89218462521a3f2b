# Installs the package, moves it, and builds and runs the examples against it.
cmake_minimum_required(VERSION 3.25)

function(run)
  execute_process(COMMAND ${ARGV} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

set(work ${BINARY_DIR}/install-test)
file(REMOVE_RECURSE ${work})
run(${CMAKE_COMMAND} --install ${BINARY_DIR} --prefix ${work}/staged)
file(RENAME ${work}/staged ${work}/prefix)
run(${work}/prefix/bin/blockscale --help)

set(strict "-Wall -Wextra -Wpedantic -Werror")
run(${CMAKE_COMMAND} -S ${SOURCE_DIR}/examples -B ${work}/examples -DCMAKE_PREFIX_PATH=${work}/prefix
    -DCMAKE_NO_SYSTEM_FROM_IMPORTED=ON -DCMAKE_C_FLAGS=${strict} -DCMAKE_CXX_FLAGS=${strict})
run(${CMAKE_COMMAND} --build ${work}/examples)
run(${work}/examples/gemm)
run(${work}/examples/moe)
